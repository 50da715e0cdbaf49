"""Numbers on rows, and rows that are given in memory."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from distrain import DataConfig, UserError, load_recipe
from distrain.data import changed_content, store_datasets
from distrain.recipe.saved import saved_form

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ASKED = {"prompt": "Hi", "completion": "Hello"}
IDS = {"input_ids": [7, 8, 9, 10], "labels": [-100, -100, 9, 10]}


def rows_in(corpus):
    return [corpus.train.row(row) for row in corpus.train.in_file_order(np.arange(corpus.train.rows_per_epoch))]


def learned(row, name="loss_weight"):
    """Each learned id with its number."""
    return list(zip(row.labels[row.labels >= 0].tolist(), row.learned_values(name, 1.0).tolist(), strict=True))


def plain(rows):
    return [(row.input_ids.tolist(), row.starts.tolist(), learned(row)) for row in rows]


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        (IDS | {"loss_weight": [None, 0, -2, 0.5]}, {}, [(9, -2), (10, 0.5)]),
        (IDS | {"loss_weight": [1, 2, 3, 4]}, {"max_length": 3}, [(9, 3)]),
        (IDS | {"loss_weight": "[1, 2, 3, 4]", "attention_mask": [0, 1, 1, 0]}, {}, [(9, 3)]),
        ({"input_ids": [7, 8, 9], "labels": [-100, 9, 10], "loss_weight": [1, 2, 3]}, {}, [(9, 2), (10, 3)]),
        ({"input_ids": [2, 2, 2, 7, 8, 2, 2], "loss_weight": [0, 1, 2, 3, 4, 5, 6]}, {}, [(8, 4), (2, 5)]),
        (IDS | {"loss_weight": 0}, {}, [(9, 0), (10, 0)]),
        (IDS | {"loss_weight": None}, {}, [(9, 1), (10, 1)]),
    ],
    ids=["list", "truncated", "masked", "shifted", "padded", "zero", "null"],
)
def test_a_weight_stays_with_its_label(bench, record, keys, expected):
    corpus = bench.corpus(bench.write("a.jsonl", [IDS, record, IDS | {"loss_weight": [0, 0, 5, 6]}]), **keys)
    before, row, after = rows_in(corpus)
    assert (before.fields, learned(row), learned(after)[0]) == ({}, expected, (9, 5))
    assert learned(*corpus.encoder.encode([record]).rows) == expected


def test_a_mapped_column_and_named_fields_in_each_format_and_shape(bench):
    records = [ASKED | {"reward": -0.5, "Level": 3}, {"prompt": "A", "completion": "b", "reward": None, "Level": 4}]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    pd.DataFrame(records).to_csv("a.csv", index=False)
    chats = [{"messages": CHAT, "reward": -0.5, "level": 3}, {"messages": CHAT, "level": 4}]
    for path in ("a.parquet", "a.csv", bench.write("a.jsonl", chats), records, pd.DataFrame(records)):
        source = {"path": path, "columns": {"loss_weight": "reward"}}
        corpus = bench.corpus(source, fields="level", chat_template="chatml")
        assert [row.fields for row in rows_in(corpus)] == [{"loss_weight": -0.5, "level": 3}, {"level": 4}]
        assert "reward" in next(iter(corpus.fields.values()))["numbers for the loss"]


def test_each_token_of_a_window_has_its_documents_numbers(bench):
    texts = [letter * 30 for letter in "QWZXJKVY"]
    records = [{"text": text, "kind": at} | ({"loss_weight": -at} if at % 3 else {}) for at, text in enumerate(texts)]
    bench.write("d/a.jsonl", records[:1])
    bench.write("d/b.jsonl", records[1:])
    corpus = bench.corpus("d", fields="kind", max_length=25, eval_rows=2)
    held = [rows.row(at) for rows in corpus.eval for at in range(len(rows))]
    number_of = {corpus.tokenizer.encode(text[0])[0]: at for at, text in enumerate(texts)}
    assert held and len(rows_in(corpus)) > 6
    for row in rows_in(corpus) + held:
        for (token, weight), (_, kind) in zip(learned(row), learned(row, "kind"), strict=True):
            assert kind == number_of.get(token, kind) and weight == (-kind if kind % 3 else 1)


@pytest.mark.parametrize(
    ("record", "keys", "words"),
    [
        (ASKED | {"loss_weight": float("nan")}, {}, "'loss_weight' is nan"),
        (ASKED | {"loss_weight": 1e300}, {}, "finite number"),
        (ASKED | {"loss_weight": "high"}, {}, "'loss_weight' is text, but must be a number"),
        (ASKED | {"loss_weight": [1, 2]}, {}, "needs input_ids"),
        (IDS | {"loss_weight": [1, 2]}, {}, "has 2 values, but the row has 4 ids"),
        (IDS | {"loss_weight": [1, 1, None, 1]}, {}, r"'loss_weight\[2\]' is nan"),
        (IDS | {"loss_weight": [1, "1", 1, 1]}, {}, r"'loss_weight\[1\]' is text"),
        (IDS, {"fields": "level"}, "'level' is null or missing"),
        (ASKED | {"advantage": 0.5}, {}, "A row's weight is its loss_weight"),
        ({"input_ids": [5, 100000]}, {}, "past the model's vocabulary"),
        ({"input_ids": [5, 6, 7, 8, 9]}, {"max_length": 4, "overlong": "error"}, "has 5 tokens"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_in_a_file_and_in_memory(bench, record, keys, words):
    good = IDS | {"level": 1}
    with pytest.raises(UserError, match=f"a.jsonl, line 2.*{words}"):
        bench.corpus(bench.write("a.jsonl", [good, record]), **keys)
    with pytest.raises(UserError, match=rf"rows\[1\].*{words}"):
        bench.corpus([good], **keys).encoder.encode([good, record])


def test_fields_that_no_row_could_have_are_refused(bench):
    with pytest.raises(UserError, match="txt has no fields, but the loss needs 'level'"):
        bench.corpus(bench.write("a.txt", "Some text"), fields="level")
    with pytest.raises(UserError, match="'labels', which is part of the row itself"):
        bench.corpus([IDS], fields="labels")
    with pytest.raises(UserError, match="no row has the field 'score'"):
        bench.corpus({"path": [IDS], "columns": {"loss_weight": "score"}})


def test_ignoring_the_weights_changes_the_rows(bench):
    path = bench.write("a.jsonl", [ASKED | {"loss_weight": 2}])
    weighted, ignored = bench.corpus(path), bench.corpus({"path": path, "ignore": "loss_weight"})
    assert rows_in(ignored)[0].fields == {} and changed_content(weighted.fingerprints, ignored.fingerprints)


@pytest.mark.parametrize(
    ("records", "keys"),
    [
        ([ASKED | {"loss_weight": 2}, {"messages": CHAT}, IDS, {"instruction": "Say hi", "output": "Hi"}], {}),
        ([{"prompt": "Hello there! " * 9, "completion": "b"}, {"prompt": "A", "completion": "b c " * 9}], {}),
        ([{"text": "The cat sat on the mat. " * 9, "loss_weight": 0.5}, {"text": "The dog"}], {"pack": False}),
        ([{"text": "The cat sat on the mat. " * 9, "loss_weight": 0.5}], {}),
        ([{"prompt": "Q", "chosen": "a", "rejected": r, "loss_weight": 3} for r in ("a", "b c " * 20)], "dpo"),
    ],
    ids=["shapes", "overlong", "documents", "windows", "pairs"],
)
def test_rows_in_memory_are_the_rows_of_a_file(bench, records, keys):
    keys = ({"objective": keys} if isinstance(keys, str) else keys) | {"chat_template": "chatml", "max_length": 24}
    corpus = bench.corpus(bench.write("a.jsonl", records), **keys)
    for given in (records, pd.DataFrame(records)):
        assert plain(rows_in(bench.corpus(given, **keys))) == plain(rows_in(corpus))
        assert plain(corpus.encoder.encode(given).rows) == plain(rows_in(corpus))


def test_rows_in_memory_may_hold_arrays_and_follow_the_recipes_columns(bench):
    source = {"path": [{"q": "Hi", "a": "Hello", "w": 2}], "columns": {"prompt": "q", "completion": "a"}}
    source["columns"]["loss_weight"] = "w"
    corpus = bench.corpus(source)
    arrays = {"input_ids": torch.tensor([7, 8, 9]), "w": np.array([0, 0.5, 2]), "q": "?", "a": "!"}
    encoded = corpus.encoder.encode([source["path"][0], {"input_ids": (7,)}, arrays])
    assert [len(rows) for rows in encoded.by_record] == [1, 0, 1]
    assert plain(encoded.rows) == [*plain(rows_in(corpus)), ([7, 8, 9], [0], [(8, 0.5), (9, 2)])]
    with pytest.raises(UserError, match=r"rows\[0\] is a str"):
        corpus.encoder.encode(["Hello"])


def test_a_list_is_rows_unless_it_is_sources(bench):
    rows = [{"path": "main.py", "text": "x" * (1 << 20)}] * 20  # more than a recipe's settings may be
    keys = {"model": {"path": "m"}, "data": {"train": rows, "eval": [rows[:1], "b.txt"], "cache_dir": "cache"}}
    recipe = load_recipe(keys, ["data.train.0.name=code"]).model_copy(update={"data.eval": [ASKED]})
    assert (len(recipe.data.train), recipe.data.train[0].name) == (1, "code") and len(repr(recipe)) < 10_000
    assert [source.path for source in DataConfig(train=[{"path": "a", "weight": 2}]).train] == ["a"]
    with pytest.raises(UserError, match=r"The nearest is data\.train\.weight"):
        load_recipe(keys | {"data": {"train": [{"path": "a", "wieght": 2}]}})
    saved = json.loads(json.dumps(saved_form(store_datasets(recipe.model_copy(update={"data.train": [ASKED]})))))
    assert bench.rows(saved["data"]["train"]) == bench.rows([ASKED])
