"""Stages of the mixture and the batch size, and the rows of one step."""

import json
import re

import numpy as np
import pytest

from distrain import UserError, load_recipe
from distrain.cli import main
from distrain.data import positions_of_a_branch, prepare_corpus
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.optim.schedule import run_length
from distrain.recipe import TrainConfig
from distrain.recipe.saved import changes, saved_form
from tests.support import tiny

KEYS = {"model": {"path": "m"}, "data": {"train": "a.txt"}}
STAGES = {1: 256, 2000: 1024}


def source(bench, name, numbers, weight):
    return {"path": bench.write(name, [{"input_ids": [n, 5]} for n in numbers]), "weight": weight}


def corpus_of(bench, sources, batch, positions=None):
    keys = {"train": sources, "cache_dir": "cache", "workers": 1}
    recipe = load_recipe(KEYS | {"data": keys, "train": {"global_batch_size": batch}})
    return prepare_corpus(recipe, bench.limits(), positions=json.loads(json.dumps(positions)))


def firsts(bench, corpus, cursor, count):
    return [ids[0] for ids in bench.taken(corpus, cursor, count)]


def test_every_way_to_write_stages_gives_one_recipe(bench):
    bench.write("r.yaml", "model: {path: m}\ndata: {train: a.txt}\ntrain: {global_batch_size: {2000: 1024, 1: 256}}")
    bench.write("r.toml", 'model.path = "m"\ndata.train = "a.txt"\ntrain.global_batch_size = {1 = 256, 2000 = 1024}')
    recipe, key = load_recipe(KEYS | {"train": {"global_batch_size": STAGES}}), "train.global_batch_size"
    others = [
        *map(load_recipe, ("r.yaml", "r.toml", json.loads(json.dumps(saved_form(recipe))))),
        load_recipe(KEYS, [f"{key}={STAGES}"]),
        load_recipe(KEYS, [f"{key}={json.dumps(STAGES)}"]),
        load_recipe(KEYS, [f"{key}=256", f"{key}.2000=1024"]),
        load_recipe(recipe, [f"{key}.2000=1024", f"{key}.9=7", f"{key}.9=null"]),
    ]
    for other in others:
        assert list(other.train.global_batch_size.items()) == list(STAGES.items())
        assert not changes(json.loads(json.dumps(saved_form(recipe))), saved_form(other))
    assert changes(saved_form(recipe), saved_form(load_recipe(recipe, [f"{key}.2000=512"])))
    weighted = load_recipe(KEYS, ["data.train.0.weight=2", "data.train.0.weight.5=0.5"])
    assert weighted.data.train[0].weight == {1: 2, 5: 0.5}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.global_batch_size={2: 8}", "no value for step 1"),
        ("train.global_batch_size={0: 4, 1: 8}", "steps count from 1"),
        ("train.global_batch_size={1: 4, 01: 8}", "two stages from step 1"),
        ("train.global_batch_size={1: 4, 5: 0}", "train.global_batch_size.5 cannot be '0'"),
        ("train.global_batch_size=5:8", "a shell needs in quotes"),
        ("data.train.0.weight={1: 1, 5: 0}", "every source has the weight 0 at step 5"),
        ("data.train.0.weight={1: -1}", "data.train.0.weight.1 cannot be"),
    ],
)
def test_stages_that_make_no_sense_are_refused(override, words):
    with pytest.raises(UserError, match=words):
        load_recipe(KEYS, [override])


@pytest.mark.parametrize(
    ("length", "steps", "rows"),
    [({"steps": 5}, 5, 34), ({"epochs": 1}, 5, 25), ({"tokens": 150}, 4, 24), ({"tokens": 20}, 1, 2)],
)
def test_the_length_of_a_staged_run_is_the_same_from_any_step(length, steps, rows):
    train, cursors = TrainConfig(global_batch_size={1: 2, 3: 10}, **length), [0, 2, 4, 14, 24, 34]
    for step in range(steps + 1):  # steps have 20, 20, 100, 50 and 50 tokens
        found = run_length(train, 25, {1: 10.0, 4: 5.0}, step, min(cursors[step], rows))
        assert (found.steps, found.rows) == (steps, rows)


def test_a_deepspeed_file_must_suit_every_stage(tmp_path):
    recipe, file = load_recipe(KEYS, ["train.global_batch_size={1: 8, 5: 12}"]), tmp_path / "ds.json"
    file.write_text('{"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 2}')
    deepspeed_config.check(file, recipe, 2, "fp32", 10, 0)
    for setting in ('{"train_batch_size": 8}', '{"train_micro_batch_size_per_gpu": 4}'):
        file.write_text(setting)
        with pytest.raises(UserError, match=r"global_batch_size.*12"):
            deepspeed_config.check(file, recipe, 2, "fp32", 10, 0)


def test_a_source_goes_on_where_it_was_in_later_stages_and_branches(bench):
    sources = [
        source(bench, "a.jsonl", range(10, 50), {1: 1, 3: 0, 5: 3}),
        source(bench, "b.jsonl", range(100, 160), {1: 0, 3: 1}),
        source(bench, "c.jsonl", range(200, 210), 0),
    ]
    batch = {1: 3, 4: 8}  # steps end after 3, 6, 9, 17, 25, 33, 41 and 49 rows
    run = corpus_of(bench, sources, batch)
    rows = firsts(bench, run, 0, 49)
    assert [sum(n < 100 for n in rows[a:b]) for a, b in ((0, 6), (6, 17), (17, 49))] == [6, 0, 24]
    assert len(set(rows)) == 49 and rows == [n for at in range(49) for n in firsts(bench, run, at, 1)]
    assert run.train.epochs(49) == {"a.jsonl": 30 / 40, "b.jsonl": 19 / 60, "c.jsonl": 0}
    assert (run.train.rows_per_epoch, run.train.tokens(49)["b.jsonl"]) == (100, 38)
    assert firsts(bench, corpus_of(bench, sources, batch, run.train.positions(25)), 25, 24) == rows[25:]
    for step, cursor in ((1, 3), (2, 6), (5, 25)):
        branch = corpus_of(bench, sources, batch, positions_of_a_branch(run.train.positions(cursor), cursor, step))
        resumed = corpus_of(bench, sources, batch, branch.train.positions(33))
        assert firsts(bench, resumed, cursor, 49 - cursor) == rows[cursor:]


def test_a_staged_branch_adds_and_drops_sources_and_shards_and_repeats_no_row(bench):
    for shard in range(3):
        source(bench, f"web/{shard}.jsonl", range(10 + 10 * shard, 20 + 10 * shard), None)
    run = corpus_of(bench, [{"path": "web", "weight": 2}, source(bench, "old.jsonl", range(100, 110), 1)], 3)
    seen = firsts(bench, run, 0, 15)
    (bench.folder / "web/1.jsonl").unlink()
    source(bench, "web/3.jsonl", range(40, 50), None)
    sources = [source(bench, "new.jsonl", range(200, 210), {1: 1, 3: 0}), {"path": "web", "weight": {1: 0, 3: 1}}]
    branch = corpus_of(bench, sources, 5, positions_of_a_branch(run.train.positions(15), 0))
    unseen = {*range(10, 20), *range(30, 50)} - set(seen)
    rows = firsts(bench, branch, 0, 10 + len(unseen))
    assert (sorted(rows[:10]), sorted(rows[10:])) == (list(range(200, 210)), sorted(unseen))


def test_each_row_of_a_step_is_shown_with_its_file_and_line(bench, capsys):
    tiny.save_text_model(bench.folder / "model")  # a token is a byte
    bench.write("book.txt", "".join(f"line {number:2}\n" for number in range(1, 41)))
    bench.write("docs.jsonl", [{"text": f"doc {number:2}"} for number in range(1, 41)])
    bench.write("asked.jsonl", [{"prompt": "row", "completion": f" {number:2}"} for number in range(1, 41)])
    np.arange(3, 250, dtype=np.uint16).tofile("ids.bin")
    sources = [{"path": path, "weight": 1} for path in ("book.txt", "docs.jsonl", "asked.jsonl")]
    sources.append({"path": "ids.bin", "dtype": "uint16", "weight": 1, "name": "flat"})
    data = {"train": sources, "max_length": 28, "cache_dir": "cache", "workers": 1, "shuffle": False}
    keys = {"model": {"path": "model"}, "data": data, "train": {"global_batch_size": {1: 8, 2: 4}, "steps": 2}}
    bench.write("r.json", json.dumps(keys))
    assert main(["data", "r.json", "--step", "2"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"from book.txt, line 8 to 11\n.*l⟦ine  8", shown)
    assert re.search(r"from docs.jsonl, line 9 to 12\n.*d⟦oc  9", shown)
    assert re.search(r"from asked.jsonl, line 3\nrow⟦  3", shown)
    assert "from flat: ids.bin, token 56 to 83" in shown
    assert main(["data", "r.json", "--step", "2", "--json"]) == 0
    lines = {line.pop("source"): line for line in map(json.loads, capsys.readouterr().out.splitlines())}
    assert len(lines) == 4 and lines["flat"] == {"input_ids": [*range(59, 87)], "labels": [-100, *range(60, 87)]}
    assert main(["data", "r.json", "--step", "3"]) == 2 and "has 2 steps" in capsys.readouterr().err
