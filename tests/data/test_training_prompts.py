"""Prompts as a run's data: their ids, their columns, and what is left out."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrain import UserError, load_recipe
from distrain.data import prepare_corpus
from distrain.data.prompt_rows import PromptEncoder

CHAT = [{"role": "system", "content": "Be fine."}, {"role": "user", "content": "How are you?"}]
GRPO = {"name": "grpo", "rewards": ["a.py:f"]}


def corpus_of(bench, train, limits=None, objective=GRPO, **data):
    data = {"train": train, "cache_dir": "cache", "workers": 1, **data}
    recipe = load_recipe({"model": {"path": "model"}, "data": data, "objective": objective})
    return prepare_corpus(recipe, bench.limits(**limits or {}))


def rows_of(corpus):
    return [corpus.train.row(int(corpus.train.in_file_order(at))) for at in range(corpus.train.rows_per_epoch)]


@pytest.mark.parametrize("data", [{}, {"chat_template": "chatml"}, {"prompt_format": "Q: {prompt}\nA:"}], ids=str)
def test_a_row_has_the_ids_that_generate_gives_it(bench, data):
    records = [{"prompt": "The cat", "answer": "sat"}, {"prompt": "The dog", "system": "Hello"}]
    if "chat_template" in data:
        records += [{"messages": [*CHAT, {"role": "assistant", "content": "Fine."}]}, {"question": "What?", "id": 4}]
    corpus = corpus_of(bench, bench.write("rows.jsonl", records), **data)
    rows, prompts = rows_of(corpus), PromptEncoder(corpus.tokenizer, corpus.prompt_style).read("rows.jsonl", None)
    assert [row.input_ids.tolist() for row in rows] == [prompt.ids for prompt in prompts]
    assert [row.prompt for row in rows] == ["The cat", "The dog", CHAT, "What?"][: len(rows)]
    assert [row.columns for row in rows] == records and not any(row.learned for row in rows)
    stop = "<|im_end|>" if "chat_template" in data else "</s>"
    assert corpus.tokenizer.convert_ids_to_tokens(corpus.stop_token_ids) == [stop]


def test_a_prompt_in_the_templates_format_does_not_get_it_twice(bench):
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    corpus = corpus_of(bench, bench.write("rows.jsonl", [{"prompt": text}]), chat_template="chatml")
    assert corpus.tokenizer.decode(rows_of(corpus)[0].input_ids) == text


def test_every_column_of_a_table_keeps_its_name_and_type(bench):
    values = {"Ids": [1, 2], "when": datetime.datetime(2020, 1, 2, 3), "price": Decimal("1.10"), "blob": b"\xff"}
    values |= {"reward": 0.5, "label": False, "context": "Only the judge may read this text.", "info": {"a": [1.5]}}
    pq.write_table(pa.Table.from_pylist([values | {"q": "Why?", "notes": "x"}]), "rows.parquet")
    (row,) = rows_of(corpus_of(bench, {"path": "rows.parquet", "columns": {"prompt": "q"}, "ignore": "notes"}))
    assert {name: row.columns[name] for name in row.other_columns} == values
    assert (row.prompt, row.place) == ("Why?", "rows.parquet, row 1")


def test_a_text_file_has_a_prompt_on_each_line(bench):
    lines = [f"What is {number} and {number}?" for number in range(2000)]  # several passages
    rows = rows_of(corpus_of(bench, bench.write("prompts.txt", "\n\n".join(lines))))
    assert [row.prompt for row in rows] == lines and rows[-1].place == "prompts.txt, line 3999"


def test_copies_of_a_prompt_stay_on_one_side_whatever_their_columns(bench):
    records = [{"prompt": f"The cat {number % 10}", "id": number} for number in range(40)]
    corpus = corpus_of(bench, bench.write("rows.jsonl", records), eval_rows=8)
    held = [corpus.eval[0].row(at) for at in range(len(corpus.eval[0]))]
    assert len(held) == 8 and {row.prompt for row in held}.isdisjoint(row.prompt for row in rows_of(corpus))
    assert all(row.prompt == f"The cat {row.columns['id'] % 10}" for row in held)


@pytest.mark.parametrize("keys", [{"max_length": 4}, {"limits": {"max_positions": 5}}], ids=["max_length", "positions"])
def test_a_long_prompt_is_left_out_and_never_cut(bench, caplog, keys):
    corpus = corpus_of(bench, bench.write("rows.jsonl", [{"prompt": "1234"}, {"prompt": "12345"}]), **keys)
    assert [row.prompt for row in rows_of(corpus)] == ["1234"] and "were dropped" in caplog.text


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"answer": "4"}, {}, "line 1: the fields .answer. hold no prompt"),
        ({"prompt": "a", "completions": ["b"]}, {}, "'completions' has the name of an argument"),
        ({"question": "Which?", "choices": ["The old red barn", "The mat"]}, {}, "'choices' holds text"),
        ({"prompt": "a"}, {"learn": "all"}, "data.learn=all cannot apply"),
    ],
    ids=["no prompt", "a taken name", "choices", "learn"],
)
def test_refusals(bench, record, keys, message):
    with pytest.raises(UserError, match=message):
        corpus_of(bench, bench.write("rows.jsonl", [record]), **keys)
