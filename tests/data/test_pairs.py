"""Preference rows: one row of two documents, in which only the answers are learned."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrain.data import changed_content
from distrain.errors import UserError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, GOOD, BAD = said("user", "Q"), said("assistant", "A"), said("assistant", "B")
TEXTS = {"chosen": "A", "rejected": "B"}
WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
IN_CHAT = "<s>Q</s>⟦A</s>⟧<s>Q</s>⟦B</s>⟧"
CHATS = {
    "TRL": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": WHOLE,
    "UltraFeedback": WHOLE | {"prompt": "Q", "messages": [ASK, GOOD], "score_chosen": 8.5},
    "prompt repeated": WHOLE | {"prompt": [ASK]},
    "text prompt": {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
    "text answers": {"messages": [ASK]} | TEXTS,
    "chosen copied": {"messages": [ASK, GOOD]} | TEXTS,
    "Alpaca": {"instruction": "Q", "input": ""} | TEXTS,
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "A"},
        "rejected": {"from": "gpt", "value": "B"},
    },
}


def pairs(bench, records, source=None, **keys):
    source = {"path": bench.write("a.jsonl", records), **(source or {})}
    return bench.texts(source, objective="dpo", **{"chat_template": "firefly"} | keys)


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_shape_and_format_gives_the_same_pair(bench, name, suffix):
    record = CHATS[name]
    table = io.StringIO()
    csv.writer(table).writerows([record, [v if isinstance(v, str) else json.dumps(v) for v in record.values()]])
    bench.write("a.csv", table.getvalue())
    bench.write("a.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), "a.parquet")
    assert bench.texts(f"a.{suffix}", objective="dpo", chat_template="firefly") == [IN_CHAT]


@pytest.mark.parametrize(
    ("record", "source", "keys", "expected"),
    [
        ({"prompt": "Q", "chosen": "A</s>", "rejected": "B"}, {}, {}, "Q⟦A</s>⟧Q⟦B</s>⟧"),
        ({"chosen": "The cat", "rejected": "The capital"}, {}, {}, "The⟦ cat</s>⟧The⟦ capital</s>⟧"),
        ({"q": "Q", "x": "A", "y": "B"}, {"columns": {"prompt": "q", "chosen": "x", "rejected": "y"}}, {}, None),
        ({"q": "Q"} | TEXTS, {}, {"prompt_format": "{q}"}, None),
        ({"messages": [ASK, GOOD], "rejected_response": "B"}, {}, {}, IN_CHAT),
        ({"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, {}, {}, IN_CHAT),
        (
            {side: [ASK, said("assistant", "H"), ASK, last] for side, last in (("chosen", GOOD), ("rejected", BAD))},
            {},
            {},
            "<s>Q</s>H</s>Q</s>⟦A</s>⟧<s>Q</s>H</s>Q</s>⟦B</s>⟧",
        ),
        (
            {"prompt": "Q"} | {side: [said("assistant", "H"), *chat] for side, chat in WHOLE.items()},
            {},
            {},
            "<s>H</s>Q</s>⟦A</s>⟧<s>H</s>Q</s>⟦B</s>⟧",
        ),
        (
            {"instruction": "Q", "system": "S", "history": [["P", "H"]]} | TEXTS,
            {},
            {},
            "<s>S</s>P</s>H</s>Q</s>⟦A</s>⟧<s>S</s>P</s>H</s>Q</s>⟦B</s>⟧",
        ),
    ],
)
def test_other_prompts(bench, record, source, keys, expected):
    assert pairs(bench, [record], source, **keys) == [expected or "Q⟦A</s>⟧Q⟦B</s>⟧"]


@pytest.mark.parametrize("kind", ["bytes+bos", "pieces"])
def test_ids_are_those_of_the_stock_tokenizer(bench, kind):
    asked = [said("user", "What is the capital of France?")]
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"city": "Paris"}}}
    answers = [
        [said("assistant", "", tool_calls=[call]), said("tool", "Paris"), said("assistant", "Paris.")],
        [said("assistant", "The old red barn.")],
    ]
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    text = {"prompt": "The cat sat on", "chosen": " the mat", "rejected": " the old red barn"}
    bench.write("a.jsonl", [{"prompt": asked, "chosen": answers[0], "rejected": answers[1], "tools": tools}, text])
    corpus = bench.corpus("a.jsonl", kind=kind, objective="dpo", chat_template="chatml")
    stock = corpus.tokenizer
    expected = [
        [stock.apply_chat_template(asked + answer, tools=tools)["input_ids"] for answer in answers],
        [[*stock.encode(text["prompt"] + text[side]), 2] for side in TEXTS],
    ]
    for at, (chosen, rejected) in enumerate(expected):
        row = corpus.train.row(at)
        assert (row.input_ids.tolist(), row.starts.tolist()) == (chosen + rejected, [0, len(chosen)])
        assert corpus.train.lengths(np.array([at])) == len(row) <= corpus.train.longest


def test_max_length_bounds_each_answer_and_useless_pairs_are_counted(bench, caplog):
    records = [
        {"prompt": "Q", "chosen": "123456", "rejected": "7"},
        {"prompt": "Q", "chosen": "12345", "rejected": "12346"},
        {"prompt": "Q", "chosen": "1", "rejected": "1"},
        {"prompt": "1234", "chosen": "5", "rejected": "6"},
        {"prompt": "Q", "chosen": "12", "rejected": "34"},
    ]
    fitting = "Q⟦12</s>⟧Q⟦34</s>⟧"
    assert pairs(bench, records, max_length=4) == ["Q⟦123⟧Q⟦7</s>⟧", fitting]
    assert "2 pair(s) were dropped, as both answers are the same" in caplog.text
    assert "1 example(s) were dropped, as truncating" in caplog.text
    assert pairs(bench, records, max_length=4, overlong="drop") == [fitting]
    with pytest.raises(UserError, match="line 1: the example has 8 tokens"):
        pairs(bench, records, max_length=4, overlong="error")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "KTO"),
        ({"messages": [ASK, GOOD]}, "objective.name"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "'rejected' is null"),
        ({"prompt": "Q", "chosen": [GOOD], "rejected": []}, "'rejected' has no messages"),
        ({"prompt": "Q", "label": 0} | TEXTS, "'label' may mark"),
        (TEXTS, "no prompt"),
        (TEXTS | {"system": "S"}, "no prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"task": "Q", "chosen": "The cat", "rejected": "The dog"}, "'task' looks like the pair's prompt"),
        (WHOLE | {"prompt": "Another"}, "'prompt' is the pair's prompt, but the answers are whole chats.*ignore"),
        ({"chosen": [ASK, GOOD], "rejected": [said("user", "R"), BAD]}, "one prompt and two answers"),
        ({"messages": [ASK, said("assistant", "C")]} | TEXTS, "ends with an answer"),
    ],
)
def test_what_is_no_pair_is_refused(bench, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        pairs(bench, [record])


def test_answers_that_repeat_the_prompt_have_it_once(bench):
    assert pairs(bench, [{"prompt": "Q?", "chosen": "Q?A", "rejected": "Q?B"}]) == ["Q?⟦A</s>⟧Q?⟦B</s>⟧"]
    short = {"prompt": "The cat is", "chosen": "The cat is red", "rejected": "The cat is old"}
    assert pairs(bench, [short]) == ["The cat is⟦ red</s>⟧The cat is⟦ old</s>⟧"]
    whole = [{"prompt": "The", "chosen": "The cat", "rejected": "The dog"}]
    with pytest.raises(UserError, match=r"both start with the prompt.*ignore"):
        pairs(bench, whole)
    assert pairs(bench, whole, {"ignore": "prompt"}) == ["The⟦ cat</s>⟧The⟦ dog</s>⟧"]
    greeting = {"instruction": "Hi", "chosen": "Hi there", "rejected": "Hi."}
    assert "⟦Hi there</s>⟧" in pairs(bench, [greeting, CHATS["Alpaca"]])[0]


def test_the_objective_must_fit_the_rows(bench):
    for record in (*CHATS.values(), {"prompt": "Q"} | TEXTS):
        with pytest.raises(UserError, match=r"objective\.name"):
            bench.corpus(bench.write("a.jsonl", [record]), chat_template="firefly")
    with pytest.raises(UserError, match=r"running text, but objective\.name=orpo"):
        bench.corpus(bench.write("a.txt", "Text"), objective="orpo")
    with pytest.raises(UserError, match=r"data\.learn=all"):
        pairs(bench, [WHOLE], learn="all")


def test_the_cache_and_fingerprints_tell_pairs_from_examples(bench):
    paired = bench.corpus(bench.write("a.jsonl", [WHOLE]), objective="dpo", chat_template="firefly")
    source = {"path": "a.jsonl", "columns": {"messages": "chosen"}, "ignore": "rejected"}
    single = bench.corpus(source, chat_template="firefly")
    assert "rows: its content has changed" in changed_content(single.fingerprints, paired.fingerprints)
    with pytest.raises(UserError, match=r"objective\.name"):
        bench.corpus("a.jsonl", chat_template="firefly")
