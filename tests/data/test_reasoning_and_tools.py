"""Reasoning and tool calls are learned as the model would generate them. The small templates are model-written."""

import json
import logging

import pytest

from benchmarks import chat_templates as sweep
from distrain import UserError
from distrain.data.encode.template import ChatTemplate

USER = {"role": "user", "content": "Q"}


def template(bench, answer="{{ m.content }}", opening=""):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}" + answer
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '" + opening + "' }}{% endif %}"
    return bench.write("t.jinja", turns + "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}" + prompt)


def chat(content, **more):
    return {"messages": [USER, {"role": "assistant", "content": content, **more}]}


def last_turn(bench, record, chat_template, **keys):
    [text] = bench.texts(bench.write("a.jsonl", [record]), chat_template=chat_template, **keys)
    return text.rpartition("assistant\n")[2]


STORED = [
    chat("<think>R</think>A"),
    chat(" <think>\nR\n</think>\n\nA"),
    chat("R</think>A"),
    *(chat("A", **{field: "R\n"}) for field in ("reasoning_content", "reasoning", "thinking")),
    chat("\n\nA", reasoning="<think>R</think>"),
    chat([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    chat([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]),
    {"instruction": "Q", "reasoning_content": "R", "output": "A"},
]
CUTS = "{{ m.content.split('</think>')[-1] }}"
FIELD = "{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}{{ m.content }}"
# The rendering of an answer, the end of the prompt, and the turn with and without reasoning.
FAMILIES = [
    (CUTS, "<think>\\n", "<think>\n⟦R\n</think>\n\nA<|im_end|>⟧", "<think>\n⟦\n</think>\n\nA<|im_end|>⟧"),
    (CUTS, "", "⟦<think>\nR\n</think>\n\nA<|im_end|>⟧", "⟦A<|im_end|>⟧"),
    (
        "<think>{{ m.content }}",
        "<think>",
        "<think>⟦R\n</think>\n\nA<|im_end|>⟧",
        "<think>⟦\n</think>\n\nA<|im_end|>⟧",
    ),
    ("</think>" + CUTS, "<think>", "<think>⟦R</think>A<|im_end|>⟧", "<think>⟦</think>A<|im_end|>⟧"),
    (FIELD, "", "⟦[THINK]R[/THINK]A<|im_end|>⟧", "⟦A<|im_end|>⟧"),
]


@pytest.mark.parametrize(("answer", "opening", "with_reasoning", "without"), FAMILIES)
def test_reasoning_has_one_target_however_it_is_stored(bench, answer, opening, with_reasoning, without):
    name = bench.write("a.jsonl", [*STORED, chat("A"), chat("<think>\n\n</think>\n\nA")])
    texts = bench.texts(name, chat_template=template(bench, answer, opening))
    assert [text.rpartition("assistant\n")[2] for text in texts] == [with_reasoning] * len(STORED) + [without] * 2


def test_reasoning_that_the_template_has_no_format_for_is_learned_between_the_usual_tags(bench):
    name = bench.write("a.jsonl", [chat("<think>R</think>A"), chat("A", reasoning="R"), *STORED[-3:]])
    texts = bench.texts(name, chat_template="chatml")
    assert [text.partition("⟦")[2] for text in texts] == ["<think>R</think>A<|im_end|>⟧\n"] * 5
    plain = bench.write("b.jsonl", [{"prompt": "Q", "completion": "A", "thinking": "R"}])
    assert bench.texts(plain) == ["Q⟦<think>R</think>A</s>⟧"]
    assert bench.texts({"path": plain, "ignore": "thinking"}) == ["Q⟦A</s>⟧"]


def test_reasoning_with_thinking_off_is_refused_with_a_fix_that_works(bench):
    name = template(bench, CUTS, "' if enable_thinking else '<think>\\n\\n</think>\\n\\n")
    assert last_turn(bench, chat("A"), name) == "<think>\n\n</think>\n\n⟦A<|im_end|>⟧"
    with pytest.raises(UserError, match=r"line 1: .*chat_template_kwargs.enable_thinking=true"):
        last_turn(bench, STORED[0], name)
    thinking = last_turn(bench, STORED[0], name, chat_template_kwargs={"enable_thinking": True})
    assert thinking == "⟦<think>\nR\n</think>\n\nA<|im_end|>⟧"


@pytest.mark.parametrize(
    "record",
    [
        *map(chat, ["<think>R", "<think>R</think><think>S</think>A", "So <think>R</think>A", "R</think>A</think>B"]),
        chat("<think>R</think>A", reasoning="S"),
        chat("A", reasoning="R</think>S"),
    ],
)
def test_a_malformed_thought_is_refused(bench, record):
    with pytest.raises(UserError, match=r"line 1: field 'messages\[1\].*reasoning"):
        last_turn(bench, record, template(bench, CUTS))


def test_learning_everything_is_refused_where_the_template_cuts_reasoning(bench):
    with pytest.raises(UserError, match=r"'messages.reasoning_content' .*drops from a finished chat.*ignore"):
        last_turn(bench, STORED[3], template(bench, CUTS), learn="all")


FUNCTION = {"name": "look", "parameters": {"type": "object", "properties": {}}}
CALL, AS_TEXT = {"name": "look", "arguments": {"at": "é"}}, {"name": "look", "arguments": '{"at":"\\u00e9"}'}
ANSWER = {"role": "assistant", "content": "A"}
TOOL_CHATS = [
    {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            *chat(None, tool_calls=[{"function": CALL}])["messages"],
            {"role": "tool", "content": "7"},
            ANSWER,
        ],
    },
    {
        "functions": [FUNCTION],
        "messages": [*chat(None, function_call=AS_TEXT)["messages"], {"role": "function", "content": 7}, ANSWER],
    },
    {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": who, "value": text}
            for who, text in [("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "7"), ("gpt", "A")]
        ],
    },
    {
        "tools": [FUNCTION],
        "messages": [
            *chat("")["messages"],
            {"role": "tool_call", "content": json.dumps(AS_TEXT)},
            {"role": "tool_response", "content": "7"},
            ANSWER,
        ],
    },
    {
        "tools": [FUNCTION],
        "messages": [
            *chat([{"type": "tool_call", "value": json.dumps(CALL)}])["messages"],
            {"role": "tool", "content": [{"type": "text", "value": "7"}]},
            ANSWER,
        ],
    },
]
JOINS_TEXT = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"


def test_a_tool_call_has_one_row_however_it_is_stored(bench):
    texts = bench.texts(bench.write("a.jsonl", TOOL_CHATS), chat_template="chatml")
    assert texts == texts[:1] * len(TOOL_CHATS)
    assert json.dumps(TOOL_CHATS[0]["tools"][0]) in texts[0]
    assert '⟦<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call><|im_end|>⟧' in texts[0]


@pytest.mark.parametrize("answer", [JOINS_TEXT, JOINS_TEXT.replace("+", "~")], ids=["raises", "prints a repr"])
def test_a_template_that_wants_json_text_gets_it(bench, answer):
    source = {"path": bench.write("a.jsonl", TOOL_CHATS), "ignore": ["tools", "functions"]}
    texts = bench.texts(source, chat_template=template(bench, answer))
    assert ['⟦look{"at": "é"}<|im_end|>⟧' in text for text in texts] == [True] * len(TOOL_CHATS)


def test_tools_that_the_template_does_not_list_are_refused_unless_the_system_message_has_them(bench):
    with pytest.raises(UserError, match=r"does not render 'tools'.*system message.*ignore"):
        last_turn(bench, TOOL_CHATS[0], template(bench, JOINS_TEXT))
    assert last_turn(bench, TOOL_CHATS[0] | {"system": "You may call look()."}, "t.jinja") == "⟦A<|im_end|>⟧"


def test_text_that_the_template_drops_beside_a_call_is_refused_with_a_fix_that_works(bench):
    only_the_call = template(bench, JOINS_TEXT.replace("m.content", "m.content if not m.tool_calls"))
    name = bench.write("a.jsonl", [{"messages": [*chat("Wait", tool_calls=[CALL])["messages"], USER, ANSWER]}])
    with pytest.raises(UserError, match=r"field 'messages\.content' has text .*beside a tool call.*ignore"):
        bench.corpus(name, chat_template=only_the_call)
    [text] = bench.texts({"path": name, "ignore": "messages.content"}, chat_template=only_the_call)
    assert ('⟦look{"at": "é"}<|im_end|>⟧' in text, text.endswith("⟦A<|im_end|>⟧")) == (True, True)


def test_reasoning_that_would_follow_its_call_is_refused(bench):
    calls_first = template(bench, JOINS_TEXT.replace("{{ m.content }}", "") + "{{ m.content }}")
    with pytest.raises(UserError, match="would put after its tool call"):
        last_turn(bench, chat("", reasoning="R", tool_calls=[CALL]), calls_first)


def test_a_call_in_the_context_that_the_template_ignores_is_refused_with_a_fix_that_works(bench):
    name = bench.write("a.jsonl", [{"prompt": TOOL_CHATS[0]["messages"][:-1], "completion": "A"}])
    with pytest.raises(UserError, match=r"field 'prompt\.tool_calls' is lost.*ignore"):
        bench.corpus(name, chat_template="firefly")
    assert bench.texts({"path": name, "ignore": "tool_calls"}, chat_template="firefly") == ["<s>Q</s></s>7</s>⟦A</s>⟧"]


@pytest.mark.parametrize(
    ("answer", "calls", "message"),
    [
        (JOINS_TEXT, [CALL | {"arguments": "{at: 1"}], r"tool_calls\[0\].arguments' is text, but must be an object"),
        (JOINS_TEXT, [{"name": "look", "kwargs": {"at": 1}}], "has no arguments, but has 'kwargs'"),
        (JOINS_TEXT, [CALL | {"weight": 0}], "'messages.tool_calls.weight' looks like a mask"),
        (JOINS_TEXT.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), [CALL, CALL], "only one in a message"),
        (JOINS_TEXT.replace(" + c.function.arguments", ""), [CALL], "does not render 'tool_calls'"),
    ],
)
def test_a_call_that_would_be_learned_wrongly_is_refused(bench, answer, calls, message):
    with pytest.raises(UserError, match=message):
        last_turn(bench, chat("", tool_calls=calls), template(bench, answer))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"content": "<think>R</think>"}, {"role": "assistant", "content": "A", "loss": False}, "has only reasoning"),
        ({"content": "A"}, {"role": "assistant", "content": "B", "reasoning": "R"}, "in the middle of an answer"),
        ({"content": "A", "loss": False}, {"role": "tool_call", "content": json.dumps(CALL)}, "only one of the two"),
    ],
)
def test_a_turn_that_ms_swift_splits_is_not_learned_by_halves(bench, first, second, message):
    record = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant"} | first, second]}
    with pytest.raises(UserError, match=message):
        last_turn(bench, record, template(bench, CUTS))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([{"content": "A"}, {"content": "B"}], "⟦A\n\nB<|im_end|>⟧"),
        ([{"content": "<think>R</think>"}, {"content": "A"}], "⟦<think>\nR\n</think>\n\nA<|im_end|>⟧"),
        ([{"content": "", "reasoning": "R"}, {"content": "A"}], "⟦<think>\nR\n</think>\n\nA<|im_end|>⟧"),
    ],
)
def test_one_answer_in_several_messages_has_one_stop_token(bench, parts, expected):
    record = {"messages": [USER, *(ANSWER | part for part in parts)]}
    assert last_turn(bench, record, template(bench, CUTS)) == expected


def test_a_turn_may_end_with_the_next_roles_marker(bench):
    source = "{% for m in messages %}{{ {'user': '<|im_start|>', 'tool': '<|call|>'}.get(m.role, '<s>') }}"
    name = bench.write("t.jinja", source + JOINS_TEXT + "{% endfor %}{{ '<s>' if add_generation_prompt }}")
    record = {"messages": [*TOOL_CHATS[0]["messages"], USER, ANSWER]}
    assert bench.texts(bench.write("a.jsonl", [record]), chat_template=name) == [
        '<|im_start|>Q<s>⟦look{"at": "é"}<|call|>⟧7<s>⟦A<|im_start|>⟧Q<s>⟦A<|im_start|>⟧'
    ]
    corpus = bench.corpus("a.jsonl", chat_template=name)
    assert corpus.tokenizer.decode(corpus.answer_stop_ids) == "<|im_start|><|call|>"


def test_a_template_that_would_have_the_question_learned_is_refused(bench):
    question = {"role": "user", "content": "What is the capital of France?"}
    echo = {"messages": [question, ANSWER | {"content": f"You asked: {question['content']}"}]}
    assert "You asked" in last_turn(bench, echo, template(bench))
    with pytest.raises(UserError, match=r"repeats 'messages\[0\]' in the answer"):
        last_turn(bench, {"messages": [question, ANSWER]}, template(bench, "{{ messages[0].content + m.content }}"))


def test_learning_everything_leaves_out_the_reasoning_and_calls_of_an_unlearned_message(bench):
    bad = {"role": "assistant", "content": "B", "reasoning": "R", "tool_calls": [CALL], "weight": 0}
    name = bench.write("a.jsonl", [{"messages": [USER, bad, USER, ANSWER]}])
    [text] = bench.texts(name, chat_template=template(bench, FIELD.replace("{{ m.content }}", JOINS_TEXT)), learn="all")
    assert '⟧[THINK]R[/THINK]Blook{"at": "é"}<|im_end|>⟦<|im_start|>user' in text


def test_a_later_system_message_that_the_template_drops_is_refused(bench):
    source = "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }}</s>{% endfor %}"
    messages = [{"role": "system", "content": "One"}, USER, ANSWER, {"role": "system", "content": "Two"}, USER, ANSWER]
    with pytest.raises(UserError, match=r"does not render 'messages\[3\]'"):
        last_turn(bench, {"messages": messages}, bench.write("t.jinja", source))


@pytest.mark.parametrize("learn", ["answers", "last_answer", "all"])
@pytest.mark.parametrize("opening", ["", "<think>"], ids=["keeps turns", "rewrites turns"])
def test_no_work_is_done_on_turns_that_max_length_cuts(bench, monkeypatch, caplog, opening, learn):
    render, rendered = ChatTemplate.render, []

    def counted(self, messages, *arguments, **keys):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **keys)

    def rows_and_work(messages, max_length=400):
        rendered.clear()
        name = bench.write("a.jsonl", [chat("A"), {"messages": [USER, ANSWER] * (messages // 2)}])
        rows = bench.rows(name, chat_template=template(bench, opening=opening), learn=learn, max_length=max_length)
        return rows, sum(rendered)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    uncut = [(ids[:400], labels[:400]) for ids, labels in rows_and_work(100, 10**4)[0] if max(labels[:400]) > 0]
    (short, work), (long, more_work) = rows_and_work(200), rows_and_work(2000)
    assert (short, long, more_work) == (uncut, uncut, work)
    assert "were not tokenized" in caplog.text
    if learn != "last_answer":
        assert sum(len(ids) for ids, _ in rows_and_work(200, 500)[0]) > sum(len(ids) for ids, _ in short)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["deepseekv3", "gemma4_v6", "gemma4", "glm4_7", "gptoss", "idefics3", "nemotron_3_nano", "olmo3_think", "qwen3"],
)
def test_a_sample_of_the_sweep_over_real_templates(name, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distrain"), "handlers", [])
    [file] = sweep.template_files(name)
    outcomes = sweep.judge(file)
    assert {kind: outcome.detail for kind, outcome in outcomes.items() if outcome.verdict == "fault"} == {}
    expected = ["plain", "multi-turn", "system"]
    if name != "gemma4_v6":
        expected += ["reasoning inline", "reasoning in a field"]
    if name not in ("deepseekv3", "idefics3", "olmo3_think"):
        expected += ["tool call", "tool call as JSON text"]
    assert [kind for kind in expected if outcomes[kind].verdict != "learned"] == []


@pytest.mark.parametrize(
    ("header", "target"),
    [("<think>\n", "Answer1"), ("</think>", "<think>Thought1</think>Answer1"), ("", "<think></think>Thought1Answer1")],
)
def test_the_sweep_knows_a_malformed_thought(header, target):
    assert sweep.is_malformed_thought(header, target)
