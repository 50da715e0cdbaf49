"""Which files of a folder or glob are read, and that the others are named."""

import os
from pathlib import Path

import datasets
import numpy as np
import pytest

from distrain import UserError, load_recipe
from distrain.data import prepare_corpus


@pytest.fixture
def folder(bench):
    """Writes a file of one row for each name, whose answer is that name."""

    def write(*names):
        for name in names:
            bench.write(name, [{"prompt": "Q", "completion": name}] if name.endswith("jsonl") else name)

    return write


def names_in(corpus):
    rows = map(corpus.train.row, range(corpus.train.rows_per_epoch))
    return [corpus.tokenizer.decode(row.input_ids).removeprefix("Q").removesuffix("</s>") for row in rows]


def warned(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


@pytest.mark.parametrize("source", ["d", "d/**/*.jsonl"])
@pytest.mark.parametrize("pattern", ["d/data/{}-00000-of-00001.jsonl", "d/{}/dev_tools.jsonl", "d/maths_{}.jsonl"])
def test_held_out_splits_are_left_out_aloud(bench, folder, caplog, source, pattern):
    train, validation, test = (pattern.format(split) for split in ("train", "validation", "test"))
    folder(train, validation, test)
    corpus = bench.corpus(source, eval=source)
    assert names_in(corpus) == [train]
    assert [corpus.tokenizer.decode(rows.row(0).input_ids) for rows in corpus.eval] == [f"Q{validation}</s>"]
    assert (len(corpus.eval[0]), test in caplog.text, warned(caplog)) == (1, True, "")


@pytest.mark.parametrize("held_out", ["test.jsonl", "val-00000-of-00002.jsonl", "dev/sums.jsonl", "sums_test.jsonl"])
def test_a_held_out_split_needs_no_train_beside_it(bench, folder, caplog, held_out):
    folder("d/latest.jsonl", "d/sums.jsonl", f"d/{held_out}")
    corpus = bench.corpus("d", eval="d")
    assert (names_in(corpus), len(corpus.eval[0]), warned(caplog)) == (["d/latest.jsonl", "d/sums.jsonl"], 1, "")
    assert names_in(bench.corpus("d")) == names_in(corpus)


def test_a_name_that_only_may_be_a_splits_is_doubted_for_rows_and_not_for_documents(bench, folder, caplog):
    folder("prose/a.txt", "prose/blood_test.txt", "d/a.jsonl", "d/test_questions.jsonl")
    assert (len(names_in(bench.corpus("prose", pack=False))), warned(caplog)) == (2, "")
    assert names_in(bench.corpus("d")) == ["d/a.jsonl"]
    assert "d/test_questions.jsonl" in warned(caplog)


@pytest.mark.parametrize("name", ["b.xlsx", "b.zip", "b.jsonl.7z", "b.jsonl.part2", "shard_00"])
def test_a_file_of_no_known_format_that_may_hold_rows_is_refused(bench, folder, caplog, name):
    folder("d/a.jsonl", "d/a.xlsx", "d/a.jsonl.bak", "d/plot.png", "d/SHA256SUMS")
    assert (names_in(bench.corpus("d")), warned(caplog)) == (["d/a.jsonl"], "")
    bench.write(f"d/{name}", [{"text": "a"}] * 2)
    with pytest.raises(UserError, match=f"d/{name} may hold rows"):
        bench.corpus("d")


def test_a_data_sets_only_split_is_trained_on_with_a_warning_if_it_is_test(bench, caplog):
    datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": ["abc"]})).save_to_disk("saved")
    bench.corpus("saved")
    assert "its only split is 'test'" in warned(caplog)


def test_scripts_and_logs_beside_rows_are_left_out_aloud(bench, folder, caplog):
    others = ["d/download.py", "d/wget.log", "d/__old/b.jsonl", "d/.backup.jsonl", "d/README.md"]
    folder("d/a.jsonl", "d/.git/c.jsonl", *others)
    assert names_in(bench.corpus("d")) == ["d/a.jsonl"]
    assert "reading d/a.jsonl" in caplog.text
    assert [name for name in others if name.removesuffix("/b.jsonl") not in caplog.text] == []
    assert not warned(caplog)


def test_a_source_tree_is_read_whole(bench, folder, caplog):
    names = ["d/README.md", "d/dev.md", "d/test/test_a.py", "d/train.md", "d/train.py"]
    folder(*names)
    assert (names_in(bench.corpus("d", pack=False)), warned(caplog)) == (names, "")


def test_an_unreadable_subfolder_is_refused(bench, folder, caplog, monkeypatch):
    folder("d/a.jsonl", "d/locked/b.jsonl")
    scan = os.scandir

    def deny(path):  # root, which runs the tests in CI, may read anything
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", deny)
    with pytest.raises(UserError, match=r"d/locked cannot be read \(Permission denied\)"):
        bench.corpus("d")
    assert names_in(bench.corpus("d", bad_rows="drop")) == ["d/a.jsonl"]
    assert "cannot be read (Permission denied): d/locked" in warned(caplog)


def test_a_folder_that_exists_is_not_a_pattern(bench, folder):
    folder("set[v2]/a.jsonl", "setv/b.jsonl")
    assert names_in(bench.corpus("set[v2]/*.jsonl")) == ["set[v2]/a.jsonl"]
    assert names_in(bench.corpus("set[uv]/*.jsonl")) == ["setv/b.jsonl"]


@pytest.mark.parametrize("output_dir", ["d/run", "d"])
@pytest.mark.parametrize("source", ["d", "d/**/*.json*"])
def test_what_runs_wrote_is_never_data(bench, folder, output_dir, source):
    def corpus():
        keys = bench.recipe(source, cache_dir="d/cache").model_dump(mode="json") | {"output_dir": output_dir}
        return prepare_corpus(load_recipe(keys), bench.limits())

    folder("d/a.jsonl")
    first = corpus()
    written = ["recipe.json", "status.json", "metrics.jsonl", "final/config.json", "trace-step-3.json"]
    folder(*(f"{run}/{name}" for run in (output_dir, "d/old/run") for name in written))
    bench.write("d/old/run/status.json", [{"status": "failed", "step": 0, "error": "?"}])
    assert (names_in(corpus()), corpus().fingerprints) == (["d/a.jsonl"], first.fingerprints)


def test_an_array_in_fortran_order_is_refused(bench):
    ids, source = np.arange(3, 15, dtype=np.uint16).reshape(3, 4), {"path": "a.npy", "dtype": "uint16"}
    np.save("a.npy", np.asfortranarray(ids))
    with pytest.raises(UserError, match=r"Fortran order.*ascontiguousarray"):
        bench.corpus(source)
    np.save("a.npy", np.ascontiguousarray(np.load("a.npy")))
    assert bench.rows(source)[0][0] == list(range(3, 15))
    Path("a.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    with pytest.raises(UserError, match="not a whole array"):
        bench.corpus(source)
