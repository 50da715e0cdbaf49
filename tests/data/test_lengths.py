"""Examples are whole unless the recipe bounds them or the model cannot take them."""

from collections import Counter

import numpy as np
import pytest

from distrain import UserError
from distrain.data import windows

LONG, MODEL = "Z" * 3000, {"max_positions": 8192}


@pytest.mark.parametrize("limits", [MODEL, {}], ids=["8,192 positions", "no limit"])
def test_a_long_prompt_or_answer_is_whole(bench, caplog, limits):
    rows = [
        {"prompt": "Q", "completion": LONG},
        {"prompt": LONG, "completion": "A"},
        {"prompt": "Q", "completion": "A"},
    ]
    name = bench.write("a.jsonl", rows)
    assert bench.texts(name, limits=limits) == [f"{row['prompt']}⟦{row['completion']}</s>⟧" for row in rows]
    assert bench.corpus(name, limits=limits).max_length == 3002
    assert "WARNING" not in caplog.text


def test_both_answers_of_a_pair_are_whole(bench):
    name = bench.write("a.jsonl", [{"prompt": "Q", "chosen": LONG + "A", "rejected": LONG + "B"}])
    corpus = bench.corpus(name, objective="dpo", limits=MODEL)
    assert (corpus.max_length, corpus.train.longest, corpus.train.row(0).learned) == (3003, 6006, 6004)


def test_a_long_chat_is_whole(bench):
    messages = [{"role": role, "content": "Z" * 100} for _ in range(20) for role in ("user", "assistant")]
    [text] = bench.texts(bench.write("a.jsonl", [{"messages": messages}]), chat_template="chatml", limits=MODEL)
    assert text.count(f"⟦{'Z' * 100}<|im_end|>⟧") == 20


def test_short_examples_and_running_text_keep_the_default_length(bench):
    short, text = bench.write("a.jsonl", [{"prompt": "Q", "completion": "A"}]), bench.write("a.txt", LONG)
    corpus = bench.corpus([short, text], limits=MODEL)
    assert (corpus.max_length, [len(ids) for ids, _ in bench.rows_of(corpus)]) == (2048, [3, 2048, 953])
    assert bench.corpus(short, eval=bench.write("b.jsonl", [{"prompt": "Q", "completion": LONG}])).max_length == 3002


def test_what_the_model_cannot_take_is_cut_or_refused_in_its_name(bench, caplog):
    name, limits = bench.write("a.jsonl", [{"prompt": "Q", "completion": LONG}]), {"max_positions": 2500}
    assert bench.corpus(name, limits=limits).train.longest == 2500
    assert "longer than the model's 2,500 positions" in caplog.text
    with pytest.raises(UserError, match="3002 tokens, more than the model's 2,500 positions"):
        bench.corpus(name, limits=limits, overlong="error")


@pytest.mark.parametrize("objective", ["lm", "dpo"])
def test_the_sizes_of_all_rows_are_counted(bench, monkeypatch, objective):
    monkeypatch.setattr(windows, "_MOST_TOKENS_UNCACHED", 0)
    documents = [{"text": "Z" * (n * 7 % 40 + 1)} for n in range(40)]
    pairs = [{"prompt": f"Q{n}", "chosen": "Y" * (n % 7), "rejected": "Z" * 3} for n in range(1, 20) if n % 7]
    name = bench.write("a.jsonl", pairs if objective == "dpo" else documents)
    corpus = bench.corpus(name, eval=name, objective=objective, max_length=24)
    lengths = [np.diff(row.starts, append=len(row)) for row in map(corpus.eval[0].row, range(len(corpus.eval[0])))]
    for rows in (corpus.train, corpus.eval[0]):
        assert rows.size_counts(padded=False) == Counter(each.sum() for each in lengths)
        assert rows.size_counts(padded=True) == Counter(len(each) * each.max() for each in lengths)


def test_a_key_that_the_rows_would_not_obey_is_refused_and_an_idle_one_is_noted(bench, caplog):
    plain = bench.write("a.jsonl", [{"prompt": "Q", "completion": "A"}])
    masked = bench.write("b.jsonl", [{"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}])
    with pytest.raises(UserError, match=r"data\.prompt_format fits no row"):
        bench.corpus(plain, prompt_format="Q: {question}")
    with pytest.raises(UserError, match=r"data\.learn=all does not apply"):
        bench.corpus(masked, learn="all")
    bench.corpus(bench.write("c.jsonl", [{"input_ids": [7, 8]}]), learn="all", pack=False, prompt_format="{question}")
    assert "data.pack=false changes nothing" in caplog.text
    assert "WARNING" not in caplog.text
