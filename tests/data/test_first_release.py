"""A run that the first release started still resumes, and says where its rows have changed or would be refused."""

import numpy as np
import pytest

from distrain import UserError
from distrain.data import changed_content, prepare_corpus

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
THINKING_OFF = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ '<think></think>' if add_generation_prompt }}"


@pytest.fixture
def resume(bench, caplog):
    """The decoded rows and the warnings of a resume, which the next resume must repeat."""

    def run(train, **keys):
        results, stored = [], {}  # the first release's fingerprints have no "reading"
        for _ in range(2):
            caplog.clear()
            corpus = prepare_corpus(bench.recipe(train, **keys), bench.limits(), resumed=stored)
            assert not stored or changed_content(stored, corpus.fingerprints) == []
            stored = corpus.fingerprints
            warnings = "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
            results.append(([corpus.tokenizer.decode(ids) for ids, _ in bench.rows_of(corpus)], warnings))
        assert results[0] == results[1]
        return results[0]

    return run


def test_rows_that_are_read_as_before_give_no_warning(bench, resume):
    records = [{"messages": [USER, ANSWER] * 2}, {"input_ids": [5, 6], "completion_mask": [1, 1]}]
    assert resume(bench.write("a.jsonl", records), chat_template="chatml")[1] == ""


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
        {"system": "s", "prompt": "Q", "completion": "A"},
        {"messages": [USER, ANSWER | {"loss": False}, USER, ANSWER]},
        {"messages": [USER, ANSWER], "functions": [{"name": "look"}]},
    ],
)
def test_rows_that_a_fix_changed_are_counted(bench, resume, record):
    name = bench.write("a.jsonl", [{"prompt": "Q", "completion": "A"}, record])
    rows, warnings = resume(name, chat_template="chatml")
    assert "1 record(s) (first: a.jsonl, line 2) give other rows than when this run started" in warnings
    assert rows == [text.replace("⟦", "").replace("⟧", "") for text in bench.texts(name, chat_template="chatml")]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.jsonl", [{"prompt": "Q", "completion": "A", "label": False}], ["QA</s>"]),
        ("a.jsonl", [{"text": "A cat", "image": "cat.png"}], ["A cat</s>"]),
        ("a.jsonl", [{"input": "", "output": "A"}], ["</s><think></think>A</s>"]),
        ("a.jsonl", [{"messages": [USER, ANSWER | {"content": "R</think>A"}]}], ["Q</s><think></think>R</think>A</s>"]),
        ("a.csv", "id,type,body\n1,text,Hello\n2,image,cat\n", ["image</s>"]),
        ("a.tsv", 'prompt\tcompletion\nQ\t"A\nR\tB"\n', ["QA\nR\tB</s>"]),
    ],
)
def test_what_would_now_be_refused_is_read_as_before(bench, resume, name, content, rows):
    keys = {"chat_template": bench.write("t.jinja", THINKING_OFF)}
    got, warnings = resume(bench.write(name, content), **keys)
    assert (got, "new run" in warnings) == (rows, True)
    with pytest.raises(UserError):
        bench.corpus(name, **keys)


def test_the_files_that_it_started_with_are_still_read(bench, resume):
    for name in ("d/download.py", "d/test.jsonl", "d/train.jsonl"):
        bench.write(name, [{"text": name}] if "jsonl" in name else name)
    np.save("a.npy", np.asfortranarray(np.full((2, 2), 40, np.uint16)))
    rows, warnings = resume(["d", {"path": "a.npy", "dtype": "uint16"}])
    assert rows[0] == "d/download.py</s>d/test.jsonl</s>d/train.jsonl</s>"
    assert [name in warnings for name in ("d/download.py", "d/test.jsonl", "Fortran")] == [True] * 3


def test_a_run_of_this_release_gets_no_such_leave(bench):
    stored = bench.corpus(bench.write("a.jsonl", [{"text": "abc"}])).fingerprints
    bench.write("a.jsonl", [{"text": "abc", "weight": 2}])
    with pytest.raises(UserError, match="field 'weight'"):
        prepare_corpus(bench.recipe("a.jsonl"), bench.limits(), resumed=stored)
