"""A branch goes on where each source was."""

import json

import numpy as np
import pytest

from distrain.data import positions_of_a_branch
from distrain.data.order import permute, shuffle_keys


def source(bench, name, numbers, **keys):
    return {"path": bench.write(name, [{"input_ids": [n, 5]} for n in numbers]), **keys}


def two(bench, *weights):
    return [
        source(bench, f"{at}.jsonl", range(100 * at + 10, 100 * at + 110), weight=w) for at, w in enumerate(weights)
    ]


def test_a_permutation_has_an_inverse():
    key, size = shuffle_keys(3, np.array([0]), np.array([1])), np.array(1013)
    assert permute(permute(np.arange(1013), size, key), size, key, inverse=True).tolist() == list(range(1013))


@pytest.mark.parametrize("cursor", [40, 0], ids=["same schedule", "restarted"])
@pytest.mark.parametrize("weights", [(1, 1), (4, 1), (None, None)])
def test_a_branch_with_any_weights_takes_unseen_rows(bench, weights, cursor):
    first = bench.corpus(two(bench, 1, 1), eval_rows=10)
    rows = bench.taken(bench.after(first, two(bench, *weights), branch_at=40, cursor=cursor), cursor, 80)
    assert len({*rows, *bench.taken(first, 0, 40)}) == 120
    assert sum(n < 110 for n, _ in rows) == (64 if weights == (4, 1) else 40)


def test_a_branch_that_changes_nothing_is_the_same_run_and_a_new_seed_reorders_the_rest(bench):
    first = bench.corpus(two(bench, None, None), eval_rows=10)
    assert bench.taken(bench.after(first, two(bench, None, None), branch_at=70), 70, 300) == bench.taken(first, 70, 300)
    reordered = bench.taken(bench.after(first, two(bench, None, None), branch_at=70, seed=1), 70, 120)
    assert reordered != bench.taken(first, 70, 120)
    assert sorted(reordered) == sorted(bench.taken(first, 70, 120))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_new_source_starts_at_its_start_and_so_does_a_run_on_the_weights(bench, shuffle):
    first = bench.corpus(two(bench, 1, 1), shuffle=shuffle)
    branch = bench.after(first, source(bench, "new.jsonl", range(300, 330)), branch_at=50, shuffle=shuffle)
    rows = [n for n, _ in bench.taken(branch, 50, 30)]
    assert (sorted(rows) if shuffle else rows) == list(range(300, 330))
    assert bench.taken(bench.after(first, two(bench, 1, 1), shuffle=shuffle), 0, 50) == bench.taken(first, 0, 50)


def test_a_file_among_many_small_ones_is_known_by_its_content(bench):
    for n in range(10, 130):
        source(bench, f"d/{n}.jsonl", [n])
    first = bench.corpus("d")
    (bench.folder / "d" / "50.jsonl").rename("d/moved.jsonl")
    source(bench, "d/55b.jsonl", [200, 201])
    rest = bench.taken(bench.after(first, "d", branch_at=100), 100, 22)
    assert len({*rest, *bench.taken(first, 0, 100)}) == 122


def test_a_raised_limit_adds_a_part(bench):
    first = bench.corpus(source(bench, "a.jsonl", range(10, 60), limit=20))
    rest = bench.taken(bench.after(first, "a.jsonl", branch_at=15), 15, 35)
    assert len({*rest, *bench.taken(first, 0, 15)}) == 50


def test_text_goes_on_without_a_file_that_is_gone(bench):
    for name in "BCD":
        bench.write(f"d/{name}.txt", "".join(f"{name}{n}" for n in range(40)))
    first = bench.corpus("d", max_length=16, shuffle=False)
    (bench.folder / "d" / "C.txt").unlink()
    branch = bench.after(first, "d", branch_at=3, max_length=16, shuffle=False)
    rows = bench.taken(first, 0, 3) + bench.taken(branch, 3, branch.train.rows_per_epoch - 3)
    expected = "".join((bench.folder / "d" / f"{name}.txt").read_text() + "</s>" for name in "BD")
    assert first.tokenizer.decode([token for row in rows for token in row]) == expected


def test_longer_windows_go_on_at_the_same_token(bench):
    np.arange(10, 330, dtype=np.uint16).tofile("a.bin")
    flat = {"path": "a.bin", "dtype": "uint16"}
    branch = bench.after(
        bench.corpus(flat, max_length=8, shuffle=False), flat, branch_at=20, max_length=32, shuffle=False
    )
    assert bench.taken(branch, 20, 1) == [tuple(range(170, 202))]


@pytest.mark.parametrize("weights", [[3, 1], None])
def test_positions_can_be_given_as_one_count(bench, weights):
    first = bench.corpus(two(bench, *weights or (None, None)), eval_rows=10, hold_out="position")
    sources = [first.fingerprints["data.train.0"], "1.jsonl"]
    saved = {"from_start": {"sources": sources, "weights": weights, "seed": 0, "shuffle": True, "rows": 60}}
    positions = json.loads(json.dumps(positions_of_a_branch(saved, 0)))
    rows = bench.taken(bench.after(first, two(bench, 1, 2), positions=positions), 0, 60)
    assert len({*rows, *bench.taken(first, 0, 60), *bench.sides(first)[1]}) == 130
