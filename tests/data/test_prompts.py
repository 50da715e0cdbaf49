"""A prompt to generate from has the ids that training puts before the same row's last answer."""

import json

import pandas as pd
import pytest

from distrain import UserError
from distrain.data.prompt_rows import PromptEncoder

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TURNS = [USER, ANSWER | {"content": "earlier"}, USER]
ALPACA = {"system": "S", "instruction": "Q", "input": "more", "output": "A"}
CHATML, DPO = {"chat_template": "chatml"}, {"chat_template": "chatml", "objective": "dpo"}
SHAREGPT = {"conversations": [{"from": "human", "value": "Q"}]}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("row", "columns", "keys"),
    [
        ({"system": "S", "prompt": "Q", "completion": "A"}, {}, {}),
        ({"prompt": "P", "question": "Q", "best": "A"}, {"prompt": "question", "completion": "best"}, {}),
        (ALPACA, {}, {}),
        (ALPACA | {"history": [["before", "earlier"]]}, {}, CHATML),
        (ALPACA, {}, {"prompt_format": "<{instruction}>"}),
        (ALPACA, {}, {"prompt_format": "{system}<{instruction}>"}),
        ({"messages": [*TURNS, ANSWER], "tools": [{"name": "add"}]}, {}, CHATML),
        ({"prompt": TURNS, "completion": [ANSWER]}, {}, CHATML),
        ({"input_ids": [9, 8, 38], "labels": [-100, -100, 38]}, {}, {}),
        ({"chosen": [*TURNS, ANSWER], "rejected": [*TURNS, ANSWER | {"content": "B"}]}, {}, DPO),
        (SHAREGPT | {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}}, {}, DPO),
        ({"q": "Q", "x": "A", "y": "B"}, {"prompt": "q", "chosen": "x", "rejected": "y"}, DPO),
    ],
)
def test_a_row_gives_the_prompt_of_training_and_its_answer(bench, row, columns, keys, suffix):
    cells = {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
    pd.DataFrame([cells]).to_csv("a.csv", index=False)
    pd.DataFrame([row]).to_parquet("a.parquet")
    source = {"path": bench.write("a.jsonl", [row]), "columns": columns}
    corpus = bench.corpus(source, learn="answers" if "input_ids" in row else "last_answer", **keys)
    [(ids, labels)] = bench.rows_of(corpus)
    data = bench.recipe(source, **keys).data
    [prompt] = PromptEncoder(corpus.tokenizer, corpus.prompt_style).read(f"a.{suffix}", data)
    assert (prompt.ids, prompt.expected) == (ids[: [label >= 0 for label in labels].index(True)], "A")


def test_a_text_file_has_a_prompt_on_each_line(bench):
    encoder = PromptEncoder(stock := bench.stock(), {"kind": "plain"}, system="S")
    prompts = encoder.read(bench.write("a.txt", "\ufeffone\r\n\r\ntwo"), None)
    assert [stock.decode(prompt.ids) for prompt in prompts] == ["S\n\none", "S\n\ntwo"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"tools": [{"name": "add"}]}, "does not render 'tools'"),
        ({"image": "cat.png"}, "'image' holds images"),
        ({"passage": "Cats purr."}, "'passage' holds text that the row would lack"),
    ],
)
def test_what_would_not_reach_the_prompt_is_refused(bench, caplog, more, message):
    corpus = bench.corpus(bench.write("a.jsonl", [{"messages": [USER, ANSWER]}]), chat_template="firefly")
    encoder = PromptEncoder(corpus.tokenizer, corpus.prompt_style)
    name = bench.write("b.jsonl", [{"messages": [USER], "id": 1, "label": 0, "answer": {"sum": 2}} | more])
    with pytest.raises(UserError, match=f"b.jsonl, line 1: .*{message}"):
        encoder.read(name, None)
    [prompt] = encoder.read(name, bench.recipe({"path": "a.jsonl", "ignore": list(more)}).data)
    assert (prompt.expected, "WARNING" in caplog.text) == ('{"sum": 2}', False)
    with pytest.raises(UserError, match=r"c.jsonl, line 1: the fields \(title\) hold no prompt"):
        encoder.read(bench.write("c.jsonl", [{"title": "Q"}]), None)
