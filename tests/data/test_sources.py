"""What a source can be: files, folders, globs, saved and in-memory data sets, hub names and flat token files."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest

from distrain import UserError, load_recipe
from distrain.data import prepare_corpus, store_datasets


def pairs(*answers):
    return [{"prompt": "Q:", "completion": answer} for answer in answers]


def shown(*answers):
    return [f"Q:⟦{answer}</s>⟧" for answer in answers]


def test_a_folder_is_read_in_name_order_without_what_is_not_data(bench, caplog):
    for name, answer in [("d/b.jsonl", "b"), ("d/a/z.jsonl", "a"), ("d/.ipynb_checkpoints/b.jsonl", "hidden")]:
        bench.write(name, pairs(answer))
    bench.write("d/README.md", "About the data")
    bench.write("d/photo.png", b"\x89PNG")
    assert bench.texts("d") == bench.texts("d/**/*.jsonl") == shown("a", "b")
    assert "left out, as it is of no known format: d/photo.png" in caplog.text


def test_limit_counts_records_across_files_and_reads_no_further(bench):
    bench.write("d/1.jsonl", pairs("a", "b"))
    bench.write("d/2.jsonl", json.dumps(pairs("c")[0]) + "\nbroken")
    bench.write("d/3.jsonl", "broken")
    assert bench.texts({"path": "d", "limit": 3}) == shown("a", "b", "c")
    assert bench.texts({"path": "d", "limit": 1}) == shown("a")


def test_columns_decide_the_shape(bench):
    name = bench.write("a.jsonl", [{"Question": "Q:", "answer": "a", "text": "other", "messages": []}])
    assert bench.texts({"path": name, "columns": {"prompt": "question", "completion": "answer"}}) == shown("a")
    assert bench.texts({"path": name, "columns": {"text": "answer"}}) == ["a⟦</s>⟧"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.jsonl", "There is no file or folder missing.jsonl"),
        ("*.csv", "No file matches"),
        ("s4://user:secret@bucket/a.jsonl", r"^Cannot open s4://<hidden>@bucket/a.jsonl: .*Protocol not known"),
        ({"path": "a.jsonl", "split": "train"}, "no field 'split'"),
        ({"path": "a.jsonl", "encoding": "utf-9"}, "no encoding 'utf-9'"),
        ({"path": "a.jsonl", "dtype": "uint16"}, "not a flat token file"),
        ({"path": "a.jsonl", "columns": {"question": "prompt"}}, "Its keys are our names"),
        ({"path": "a.jsonl", "columns": {"prompt": "promt"}}, "line 1: there is no field 'promt'.*mean 'prompt'"),
        ({"path": "a.jsonl", "columns": {"system": "sys"}}, "no row has the field 'sys'"),
        ({"path": "a.jsonl", "ignore": "[id,date]"}, "needs a JSON list"),
        ({"path": "a.jsonl", "columns": {"text": "prompt"}, "ignore": "prompt"}, "which columns .* uses"),
        ([{"path": "a.jsonl", "name": "x"}] * 2, "have the name 'x'"),
    ],
)
def test_a_wrong_source_is_refused(bench, source, message):
    bench.write("a.jsonl", pairs("a"))
    with pytest.raises(UserError, match=message):
        bench.corpus(source)


def test_saved_data_sets_and_their_splits(bench):
    splits = {name: datasets.Dataset.from_list(pairs(name)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert bench.texts("saved") == bench.texts("saved/train") == shown("train")
    assert bench.texts({"path": "saved", "split": "test"}) == shown("test")
    corpus = bench.corpus("saved", eval="saved")
    assert corpus.tokenizer.decode(corpus.eval[0].row(0).input_ids) == "Q:test</s>"
    with pytest.raises(UserError, match="no split 'dev'; it has train, test"):
        bench.corpus({"path": "saved", "split": "dev"})


def test_a_dataset_in_memory_is_stored_by_content_so_that_the_recipe_can_be_rerun(bench):
    def recipe(*answers):
        return store_datasets(bench.recipe(datasets.Dataset.from_list(pairs(*answers)).select([2, 0])))

    assert recipe("a", "b", "c") == recipe("a", "b", "c") != recipe("a", "b", "d")
    rerun = load_recipe(recipe("a", "b", "c").model_dump(mode="json"))
    assert bench.rows_of(prepare_corpus(rerun, bench.limits())) == bench.rows(bench.write("a.jsonl", pairs("c", "a")))


def test_a_dataset_whose_rows_cannot_be_stored_is_refused(bench):
    dataset = datasets.Dataset.from_list(pairs("a"))
    with pytest.raises(UserError, match="transform"):
        bench.corpus(dataset.with_transform(lambda rows: rows))
    with pytest.raises(UserError, match="IterableDataset"):
        bench.corpus(dataset.to_iterable_dataset())


def test_a_folder_laid_out_like_a_hub_repository_has_splits(bench):
    bench.write("repo/data/train.csv", "prompt,completion\nQ:,007\n")
    bench.write("repo/data/test.csv", "prompt,completion\nQ:,1.10\n")
    assert bench.texts({"path": "repo", "split": "test"}) == shown("1.10")


def test_a_hub_name_goes_through_datasets(bench, monkeypatch):
    for split in ("train", "test"):
        bench.write(f"mirror/{split}.jsonl", pairs(f"{split} 1", f"{split} 2"))
    load = datasets.load_dataset

    def stand_in_hub(name, subset, split, revision):
        if (name, subset, revision) != ("org/set", "main", "v2"):
            raise FileNotFoundError("no such data set")
        return load(str(Path("mirror").absolute()), split=split, cache_dir=str(bench.folder / "hub"))

    monkeypatch.setattr(datasets, "load_dataset", stand_in_hub)
    source = {"path": "org/set", "subset": "main", "revision": "v2"}
    assert bench.texts(source) == shown("train 1", "train 2")
    assert bench.texts(source | {"split": "test[1:]"}) == shown("test 2")
    with pytest.raises(UserError, match=r"no file or folder org/other.*no such data set"):
        bench.corpus("org/other")


FLAT = {"path": "*.bin", "dtype": "uint16"}


def test_flat_files_are_read_in_place_and_split_at_eos(bench):
    np.array([10, 11, 2, 12, 13], dtype=np.uint16).tofile("a.bin")
    np.array([14, 2, 15, 16], dtype=np.uint16).tofile("b.bin")
    assert bench.rows(FLAT, max_length=6) == [
        ([10, 11, 2, 12, 13, 14], [-100, 11, 2, -100, 13, -100]),
        ([2, 15, 16], [-100, -100, 16]),
    ]
    assert not bench.cached()


def test_flat_file_headers_are_not_tokens(bench):
    ids = np.array([10, 11, 12], dtype=np.uint16)
    np.save("a.npy", ids)
    bench.write("a.bin", np.array([20240520, 1, 3] + [0] * 253, dtype=np.int32).tobytes() + ids.tobytes())
    assert bench.rows(FLAT) == bench.rows({"path": "a.npy", "dtype": "uint16"}) == [([10, 11, 12], [-100, 11, 12])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"abc", "no whole number of uint16"),
        (np.array([5, 9000], dtype=np.uint16).tobytes(), "token 1: token id 9000 is past"),
        (np.arange(200, dtype=np.uint32).tobytes(), "every second id"),
        (b"", "no rows"),
    ],
    ids=["odd size", "large id", "wrong width", "empty"],
)
def test_a_wrong_flat_file_is_refused(bench, content, message):
    bench.write("a.bin", content)
    with pytest.raises(UserError, match=message):
        bench.corpus(FLAT)


def test_ten_billion_flat_tokens_are_served_at_any_cursor_and_checked_as_they_are_read(bench):
    with Path("a.bin").open("wb") as file:
        file.truncate(2 * 10**10)
        file.seek(2 * 5_000_000)
        file.write(np.uint16(9000).tobytes())
    try:
        train = bench.corpus(FLAT, max_length=1000, eval_rows=10).train
        assert train.rows_per_epoch == 10**7 - 10
        assert [len(train.row(row)) for row in train.pick(10**12, 3)] == [1000] * 3
        with pytest.raises(UserError, match="token 5000000: token id 9000"):
            train.row(4990)  # the file's first 10 windows are held out
    finally:
        Path("a.bin").unlink()


def test_ids_need_no_tokenizer(bench):
    bench.write("model/config.json", '{"eos_token_id": 7}')
    np.array([5, 7, 6, 8], dtype=np.uint16).tofile("a.bin")
    sources = [FLAT, bench.write("a.jsonl", [{"input_ids": [1, 2]}])]
    corpus = bench.corpus(sources, kind="model", limits={"vocab_size": 9})
    assert (corpus.tokenizer, corpus.stop_token_ids) == (None, [7])
    assert bench.rows_of(corpus) == [([5, 7, 6, 8], [-100, 7, -100, 8]), ([1, 2], [-100, 2])]
    with pytest.raises(UserError, match=r"line 1: this is text, but the model has no tokenizer"):
        bench.corpus(bench.write("a.txt", "text"), kind="model")


def test_a_padded_pre_tokenized_folder(bench):
    columns = {
        "input_ids": [[5, 6, 2, 2], [0, 1, 2, 3]] * 100,
        "attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1]] * 100,
        "labels": [[-100, -100, 2, 2], [0, 1, 2, 3]] * 100,
    }
    datasets.Dataset.from_dict(columns).save_to_disk("saved")
    assert bench.rows("saved") == [([5, 6, 2], [-100, -100, 2]), ([2, 3], [-100, 3])] * 100
    with pytest.raises(UserError, match=r"row 2: field 'input_ids\[1\]' is null"):
        bench.corpus(datasets.Dataset.from_dict({"input_ids": [[1, 2], [1, None]]}))
