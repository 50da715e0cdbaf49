"""Each answer follows exactly the ids that stock chat inference sends. The templates imitate real families."""

import itertools
import json

import datasets
import pytest
from transformers import AutoTokenizer

from distrain import UserError
from distrain.data.prompt_rows import PromptEncoder

OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
# name: (template, what ends an answer, rows that three turns become)
TEMPLATES = {
    "chatml": (CHATML + OPEN, "<|im_end|>", 1),
    "writes bos": ("{{ bos_token }}" + CHATML + OPEN, "<|im_end|>", 1),
    "trims": (CHATML.replace("m.content", "m.content | trim") + OPEN, "<|im_end|>", 1),
    "eos after the last turn": (
        CHATML + OPEN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
        "<|im_end|>",
        1,
    ),
    "drops earlier reasoning": (
        CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]") + OPEN,
        "<|im_end|>",
        3,
    ),
    "moves the system text": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        "</s>",
        3,
    ),
    "has no stop token": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        "</s>",
        3,
    ),
}
ANSWERS = ["<think>\nso\n</think>\n\nParis", "<think>\nhm\n</think>\n\nthe cat", "four"]
CHAT = [{"role": "system", "content": "Be brief."}] + [
    {"role": role, "content": text}
    for question, answer in zip(["Capital?", "the cat", "Sum?"], ANSWERS, strict=True)
    for role, text in [("user", question), ("assistant", answer)]
]


def answers_in(rows):
    """(all the ids before it, its ids) for each run of learned tokens."""
    for ids, labels in rows:
        for learned, run in itertools.groupby(range(len(ids)), key=lambda at, labels=labels: labels[at] != -100):
            if learned:
                places = list(run)
                yield ids[: places[0]], [labels[at] for at in places]


@pytest.mark.parametrize("kind", ["bytes", "bytes+bos", "pieces", "legacy pieces"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_targets_are_the_answers_and_their_prompts_are_those_of_inference(bench, family, kind):
    template, stop, row_count = TEMPLATES[family]
    name = bench.write("a.jsonl", [{"messages": CHAT}])
    corpus = bench.corpus(name, kind=kind, chat_template=bench.write("t.jinja", template))
    corpus.tokenizer.save_pretrained("saved")
    stock, rows = AutoTokenizer.from_pretrained("saved"), bench.rows_of(corpus)
    assert len(rows) == row_count
    for at, answer, (before, learned) in zip((2, 4, 6), ANSWERS, answers_in(rows), strict=True):
        assert before == stock.apply_chat_template(CHAT[:at], add_generation_prompt=True)["input_ids"]
        assert stock.decode(before + learned) == stock.decode(before) + answer + stop
        assert before.count(1) == before[:1].count(1) == (kind != "bytes" or "bos_token" in template)
    assert corpus.answer_stop_ids == corpus.stop_token_ids == [stock.convert_tokens_to_ids(stop)]
    asked = stock.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    assert PromptEncoder(stock, json.loads(json.dumps(corpus.prompt_style))).encode("Hi").ids == asked


def turns(*texts, **last):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def test_one_row_is_the_templates_whole_rendering(bench):
    messages = turns("a", "b", "c", "d", "e")
    corpus = bench.corpus(bench.write("a.jsonl", [{"messages": messages}]), chat_template="chatml")
    assert [ids for ids, _ in bench.rows_of(corpus)] == [corpus.tokenizer.apply_chat_template(messages)["input_ids"]]


def test_an_answer_that_merges_with_its_prompt_starts_a_new_row(bench):
    template = bench.write(
        "t.jinja", "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role != 'user' }}{% endfor %}"
    )
    name = bench.write("a.jsonl", [{"messages": turns("a th", "e", "b", "c")}])
    [_, (second_prompt, _)] = answers_in(bench.rows(name, chat_template=template))
    assert second_prompt == bench.stock().encode("a the</s>b")


def test_template_variables_reach_training_and_generation(bench):
    keys = {
        "chat_template": bench.write("t.jinja", "{{ mood }}" + CHATML + OPEN),
        "chat_template_kwargs": {"mood": "!"},
    }
    corpus = bench.corpus(bench.write("a.jsonl", [{"messages": turns("Q", "A")}]), **keys)
    [(before, _)] = answers_in(bench.rows_of(corpus))
    assert corpus.tokenizer.decode(before).startswith("!<|im_start|>")
    assert PromptEncoder(corpus.tokenizer, corpus.prompt_style).encode("Q").ids == before


def test_chatml_on_a_base_model_adds_its_tokens_and_stops_on_them(bench):
    sources = [bench.write("a.jsonl", [{"messages": turns("Q", "A")}]), bench.write("a.txt", "the cat")]
    corpus = bench.corpus(sources, kind="base", chat_template="chatml")
    end = len(bench.stock("base")) + 1
    assert (corpus.answer_stop_ids, corpus.stop_token_ids) == ([end], [end, 2])
    assert corpus.tokenizer.decode([end]) == "<|im_end|>"
    assert corpus.tokenizer.decode([end], skip_special_tokens=True) == ""


FORMS = {
    "sharegpt": {
        "conversations": [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
    },
    "firefly": {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
    "letter case": {"Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in turns(*"abcd")]},
    "parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in turns(*"abcd")]},
    "json text": {"messages": json.dumps(turns(*"abcd"))},
    "nulls": {"messages": [m | {"tool_calls": None, "weight": None} for m in turns(*"abcd")], "tools": None},
    "history": {"history": [["a", "b"]], "instruction": "c", "output": "d"},
    "stop spelled out": {"messages": turns("a", "b</s>", "c", "d</s>")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_chat_gives_the_same_row(bench, form):
    name = bench.write("a.jsonl", [FORMS[form]])
    assert bench.texts(name, chat_template="firefly") == ["<s>a</s>⟦b</s>⟧c</s>⟦d</s>⟧"]


@pytest.mark.parametrize(
    ("learn", "record", "expected"),
    [
        ("last_answer", {"messages": turns(*"abcd")}, "<s>a</s>b</s>c</s>⟦d</s>⟧"),
        ("all", {"messages": turns(*"abcd")}, "<s>⟦a</s>b</s>c</s>d</s>⟧"),
        ("answers", {"messages": turns("a", "b", weight=0) + turns("c", "d")}, "<s>a</s>b</s>c</s>⟦d</s>⟧"),
        ("answers", {"messages": turns(*"abcd", weight=0)}, "<s>a</s>⟦b</s>⟧c</s>d</s>"),
        ("all", {"messages": turns("a", "a", weight=0) + turns("c", "d")}, "<s>⟦a</s>⟧a</s>⟦c</s>d</s>⟧"),
        ("answers", {"prompt": turns(*"abc"), "completion": turns(*"cd")[1:]}, "<s>a</s>b</s>c</s>⟦d</s>⟧"),
        ("answers", {"system": "s", "messages": turns("a", "b")}, "<s>s</s>a</s>⟦b</s>⟧"),
    ],
)
def test_what_is_learned(bench, learn, record, expected):
    assert bench.texts(bench.write("a.jsonl", [record]), chat_template="firefly", learn=learn) == [expected]


def tool_chat(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    messages = [*turns("Q", None, tool_calls=[call]), {"role": "tool", "content": "seen"}, turns("", "A")[1]]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "look"}}]}


def test_tool_calls_are_learned_and_tool_results_are_not(bench):
    chats = [tool_chat({"z": 1, "at": "2024-01-05"}), tool_chat({"other": "é"})]
    texts = bench.texts(bench.write("a.jsonl", chats), chat_template="chatml")
    assert texts[0].endswith(
        '⟦<tool_call>\n{"name": "look", "arguments": {"z": 1, "at": "2024-01-05"}}\n</tool_call><|im_end|>⟧\n'
        "<|im_start|>tool\nseen<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧\n"
    )
    as_openai = bench.write("b.jsonl", [tool_chat('{"other": "\\u00e9"}')])
    assert bench.texts(as_openai, chat_template="chatml") == texts[1:]
    # Arrow gives each row's arguments the other's keys, as nulls.
    assert bench.texts(datasets.Dataset.from_list(chats), chat_template="chatml")[1] == texts[1]


def test_a_tool_call_may_end_in_its_own_stop_token(bench):
    call = "{{ m.tool_calls[0].function.name ~ '<|call|>' if m.tool_calls else m.content ~ '<|im_end|>' }}"
    template = bench.write("t.jinja", "{{ tools }}" + CHATML.replace("{{ m.content }}<|im_end|>", call) + OPEN)
    corpus = bench.corpus(bench.write("a.jsonl", [tool_chat({})]), chat_template=template)
    assert [corpus.tokenizer.decode(ids) for _, ids in answers_in(bench.rows_of(corpus))] == [
        "look<|call|>",
        "A<|im_end|>",
    ]
    assert corpus.tokenizer.decode(corpus.answer_stop_ids) == "<|im_end|><|call|>"


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (None, {"messages": turns("a", "b")}, "no chat template. Set data.chat_template"),
        (CHATML, {"messages": turns("a", "b", role="assistent")}, r"'messages\[1\].role' is 'assistent'"),
        (CHATML, {"messages": turns("a", 7.5)}, r"'messages\[1\].content' is a number"),
        (CHATML, {"messages": turns("a", None)}, r"'messages\[1\].content' is null"),
        (CHATML, {"messages": turns("a", "b", weight=0.5)}, "weight' is 0.5"),
        (CHATML, {"messages": turns([{"type": "image"}], "b")}, "no image processor"),
        (CHATML, {"conversation": [{"human": None, "assistant": "b"}]}, r"'conversation\[0\].human' is null"),
        (CHATML, {"messages": "Hi"}, "'messages' is text, but must be a list"),
        (CHATML + OPEN, tool_chat({}), "does not render 'tools'"),
        (CHATML + OPEN, tool_chat({}) | {"tools": None}, "does not render 'tool_calls'"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), {"messages": CHAT}, "role 'system'"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": CHAT}, "Roles must alternate"),
        (CHATML, {"messages": turns(*"ab" * 1001)}, "more than 2,000 messages"),
        ("{% for %}", {"messages": CHAT}, "TemplateSyntaxError"),
    ],
)
def test_a_chat_that_would_be_misread_is_refused(bench, template, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        bench.corpus(bench.write("a.jsonl", [record]), chat_template=template and bench.write("t.jinja", template))


def test_a_chat_without_an_answer_is_dropped_aloud(bench, caplog):
    name = bench.write("a.jsonl", [{"messages": turns("a")}, {"messages": []}, {"messages": turns("a", "b")}])
    assert len(bench.rows(name, chat_template="chatml")) == 1
    assert "2 record(s) were dropped" in caplog.text


def test_a_template_may_insist_on_a_system_message(bench):
    template = "{{ raise_exception('No system') if messages[0].role != 'system' }}" + CHATML + OPEN
    [text] = bench.texts(bench.write("a.jsonl", [{"messages": CHAT}]), chat_template=bench.write("t.jinja", template))
    assert text.endswith("⟦four<|im_end|>⟧\n")


def test_a_template_that_no_row_uses_is_saved_as_it_was(bench):
    corpus = bench.corpus(bench.write("a.txt", "the cat"), kind="pieces", chat_template=bench.write("t.jinja", CHATML))
    assert corpus.tokenizer.chat_template == CHATML
