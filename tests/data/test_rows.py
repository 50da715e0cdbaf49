"""Running text, prompts with completions, instructions and ready-made ids, against the stock tokenizer."""

import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from distrain import UserError
from distrain.data.prompt_rows import PromptEncoder

KINDS = ["bytes", "bytes+bos", "pieces", "legacy pieces"]
BOS, EOS = 1, 2


@pytest.mark.parametrize("kind", KINDS)
def test_documents_are_joined_cut_into_windows_and_kept_apart(bench, kind):
    texts = ["The cat sat.", "Hello there! A </s> is only text here.", "Paris", "the old red barn, and the dog"]
    bench.write("d/1.jsonl", [{"text": text} for text in [texts[0], "", *texts[1:3]]])
    bench.write("d/2.txt", texts[3])
    stock = bench.stock(kind)
    stream = [(token, at == 0) for text in texts for at, token in enumerate([*stock.encode(text), EOS])]
    windows = [window for at in range(0, len(stream), 7) if len(window := stream[at : at + 7]) > 1]
    train = bench.corpus("d", kind=kind, max_length=7, shuffle=False).train
    assert train.lengths(train.pick(0, train.rows_per_epoch)).tolist() == list(map(len, windows))
    for at, window in enumerate(windows):
        row, starts = train.row(at), [i for i, (_, first) in enumerate(window) if first or i == 0]
        assert row.input_ids.tolist() == [token for token, _ in window]
        assert row.starts.tolist() == starts
        assert row.labels.tolist() == [-100 if i in starts else token for i, (token, _) in enumerate(window)]
        assert row.input_ids.dtype == row.labels.dtype == np.int64


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pieces", [["the", " cat", "  ", "\n", "\n\n", ".", "'s", " 42"], ["猫", "坐", "。", "\n"]])
def test_a_long_text_file_has_the_ids_of_tokenizing_it_whole(bench, kind, pieces):
    text = "".join(random.Random(0).choices(pieces, k=50_000))
    [(ids, labels)] = bench.rows(bench.write("a.txt", text), kind=kind, max_length=10**6, bad_rows="drop")
    assert ids == [*bench.stock(kind).encode(text), EOS]
    assert labels[1:] == ids[1:]


def test_without_packing_each_document_is_a_row_under_overlong(bench, caplog):
    bench.write("d/1.jsonl", [{"text": text} for text in ("xy", "", "z" * 9)])
    bench.write("d/2.txt", "xz</s>yz")
    bench.corpus("d")
    cached, keys = bench.cached(), {"pack": False, "max_length": 5}
    assert bench.texts("d", **keys) == ["x⟦y</s>⟧", "z⟦zzzz⟧", "x⟦z</s>⟧", "y⟦z</s>⟧"]
    assert (len(bench.rows("d", overlong="drop", **keys)), bench.cached()) == (3, cached)
    assert bench.corpus("d", **keys).stop_token_ids == [EOS]
    with pytest.raises(UserError, match=r"d/1\.jsonl, line 3: the example has 10 tokens"):
        bench.corpus("d", overlong="error", **keys)
    with pytest.raises(UserError, match="always packed"):
        bench.corpus({"path": bench.write("a.bin", b"\5\0\6\0"), "dtype": "uint16"}, **keys)
    bench.corpus(bench.write("a.jsonl", [{"input_ids": [5, 6]}]), **keys)
    assert "data.pack=false changes nothing" in caplog.text


def test_eos_in_a_text_file_ends_a_document(bench):
    assert bench.texts(bench.write("a.txt", "x y</s>z y</s>")) == ["x⟦ y</s>⟧z⟦ y</s>⟧"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("The capital is", " Paris"), ("Answer:", "the cat"), ("th", "e cat"), ("Hello\n\n", "the"), ("Q: ", "four")],
)
def test_a_completion_continues_the_ids_that_inference_sends(bench, kind, prompt, completion):
    corpus = bench.corpus(bench.write("a.jsonl", [{"prompt": prompt, "completion": completion}]), kind=kind)
    [(ids, labels)], stock = bench.rows_of(corpus), bench.stock(kind)
    asked = stock.encode(prompt)
    assert ids[: len(asked)] == asked == PromptEncoder(corpus.tokenizer, corpus.prompt_style).encode(prompt).ids
    assert labels == [-100] * len(asked) + ids[len(asked) :]
    assert stock.decode(ids) == stock.decode(asked) + completion + "</s>"  # no stray space
    assert corpus.answer_stop_ids == corpus.stop_token_ids == [EOS] == [stock.pad_token_id] == labels[-1:]
    if (whole := stock.encode(prompt + completion))[: len(asked)] == asked:
        assert ids == [*whole, EOS]


def test_bos_and_eos_that_the_text_spells_out_are_not_doubled(bench):
    name = bench.write("a.jsonl", [{"prompt": "<s>Q:", "completion": "a</s>"}])
    assert bench.texts(name, kind="bytes+bos") == ["<s>Q:⟦a</s>⟧"]
    assert bench.texts(name, kind="bytes+bos", learn="all") == ["<s>⟦Q:a</s>⟧"]


ALPACA = [
    {"instruction": "Add", "input": "1 2", "output": "3", "text": "unused"},
    {"instruction": "Greet", "input": "", "output": "Hi"},
]


def test_instructions_take_the_first_format_whose_fields_are_filled(bench):
    name, formats = bench.write("a.jsonl", ALPACA), ["指令：{instruction}\n{input}\n答：", "{{{Instruction}}}："]
    assert bench.texts(name, prompt_format=formats, chat_template="chatml") == [
        "指令：Add\n1 2\n答：⟦3</s>⟧",
        "{Greet}：⟦Hi</s>⟧",
    ]
    corpus = bench.corpus(name, prompt_format=formats)
    for prompt, expected in [("Sing", "{Sing}："), ('{"instruction": "a", "input": "b"}', "指令：a\nb\n答：")]:
        assert PromptEncoder(corpus.tokenizer, corpus.prompt_style).encode(prompt).ids == bench.stock().encode(expected)


def test_instructions_without_a_format_are_a_chat_turn_or_else_plain(bench):
    name = bench.write("a.jsonl", [*ALPACA, {"input": "Why", "output": "So"}])
    assert bench.texts(name, chat_template="firefly") == [
        "<s>Add\n\n1 2</s>⟦3</s>⟧",
        "<s>Greet</s>⟦Hi</s>⟧",
        "<s>Why</s>⟦So</s>⟧",
    ]
    assert bench.texts(name) == [
        "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n⟦3</s>⟧",
        "### Instruction:\nGreet\n\n### Response:\n⟦Hi</s>⟧",
        "### Instruction:\nWhy\n\n### Response:\n⟦So</s>⟧",
    ]


def test_a_format_may_use_any_field(bench, caplog):
    source = {"path": bench.write("a.jsonl", [{"n": 7, "q": "{x}", "a": "yes"}]), "columns": {"completion": "a"}}
    assert bench.texts(source, prompt_format="{n}. {q} ") == ["7. {x} ⟦yes</s>⟧"]
    assert "1 prompt(s) end in a space" in caplog.text


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        (["{instruction}{input}", "{input}"], "line 2: field 'input' is missing or empty"),
        ("{question}", "line 1: field 'question' is missing"),
        ("{instruction", "not a format string"),
        ("{}", "needs fields"),
        ("{instruction}{output}", "the answer follows the prompt"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(bench, formats, message):
    with pytest.raises(UserError, match=message):
        bench.corpus(bench.write("a.jsonl", ALPACA), prompt_format=formats)


def test_ready_made_rows_lose_their_padding_by_the_mask(bench, caplog):
    records = [
        {"input_ids": [2, 2, 5, 6, 2], "attention_mask": [0, 0, 1, 1, 1], "labels": [2, 2, 5, 9, 2]},
        {"input_ids": [5, 2, 2], "attention_mask": [True, True, False]},
        {"input_ids": [5, 6], "labels": [5, -100]},
        {"input_ids": "[70000, 8]"},
    ]
    assert bench.rows(bench.write("a.jsonl", records), limits={"vocab_size": 70_001}) == [
        ([5, 6, 2], [-100, 9, 2]),
        ([5, 2], [-100, 2]),
        ([70000, 8], [-100, 8]),
    ]
    assert "1 record(s) were dropped" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 500]}, "'input_ids' or 'labels': token id 500 is past the model's vocabulary of 500"),
        ({"input_ids": [1, 2], "labels": [1, 501]}, "token id 501"),
        ({"input_ids": [1, 2**70]}, "past any vocabulary"),
        ({"input_ids": [1, -3]}, "the id -3"),
        ({"input_ids": [1, 2.0]}, r"'input_ids\[1\]' is a number"),
        ({"input_ids": [[1, 2]]}, r"'input_ids\[0\]' is a list"),
        ({"input_ids": [1, 2], "labels": [2]}, "'labels' has 1 values"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "Use -100"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "only 0"),
    ],
)
def test_wrong_ready_made_ids_are_refused(bench, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2.*{message}"):
        bench.corpus(bench.write("a.jsonl", [{"input_ids": [1, 2]}, record]), limits={"vocab_size": 500})


LONG = [
    {"input_ids": [5, 6, 7, 2]},
    {"input_ids": [5, 6, 7, 8, 9, 2]},
    {"input_ids": [5, 6, 7, 8, 9, 2], "labels": [-100] * 4 + [9, 2]},
]


def test_overlong_examples_are_cut_dropped_or_refused_and_counted_on_every_start(bench, caplog):
    name = bench.write("a.jsonl", LONG)
    for _ in range(2):
        caplog.clear()
        assert [ids for ids, _ in bench.rows(name, max_length=4)] == [[5, 6, 7, 2], [5, 6, 7, 8]]
        assert "1 example(s) are longer than data.max_length=4 and were truncated, by 2 tokens" in caplog.text
        assert "1 example(s) were dropped, as truncating to data.max_length=4 leaves them no target" in caplog.text
    assert len(bench.rows(name, max_length=4, overlong="drop")) == 1
    assert "2 example(s) are longer than data.max_length=4 and were dropped" in caplog.text
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: the example has 6 tokens"):
        bench.corpus(name, max_length=4, overlong="error")


def test_data_that_the_limit_leaves_without_a_target_is_refused(bench):
    with pytest.raises(UserError, match=r"no rows to learn from.*Raise data\.max_length"):
        bench.corpus(bench.write("a.jsonl", LONG[2:]), max_length=4)


def test_max_length_follows_the_models_positions(bench):
    name = bench.write("a.jsonl", LONG)
    assert [bench.corpus(name, limits={"max_positions": n}).max_length for n in (5, 9999, None)] == [5, 2048, 2048]
    with pytest.raises(UserError, match="max_length is 6, but the model has 5 positions"):
        bench.corpus(name, max_length=6, limits={"max_positions": 5})


def test_special_and_new_tokens_are_used_and_saved(bench):
    name = bench.write("a.jsonl", [{"prompt": "<tool>", "completion": "a"}])
    model = {"path": "m", "special_tokens": {"eos": "<|im_end|>", "bos": "<go>"}, "new_tokens": ["<tool>"]}
    size = len(bench.stock("base"))
    corpus = bench.corpus(name, kind="base", model=model, limits={"vocab_size": size, "growable": True})
    corpus.tokenizer.save_pretrained("saved")
    saved = AutoTokenizer.from_pretrained("saved")
    [(ids, _)] = bench.rows_of(corpus)
    assert saved.convert_ids_to_tokens(ids) == ["<go>", "<tool>", "a", "<|im_end|>"]
    assert (saved.encode("<tool>"), [saved.eos_token_id]) == (ids[:2], corpus.stop_token_ids)
    with pytest.raises(UserError, match="past the model's vocabulary"):
        bench.corpus(name, kind="base", model=model, limits={"vocab_size": size})


def test_text_that_the_tokenizer_cannot_spell_is_counted(bench, caplog):
    bench.corpus(bench.write("a.txt", "the 猫"), kind="pieces")
    assert "1 token(s) are the unknown token" in caplog.text
    with pytest.raises(UserError, match=r"tokens are the unknown token\. Set model\.tokenizer"):
        bench.corpus(bench.write("a.txt", "the 猫" * 200), kind="pieces")
