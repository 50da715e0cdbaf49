"""What the model should see or say is in the row, or refused. Metadata is left alone. All text is model-written."""

import pandas as pd
import pytest

from distrain import UserError

TEXTS, ALPACA = {"prompt": "Q?", "completion": "A."}, {"instruction": "Q?", "output": "A."}
USER, ANSWER = {"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}
CHAT = {"messages": [USER, ANSWER]}
PARAGRAPH = "The oven in the old bakery loses heat whenever its door stays open. " * 3


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (ALPACA | {"context": "Passage."}, "<s>Q?\n\nPassage.</s>⟦A.</s>⟧"),
        (ALPACA | {"input": "In.", "context": ["One.", "Two."]}, "<s>Q?\n\nIn.\n\nOne.\n\nTwo.</s>⟦A.</s>⟧"),
        *((ALPACA | {"context": text}, f"<s>Q?\n\n{text}</s>⟦A.</s>⟧") for text in ("2x-3", "97", "cat")),
        (ALPACA | {"context": "doc_17"}, "<s>Q?</s>⟦A.</s>⟧"),
        (
            {"system": "Outer", "messages": [USER | {"role": "system"}, USER, ANSWER]},
            "<s>Outer\n\nQ?</s>Q?</s>⟦A.</s>⟧",
        ),
        ({"system": "Q?", "messages": [USER | {"role": "system"}, USER, ANSWER]}, "<s>Q?</s>Q?</s>⟦A.</s>⟧"),
    ],
)
def test_context_reaches_the_prompt(bench, caplog, record, expected):
    assert bench.texts(bench.write("a.jsonl", [record]), chat_template="firefly") == [expected]
    assert "WARNING" not in caplog.text


def test_context_is_the_input_of_a_format(bench):
    name = bench.write("a.jsonl", [ALPACA | {"context": "Passage."}])
    assert bench.texts(name) == ["### Instruction:\nQ?\n\n### Input:\nPassage.\n\n### Response:\n⟦A.</s>⟧"]
    assert bench.texts(name, prompt_format="{context}{instruction}") == ["Passage.Q?⟦A.</s>⟧"]


LOST = {
    "context": TEXTS | {"context": "Passage."},
    "input": TEXTS | {"input": "Two numbers"},
    "passage": ALPACA | {"passage": "Passage."},
    "choices": ALPACA | {"choices": ["Rye", "Wheat"]},
    "rationale": ALPACA | {"rationale": "It is so."},
    "tools": TEXTS | {"tools": [{"name": "look"}]},
    "documents": CHAT | {"documents": [{"text": "Passage."}]},
    "reasoning_content": CHAT | {"reasoning_content": "It is so."},
    "messages.context": {"messages": [USER | {"context": "Passage."}, ANSWER]},
    "response": {"text": "Q?", "response": "It is so."},
    "ticket": TEXTS | {"ticket": PARAGRAPH},
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("field", LOST)
def test_text_that_the_row_would_lack_is_refused_unless_it_is_ignored(bench, caplog, field, suffix):
    bench.write("a.jsonl", [LOST[field]])
    pd.DataFrame([LOST[field]]).to_parquet("a.parquet")
    assert len(bench.rows({"path": f"a.{suffix}", "ignore": field}, chat_template="firefly")) == 1
    assert "WARNING" not in caplog.text
    with pytest.raises(UserError, match=f"field '{field}'.*ignore"):
        bench.corpus(f"a.{suffix}", chat_template="firefly")


def test_metadata_and_copies_get_no_warning(bench, caplog):
    records = [
        TEXTS | {"id": 7, "url": "https://example.com/a", "tags": ["bread"], "title": "On the heat of ovens"},
        TEXTS | {"document": "a.pdf", "context": "en", "options": {"temperature": 0.7}, "reasoning": "off"},
        TEXTS | {"question": "Q?", "input": "Asked: Q? Answered: A.", "reviewer_notes": PARAGRAPH},
        CHAT | {"prompt": "An earlier wording", "explanation": PARAGRAPH},
        {"messages": [USER | {"name": "Ann", "time": "09:00"}, ANSWER]},
        TEXTS | {"ticket": PARAGRAPH},  # in few rows, so no part of them
    ]
    corpus = bench.corpus(bench.write("a.jsonl", records), chat_template="firefly")
    assert {"id", "title", "messages.name", "ticket"} <= set(corpus.fields["a.jsonl"]["unused"])
    assert "WARNING" not in caplog.text


def split_rows(column="split"):
    splits = {"a": "train", "b": "Test", "c": "dev", "d": None, "e": "train"}
    return [{"prompt": "Q", "completion": answer, column: split} for answer, split in splits.items()]


@pytest.mark.parametrize("column", ["split", "Set", "data_split"])
def test_rows_that_a_column_holds_out_are_not_trained_on(bench, caplog, column):
    name = bench.write("a.jsonl", split_rows(column))
    assert bench.texts(name) == [f"Q⟦{answer}</s>⟧" for answer in "ade"]
    assert ("2 record(s) are left out" in caplog.text, "WARNING" in caplog.text) == (True, False)
    assert len(bench.rows({"path": name, "ignore": column})) == 5


def test_the_sources_split_picks_rows_by_the_column(bench):
    name = bench.write("a.jsonl", split_rows())
    corpus = bench.corpus(name, eval={"path": name, "split": "test"})
    assert (corpus.train.rows_per_epoch, len(corpus.eval[0])) == (3, 1)
    assert corpus.tokenizer.decode(corpus.eval[0].row(0).input_ids) == "Qb</s>"
    with pytest.raises(UserError, match=r"both training and held-out rows\. Set the source's split"):
        bench.corpus(bench.write("b.jsonl", [TEXTS]), eval=name)
    with pytest.raises(UserError, match="no field 'split'"):
        bench.corpus({"path": "b.jsonl", "split": "train"})
    with pytest.raises(UserError, match="no record is of the split 'train'"):
        bench.corpus(bench.write("c.jsonl", split_rows()[1:3]))
