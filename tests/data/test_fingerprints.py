"""Data is identified by its content, so that moving it strands no run."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distrain
from distrain import UserError
from distrain.data import changed_content, changed_files
from distrain.data.cache import Cache
from distrain.data.fingerprints import source_fingerprints
from distrain.data.read.sources import find_source
from distrain.recipe import Source


def of_an_earlier_reading(fingerprints):
    return {key: digest for key, digest in fingerprints.items() if not key.startswith("data.")} | {"reading": "1"}


@pytest.fixture(params=[dict, of_an_earlier_reading])
def stored(request, bench):
    for name in "abc":
        bench.write(f"d/{name}.jsonl", [{"text": name * 3}])
    return lambda train, **keys: request.param(bench.corpus(train, **keys).fingerprints)


def differences(bench, before, train, **keys):
    lines = changed_content(before, bench.corpus(train, **keys).fingerprints, has_moved=True)
    assert changed_files(before, bench.recipe(train, **keys).data, has_moved=True) == lines
    return lines


def test_moved_renamed_or_respelled_data_is_the_same(bench, stored):
    for number in range(20):
        bench.write(f"many/{number}.txt", f"File {number}")
    flat = {"path": bench.write("t.bin", np.arange(3, 40, dtype="uint16").tobytes()), "dtype": "uint16"}
    before = stored(["d", "many", flat], eval=bench.write("v.txt", "Held out"))
    shutil.move("d", "e")
    shutil.move("many", "more")
    Path("e/b.jsonl").rename("e/b2.jsonl")
    moved = flat | {"path": str(Path("t.bin").absolute())}
    assert differences(bench, before, ["./e", "more/*.txt", moved], eval="./v.txt") == []


def test_edited_swapped_added_and_removed_files_are_named(bench, stored):
    before = stored(["d/a.jsonl", "d/b.jsonl"])
    assert "another order" in differences(bench, before, ["d/b.jsonl", "d/a.jsonl"])[0]
    assert differences(bench, before, "d") == ["d/c.jsonl: it is new"]
    assert differences(bench, before, "d/a.jsonl") == ["d/b.jsonl: it is gone"]
    bench.write("d/b.jsonl", [{"text": "other"}])
    assert differences(bench, before, ["d/a.jsonl", "d/b.jsonl"]) == ["d/b.jsonl: its content has changed"]
    now = bench.corpus(["d/a.jsonl", "d/b.jsonl"], chat_template="firefly").fingerprints
    assert changed_content(before, now)[0] == "template: its content has changed"


def test_a_finished_run_needs_only_the_files_that_are_left(bench, stored):
    sources = ["d/a.jsonl", "d/b.jsonl"]
    before, data = stored(sources), bench.recipe(sources).data
    Path("d/a.jsonl").unlink()
    assert changed_files(before, data) == []
    bench.write("d/b.jsonl", [{"text": "other"}])
    assert changed_files(before, data) == ["d/b.jsonl: its content has changed"]


@pytest.mark.parametrize("count", [2, 20])
def test_files_that_a_corrected_reading_leaves_out_or_takes_in_are_no_change(bench, count):
    for name in (*range(count), "test"):
        bench.write(f"d/{name}.jsonl", [{"text": f"Row {name}"}])
    as_read = sorted(Path("d").iterdir())
    source = replace(find_source(Source(path="d/0.jsonl"), "train", 0, cache := Cache(None)), label="d")
    source = replace(source, files=tuple(replace(source.files[0], path=path) for path in as_read))
    before = source_fingerprints([(source, cache.digests(as_read))]) | {"reading": "2"}
    with zipfile.ZipFile("d/more.jsonl.zip", "w") as archive:
        archive.writestr("more.jsonl", '{"text": "More"}\n')
    assert changed_files(before, bench.recipe("d").data) == []
    bench.write("d/1.jsonl", [{"text": "Edited"}])
    assert changed_files(before, bench.recipe("d").data)


def test_a_revision_is_only_for_the_hub(bench):
    with pytest.raises(UserError, match="revision means nothing"):
        bench.corpus({"path": bench.write("a.txt", "Text"), "revision": "main"})


def test_sources_may_not_trade_files(bench, stored):
    before = bench.corpus(["d/a.jsonl", "d/b.jsonl"], eval="d/a.jsonl").fingerprints
    [line] = differences(bench, before, ["d/a.jsonl", "d/b.jsonl"], eval="d/b.jsonl")
    assert line.startswith("data.eval.0: it has other files")


def test_ignore_may_change_unless_it_changes_the_rows(bench):
    record = {"system": "s", "prompt": "Q", "completion": "A", "text": "Q A", "id": 7, "label": True}
    before = bench.corpus(bench.write("a.jsonl", [record])).fingerprints
    assert differences(bench, before, {"path": "a.jsonl", "ignore": ["id", "text", "label"]}) == []
    without_system = bench.corpus({"path": "a.jsonl", "ignore": "system"}).fingerprints
    assert changed_content(before, without_system)[0].startswith("data.train.0.ignore: ")
    assert changed_content(without_system, before)[0].startswith("data.train.0.ignore: ")
    assert changed_content(before | {"reading": "2"}, without_system) == []  # the field may not have been read then


@pytest.mark.slow
def test_a_run_inside_its_data_folder_resumes_with_another_ignore(bench):
    bench.write("d/a.jsonl", [{"system": "s", "prompt": "Q", "completion": "A", "id": number} for number in range(4)])
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}

    def train(stop_at_step, *ignore):
        recipe = {
            "output_dir": "d/run",
            "model": {"config": config, "tokenizer": bench.tokenizer_folders["bytes"]},
            "data": {"train": {"path": "d", "ignore": ignore}, "cache_dir": "cache", "workers": 1},
            "train": {"steps": 2, "global_batch_size": 2, "precision": "fp32", "stop_at_step": stop_at_step},
        }
        return distrain.train(distrain.load_recipe(recipe))["status"]

    train(1)
    with pytest.raises(UserError, match=r"data\.train\.0\.ignore: it now leaves out other fields"):
        train(None, "system")
    assert train(None, "id") == train(None, "id") == "finished"
