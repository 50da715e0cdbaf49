"""The order is a pure function of seed and position."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain import UserError
from distrain.data import prepare_eval
from distrain.data.order import Mixture, permute, shuffle_keys

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
WEIGHTS = st.lists(st.floats(0.001, 100), min_size=1, max_size=30)


def permutation(size, seed=0, epoch=0):
    return permute(np.arange(size), np.array(size), shuffle_keys(seed, np.array([0]), np.array([epoch])))


@quick
@given(st.integers(1, 3000), st.integers(0, 2**63 - 1), st.integers(0, 10**12))
def test_an_epoch_has_each_row_once(size, seed, epoch):
    assert sorted(permutation(size, seed, epoch)) == list(range(size))


def test_the_shuffle_is_even():
    first = np.bincount([permutation(7, seed)[0] for seed in range(700)])
    assert first.min() > 65
    order = permutation(100_000)
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


def test_the_order_never_changes_between_releases():
    """A checkpoint holds only the cursor."""
    assert permutation(10, seed=1, epoch=2).tolist() == [0, 9, 7, 3, 1, 5, 4, 6, 8, 2]


@quick
@given(WEIGHTS)
def test_a_mixture_keeps_every_share_at_every_prefix(weights):
    stream, before = Mixture(weights).assign(0, 2000)
    for at, weight in enumerate(weights):
        assert before[stream == at].tolist() == list(range(np.sum(stream == at)))
        assert np.abs(np.cumsum(stream == at) - np.arange(1, 2001) * weight / sum(weights)).max() < 1.7


@quick
@given(WEIGHTS, st.integers(0, 10**12), st.integers(0, 50))
def test_a_mixture_can_be_entered_anywhere(weights, cursor, skip):
    mixture = Mixture(weights)
    assert np.array_equal(np.array(mixture.assign(cursor, 60))[:, skip:], mixture.assign(cursor + skip, 60 - skip))
    assert sum(mixture.counts(cursor).values()) == cursor


def source(bench, mark, count, **keys):
    """Row n of it is `mark` and n, and then up to two more ids."""
    records = [{"input_ids": [mark, n] + [0] * (n % 3)} for n in range(count)]
    return {"path": bench.write(f"{mark}.jsonl", records), **keys}


def taken(train, cursor, count):
    return [tuple(train.row(row).input_ids[:2].tolist()) for row in train.pick(cursor, count)]


def test_joined_sources_are_reshuffled_each_epoch(bench):
    sources = [source(bench, 1, 20), source(bench, 2, 10)]
    every = [(1, n) for n in range(20)] + [(2, n) for n in range(10)]
    train = bench.corpus(sources).train
    first, second = taken(train, 0, 30), taken(train, 30, 30)
    assert sorted(first) == sorted(second) == every != first != second
    assert taken(train, 25, 10) == first[25:] + second[:5]
    assert taken(bench.corpus(sources, seed=1).train, 0, 30) != first
    in_order = bench.corpus(sources, shuffle=False).train
    assert taken(in_order, 0, 60) == every * 2
    assert in_order.epochs(55) == {"1.jsonl": 2, "2.jsonl": 1.5}
    ids = train.pick(0, 30)
    assert train.lengths(ids).tolist() == [len(train.row(row)) for row in ids]
    assert (train.mean_length, train.longest) == (pytest.approx(train.lengths(ids).mean()), 4)


def test_a_weighted_source_starts_again_when_it_runs_out(bench):
    train = bench.corpus([source(bench, 1, 50, weight=1), source(bench, 2, 5, weight=3, name="small")]).train
    small = [n for mark, n in taken(train, 0, 40) if mark == 2]
    assert [sorted(small[at : at + 5]) for at in range(0, len(small), 5)] == [list(range(5))] * 6
    assert train.epochs(40) == {"1.jsonl": 0.2, "small": 6}


@pytest.mark.parametrize("keys", [{"eval_rows": 10}, {"eval_fraction": 0.1}])
@pytest.mark.parametrize("weight", [None, 1])
def test_held_out_rows_are_never_trained_on(bench, keys, weight):
    sources = [source(bench, 1, 97, name="large", weight=weight), source(bench, 2, 3, name="small", weight=weight)]
    corpus = bench.corpus(sources, **keys)
    assert [(rows.name, len(rows)) for rows in corpus.eval] == [("large", 9), ("small", 1)]
    held = {tuple(rows.row(at).input_ids[:2].tolist()) for rows in corpus.eval for at in range(len(rows))}
    trained = set(taken(corpus.train, 0, 400))
    assert (len(held), len(trained), len(held | trained), corpus.train.rows_per_epoch) == (10, 90, 100, 90)
    assert corpus.eval[0].lengths(np.arange(9)).tolist() == [len(corpus.eval[0].row(at)) for at in range(9)]


def test_holding_out_everything_is_refused(bench):
    with pytest.raises(UserError, match=r"Lower data\.eval_rows"):
        bench.corpus(source(bench, 1, 5), eval_rows=5)


def test_evaluation_alone_reads_the_training_data_only_if_it_must(bench, caplog):
    def sizes(train, **keys):
        return [len(rows) for rows in prepare_eval(bench.recipe(train, **keys), bench.limits()).eval]

    assert sizes("gone.jsonl", eval=source(bench, 1, 4)) == [4]
    assert sizes(source(bench, 2, 9), eval_rows=2) == [2]
    assert "evaluates on data.train" not in caplog.text
    assert sizes(source(bench, 2, 9)) == [9]
    assert "evaluates on data.train" in caplog.text
