"""Every field of a record is learned, is context, says what is learned, or is reported. All text is model-written."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrain import UserError

PAIR = {"prompt": "Q", "completion": "A"}
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT = {"messages": [USER, ANSWER]}
IDS = {"input_ids": [5, 6, 7, 8]}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_metadata_is_listed_and_gets_no_warning(bench, caplog, suffix):
    table = pd.DataFrame([PAIR | {"id": number, "Topic": "maths"} for number in range(3)])
    write = {"jsonl": lambda p: table.to_json(p, orient="records", lines=True), "parquet": table.to_parquet}
    bench.write("d/README.md", "")
    for name in ("d/1", "d/2"):
        write.get(suffix, lambda path: table.to_csv(path, index=False))(f"{name}.{suffix}")
    corpus = bench.corpus(f"d/*.{suffix}")
    assert list(corpus.fields.values()) == [
        {"learned": ["completion"], "context": ["prompt"], "unused": ["id", "Topic"]}
    ]
    cached = bench.cached()
    assert bench.texts({"path": f"d/*.{suffix}", "ignore": ["topic", "id"]}) == ["Q⟦A</s>⟧"] * 6
    assert (warnings(caplog), bench.cached()) == ([], cached)


def test_a_messages_fields_are_context_only_if_the_template_renders_them(bench, caplog):
    template = bench.write("t.jinja", "{% for m in messages %}{{ m.name }}:{{ m.content }}</s>{% endfor %}")
    record = {"messages": [USER | {"name": "Ann", "time": 5}, ANSWER | {"weight": 1}]}
    corpus = bench.corpus(bench.write("a.jsonl", [record]), chat_template=template)
    assert corpus.fields["a.jsonl"] == {
        "learned": ["messages.content of assistant"],
        "context": ["messages.content of user", "messages.name"],
        "says what is learned": ["messages.weight"],
        "unused": ["messages.time"],
    }
    source = {"path": "a.jsonl", "ignore": ["messages.name", "time"]}
    assert (bench.texts(source, chat_template=template), warnings(caplog)) == ([":Q</s>⟦:A</s>⟧"], [])


@pytest.mark.parametrize(
    ("more", "learned"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [7, 8]),
        ({"assistant_masks": [False, True, False, True]}, [6, 8]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": "[0, 1, 0, 1]"}, [8]),
        ({"completion_mask": [0, 1, 1, 1], "labels": [5, 6, -100, 8]}, [6, 8]),
        ({"position_ids": [0, 1, 2, 3], "seq_lengths": [4], "special_tokens_mask": [1, 0, 0, 0]}, [6, 7, 8]),
    ],
)
def test_masks_are_obeyed(bench, more, learned):
    for source in (bench.write("a.jsonl", [IDS | more]), datasets.Dataset.from_list([IDS | more])):
        [(ids, labels)] = bench.rows(source)
        assert (ids, [label for label in labels if label != -100]) == (IDS["input_ids"], learned)


@pytest.mark.parametrize(
    "switch", [{"weight": 0.0}, {"loss": False}, {"loss_scale": 0}, {"loss_weight": 0}, {"train": False}]
)
def test_a_message_can_be_left_unlearned_as_other_trainers_say_it(bench, switch):
    name = bench.write("a.jsonl", [{"messages": [USER, ANSWER | switch, USER, ANSWER]}])
    assert bench.texts(name, chat_template="firefly") == ["<s>Q</s>A</s>Q</s>⟦A</s>⟧"]


REFUSED = {
    "label": PAIR | {"label": False},
    "kto_tag": CHAT | {"kto_tag": False},
    "is_correct": PAIR | {"is_correct": "False"},
    "chosen": CHAT | {"chosen": ANSWER, "rejected": ANSWER},
    "rejected_response": CHAT | {"rejected_response": "B"},
    "weight": {"text": "a", "weight": 0.5},
    "reward": PAIR | {"reward": -1},
    "loss_mask": IDS | {"loss_mask": [0, 0, 1, 1]},
    "completion_mask": PAIR | {"completion_mask": [0, 1]},
    "seq_lengths": IDS | {"seq_lengths": [2, 2]},
    "position_ids": IDS | {"position_ids": [0, 1, 0, 1]},
    "response": {"messages": [USER, ANSWER, USER], "response": "B"},
    "images": CHAT | {"images": ["cat.png"]},
    "should_train": PAIR | {"should_train": False},
    "use_for_training": PAIR | {"use_for_training": "no"},
    "is_bad": PAIR | {"is_bad": True},
    "cu_seqlens": IDS | {"cu_seqlens": [0, 2, 4]},
    "shift_labels": IDS | {"shift_labels": [-100, 7, 8, -100]},
    "response_start": IDS | {"response_start": 2},
    "solution": {"messages": [USER, ANSWER, USER], "solution": "B"},
    "mask_loss": PAIR | {"mask_loss": True},
    "messages.mask": {"messages": [USER, ANSWER | {"mask": 1}]},
    "messages.compute_loss": {"messages": [USER, ANSWER | {"compute_loss": False}]},
    "messages.loss-weight": {"messages": [USER, ANSWER | {"loss-weight": 0}]},
    "messages.reasoning_training_detail": {"messages": [USER, ANSWER | {"reasoning_training_detail": [{}]}]},
    "messages.refusal": {"messages": [USER, ANSWER | {"refusal": "No"}]},
    "messages.function_calls": {"messages": [USER, ANSWER | {"function_calls": "add(1, 2)"}]},
    "messages.channel": {"messages": [USER, ANSWER | {"channel": "analysis"}]},
    "prompt_length": IDS | {"prompt_length": 2},
    "messages.exclude_from_loss": {"messages": [USER, ANSWER | {"exclude_from_loss": True}]},
    "audio": PAIR | {"audio": {"path": "a.wav"}},
    "video_url": {"text": "a", "video_url": "a.mp4"},
    "messages.train_detail": {"messages": [USER, ANSWER | {"train_detail": [{"begin_offset": 0, "train": False}]}]},
    "messages.masked": {"messages": [USER, ANSWER | {"masked": True}]},
    "messages.train": {"messages": [USER | {"train": True}, ANSWER]},
    "messages.content.train": {"messages": [USER, ANSWER | {"content": [{"text": "A", "train": False}]}]},
}


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_that_may_change_what_is_learned_is_refused_unless_it_is_ignored(bench, caplog, field):
    name = bench.write("a.jsonl", [REFUSED[field]])
    assert len(bench.rows({"path": name, "ignore": [field, "rejected"]}, chat_template="firefly")) == 1
    assert not warnings(caplog)
    with pytest.raises(UserError, match=f"a.jsonl, line 1: field '{field}' .*ignore"):
        bench.corpus(name, chat_template="firefly")


def test_a_table_is_refused_by_field_too(bench):
    pq.write_table(pa.Table.from_pylist([PAIR | {"label": True}, PAIR | {"label": False}]), "a.parquet")
    with pytest.raises(UserError, match="row 2: field 'label' may mark a bad answer"):
        bench.corpus("a.parquet")
    pq.write_table(pa.Table.from_pylist([PAIR | {"photo": {"bytes": b"PNG", "path": "a.png"}}]), "b.parquet")
    with pytest.raises(UserError, match="row 1: field 'photo' holds images"):
        bench.corpus("b.parquet")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_preference_pairs_are_refused_by_field_with_a_fix_that_works(bench, name):
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    bench.write(name, [pair] if name == "a.jsonl" else "prompt,chosen,rejected\nQ,A,B\n")
    with pytest.raises(UserError, match="field 'chosen' belongs to a preference pair"):
        bench.corpus(name)
    assert bench.texts({"path": name, "columns": {"completion": "chosen"}, "ignore": "rejected"}) == ["Q⟦A</s>⟧"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (PAIR | {"system": "Be brief"}, "Be brief\n\nQ⟦A</s>⟧"),
        (PAIR | {"completion": 42}, "Q⟦42</s>⟧"),
        (
            PAIR | {"label": True, "weight": 1, "images": [], "rejected": None, "correct": "B", "skip": False},
            "Q⟦A</s>⟧",
        ),
        (PAIR | {"val_loss": 0.3, "should_train": True, "has_constraints": False, "target": 0}, "Q⟦A</s>⟧"),
        (PAIR | {"win_loss": False, "in_gsm8k_train": False, "weight": "70 kg", "labels": ["bug"]}, "Q⟦A</s>⟧"),
        (PAIR | {"label": "sports", "subnet_mask": "255.255.255.0", "score_chosen": 8, "loss": "n/a"}, "Q⟦A</s>⟧"),
        (PAIR | {"completion": json.dumps([ANSWER])}, "<s>Q</s>⟦A</s>⟧"),
        ({"text": "xy", "label": 0}, "x⟦y</s>⟧"),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, "<s>Q</s>⟦A</s>⟧"),
        ({"messages": [USER, ANSWER | {"tool_calls": float("nan")}], "answer": "A"}, "<s>Q</s>⟦A</s>⟧"),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, "<s>Q</s>⟦A</s>⟧"),
        ({"prompt": '[{"a": 1}]', "completion": "[1]"}, '[{"a": 1}]⟦[1]</s>⟧'),
        (
            {
                "messages": [
                    USER | {"content": [{"type": kind, "text": "Q"} for kind in ("input_text", "text")]},
                    ANSWER,
                ]
            },
            "<s>QQ</s>⟦A</s>⟧",
        ),
    ],
)
def test_what_a_record_means_is_read(bench, record, expected):
    assert bench.texts(bench.write("a.jsonl", [record]), chat_template="firefly") == [expected]


@pytest.mark.parametrize(
    "record",
    [{"instrution": "Q", "input": "", "output": "A"}, {"instruction": None, "input": "context", "output": "A"}],
)
@pytest.mark.parametrize("template", [None, "chatml"])
def test_a_missing_instruction_is_refused_by_line(bench, record, template):
    with pytest.raises(UserError, match="line 2: field 'instruction' is null, missing or empty"):
        bench.corpus(bench.write("a.jsonl", [{"instruction": "Q", "output": "A"}, record]), chat_template=template)


def test_messages_in_csv_cells_are_a_chat(bench):
    pd.DataFrame({"prompt": [json.dumps([USER])], "completion": [json.dumps([ANSWER])]}).to_csv("a.csv", index=False)
    assert bench.texts("a.csv", chat_template="firefly") == ["<s>Q</s>⟦A</s>⟧"]


@pytest.mark.parametrize(
    ("name", "record", "write"),
    [
        ("a.csv", CHAT, lambda table, path: table.to_csv(path, index=False)),
        ("a.csv", {"prompt": [USER], "completion": [ANSWER]}, lambda table, path: table.to_csv(path, index=False)),
        *[("a.json", PAIR, lambda t, p, o=o: t.to_json(p, orient=o)) for o in ("columns", "index", "split")],
    ],
)
def test_what_pandas_writes_by_default_is_refused_with_the_call_that_works(bench, name, record, write):
    write(pd.DataFrame([record] * 2), name)
    with pytest.raises(UserError, match=r'to_json\(path, orient="records", lines=True\)'):
        bench.corpus(name, chat_template="firefly")
    pd.DataFrame([record] * 2).to_json(name := "b.jsonl", orient="records", lines=True)
    assert len(bench.rows(name, chat_template="firefly")) == 2


def test_a_field_that_the_users_format_leaves_out_gets_a_warning(bench, caplog):
    assert bench.texts(bench.write("a.jsonl", [PAIR | {"system": "Be brief"}]), prompt_format="<{prompt}>") == [
        "<Q>⟦A</s>⟧"
    ]
    assert ["'system', which data.prompt_format leaves out" in line for line in warnings(caplog)] == [True]


def test_a_records_own_template_variables_are_obeyed(bench):
    template = bench.write("t.jinja", "{{ mood }}{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    name = bench.write("a.jsonl", [CHAT, CHAT | {"chat_template_kwargs": {"mood": "?"}}])
    texts = bench.texts(name, chat_template=template, chat_template_kwargs={"mood": "!"})
    assert texts == ["!Q</s>⟦A</s>⟧", "?Q</s>⟦A</s>⟧"]
    with pytest.raises(UserError, match="'chat_template', which is no template variable"):
        own_program = CHAT | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
        bench.corpus(bench.write("a.jsonl", [own_program]), chat_template=template)
