"""Rows that would teach something else than they say are read as they are meant, left out, or refused."""

import pytest
from transformers import AutoTokenizer

from distrain import UserError

BOS, EOS, PAD, NO = 1, 2, 0, -100
GOOD = {"prompt": "Q", "completion": "A"}
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8]}, ([5, 6, 7, 8], [NO, 6, 7, 8])),
        ({"input_ids": [5, 6, 7], "labels": [NO, 7, NO]}, ([5, 6, 7], [NO, NO, 7])),
        ({"input_ids": [5, 6, 7], "labels": [NO, NO, 8]}, ([5, 6, 7, 8], [NO, NO, NO, 8])),
        ({"input_ids": [5, 6, 2], "labels": [6, 2, NO], "attention_mask": [1, 1, 0]}, ([5, 6, 2], [NO, 6, 2])),
        ({"input_ids": [7, 7, 7], "labels": [7, 7, 7]}, ([7, 7, 7], [NO, 7, 7])),
    ],
)
def test_shifted_labels_are_not_shifted_again(bench, record, expected):
    assert bench.rows(bench.write("a.jsonl", [record])) == [expected]


def test_shifted_labels_beside_a_mask_are_refused(bench):
    record = {"input_ids": [5, 6, 7], "labels": [6, 7, 8], "completion_mask": [0, 1, 1]}
    with pytest.raises(UserError, match="'labels' is shifted"):
        bench.corpus(bench.write("a.jsonl", [record]))


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize(
    ("pad", "ids", "expected"),
    [
        ("<unk>", [5, 6, *[PAD] * 40], [5, 6]),
        ("<unk>", [5, 6, EOS, PAD], [5, 6, EOS]),
        ("<unk>", [PAD, PAD, 5, 6], [5, 6]),
        ("<unk>", [PAD, BOS, 5], [BOS, 5]),
        ("<unk>", [PAD, 5, PAD, 6, PAD], [PAD, 5, PAD, 6, PAD]),
        ("</s>", [5, 6, *[EOS] * 40], [5, 6, EOS]),
        ("</s>", [*[EOS] * 40, 5, 6], [5, 6]),
        ("</s>", [EOS, 5, EOS], [EOS, 5, EOS]),
    ],
)
def test_padding_without_a_mask_is_not_learned(bench, pad, ids, expected, with_labels):
    AutoTokenizer.from_pretrained(bench.tokenizer_folders["bytes"], pad_token=pad).save_pretrained("padded")
    record = {"input_ids": ids} | ({"labels": ids} if with_labels else {})
    assert bench.rows(bench.write("a.jsonl", [record]), kind="padded") == [(expected, [NO, *expected[1:]])]


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy pieces"])
@pytest.mark.parametrize("learn", ["answers", "all"])
def test_a_stop_token_within_an_answer_is_learned_as_text(bench, kind, learn):
    text = "Write </s> at the end."
    for record in (GOOD | {"completion": f"{text}</s>\n"}, {"messages": [USER, ANSWER | {"content": text}]}):
        corpus = bench.corpus(bench.write("a.jsonl", [record]), kind=kind, chat_template="firefly", learn=learn)
        [(ids, _)] = bench.rows_of(corpus)
        assert (ids.count(EOS), ids[-1]) == (1 + ("messages" in record), EOS)
        assert corpus.tokenizer.decode(ids).endswith(f"{text}</s>")


def test_an_empty_answer_or_prompt_is_left_out_and_counted(bench, caplog):
    chat = {"messages": [USER, ANSWER | {"content": ""}, USER, ANSWER]}
    empty = [GOOD | {"completion": ""}, GOOD | {"completion": " </s>"}, {"instruction": "Q", "output": "\n"}]
    name = bench.write("a.jsonl", [GOOD, *empty, GOOD | {"prompt": ""}, chat])
    assert bench.texts(name, chat_template="firefly") == ["Q⟦A</s>⟧", "<s>Q</s></s>Q</s>⟦A</s>⟧"]
    assert "4 record(s) have an empty answer" in caplog.text
    assert "1 record(s) were dropped, as their prompt is empty" in caplog.text
    pairs = [{"prompt": "Q", "chosen": "", "rejected": "B"}, {"prompt": "Q", "chosen": "A", "rejected": ""}]
    assert bench.texts(bench.write("b.jsonl", pairs), objective="dpo") == ["Q⟦A</s>⟧Q⟦</s>⟧"]


def test_a_source_that_is_mostly_without_answers_is_refused(bench):
    name = bench.write("a.jsonl", [GOOD, *[{"messages": [USER]}] * 10])
    with pytest.raises(UserError, match=r"10 of 11 records have no prompt, or no answer.*data\.bad_rows=drop"):
        bench.corpus(name, chat_template="firefly")
    assert len(bench.rows(name, chat_template="firefly", bad_rows="drop")) == 1


def test_completions_that_repeat_their_prompts_are_refused_with_a_fix_that_works(bench):
    repeating = {"prompt": "Q?", "completion": "Q?A"}
    assert len(bench.rows(bench.write("a.jsonl", [repeating, GOOD]))) == 2
    with pytest.raises(UserError, match="starts with its prompt"):
        bench.corpus(bench.write("a.jsonl", [repeating]))
    assert bench.texts("a.jsonl", prompt_format="{prompt}") == ["Q?⟦Q?A</s>⟧"]


def test_bad_rows_can_be_left_out_and_are_counted_on_every_start(bench, caplog):
    bench.write("d/a.jsonl", [GOOD, GOOD | {"label": False}, {"messages": [USER, ANSWER]}])
    bench.write("d/b.csv", 'prompt,completion\nQ1,"A1\nQ2,12"\nQ,B\n')
    bench.write("d/c.csv", "id,type,body\n1,text,Hello\n2,image,cat\n")
    with pytest.raises(UserError, match="line 2: field 'label'"):
        bench.corpus("d")
    for _ in range(2):
        caplog.clear()
        assert bench.texts("d", bad_rows="drop") == ["Q⟦A</s>⟧", "Q⟦B</s>⟧"]
        assert "4 record(s) are left out under data.bad_rows=drop, such as d/a.jsonl, line 2" in caplog.text
    with pytest.raises(UserError, match=r"no rows to learn from.*c\.csv, line 1: as a header"):
        bench.corpus("d/c.csv", bad_rows="drop")
