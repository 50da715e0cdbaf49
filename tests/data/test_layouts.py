"""The rows of API providers and of much-used data sets give the rows of OpenAI's form. All text is model-written."""

import json

import pandas as pd
import pytest

from distrain import UserError
from distrain.data.prompt_rows import PromptEncoder

SYSTEM, ASKED, ARGUMENTS, RESULT, SAID = "Be brief.", "How hot?", {"dish": "Jo's rye"}, {"celsius": 230}, "230."
SCHEMA = {"type": "object", "properties": {"dish": {"type": "string"}}}
NAMED = {"name": "oven", "description": "The heat"}
FUNCTION = NAMED | {"parameters": SCHEMA}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


CALL = {"id": "a1", "type": "function", "function": {"name": "oven", "arguments": json.dumps(ARGUMENTS)}}
OPENAI = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        *(said("system", SYSTEM), said("user", ASKED), said("assistant", None, tool_calls=[CALL])),
        *(said("tool", json.dumps(RESULT), tool_call_id="a1"), said("assistant", SAID)),
    ],
}
WITH_TOOLS = {
    "Anthropic": {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            said("user", ASKED),
            said("assistant", [{"type": "tool_use", "id": "a1", "name": "oven", "input": ARGUMENTS}]),
            said("user", [{"type": "tool_result", "tool_use_id": "a1", "content": json.dumps(RESULT)}]),
            said("assistant", [{"type": "text", "text": SAID}]),
        ],
    },
    "Gemini": {
        "systemInstruction": gemini("system", SYSTEM),
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "contents": [
            {"parts": [{"text": ASKED}]},
            gemini("model", {"thoughtSignature": "c2ln", "functionCall": {"name": "oven", "args": ARGUMENTS}}),
            gemini("user", {"functionResponse": {"name": "oven", "response": RESULT}}),
            gemini("model", SAID),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": ASKED}]),
            said("assistant", [{"toolUse": {"toolUseId": "a1", "name": "oven", "input": ARGUMENTS}}]),
            said("user", [{"toolResult": {"toolUseId": "a1", "content": [{"json": RESULT}], "status": "success"}}]),
            said("assistant", [{"text": SAID}]),
        ],
    },
    "Cohere": {
        "tools": OPENAI["tools"],
        "messages": [
            *(said("System", SYSTEM), said("User", ASKED), {"role": "Chatbot", "tool_calls": [CALL]}),
            said("Tool", [{"type": "document", "document": {"data": json.dumps(RESULT)}}], tool_call_id="a1"),
            said("Chatbot", SAID),
        ],
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function"} | FUNCTION],
        "input": [
            *(said("system", SYSTEM), said("user", [{"type": "input_text", "text": ASKED}])),
            {"type": "function_call", "call_id": "a1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "a1", "output": json.dumps(RESULT)},
        ],
        "output": [said("assistant", [{"type": "output_text", "text": SAID, "annotations": []}], type="message")],
    },
    "Glaive": {
        "system": f"SYSTEM: {SYSTEM}\n{json.dumps(FUNCTION, indent=4)}\n",
        "chat": f"USER: {ASKED}\n\n\nASSISTANT: <functioncall> "
        + f"""{{"name": "oven", "arguments": '{json.dumps(ARGUMENTS)}'}} <|endoftext|>\n\n\n"""
        + f"FUNCTION RESPONSE: {json.dumps(RESULT)}\n\n\nASSISTANT: {SAID} <|endoftext|>\n\n\n",
    },
}


def in_each_format(bench, record):
    cells = {name: value if isinstance(value, str) else json.dumps(value) for name, value in record.items()}
    pd.DataFrame([cells]).to_csv("a.csv", index=False)
    pd.DataFrame([cells]).to_parquet("a.parquet")
    return [bench.write("a.jsonl", [record]), "a.csv", "a.parquet"]


def same_rows(bench, caplog, record, expected, **keys):
    """Fails unless `record` gives the row of `expected`, with no warning. Returns that row."""
    [row] = bench.texts(bench.write("expected.jsonl", [expected]), chat_template="chatml", **keys)
    assert bench.texts(in_each_format(bench, record), chat_template="chatml", **keys) == [row] * 3
    assert "WARNING" not in caplog.text
    return row


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_chats_with_tools(bench, caplog, name):
    learn = "last_answer" if "input" in WITH_TOOLS[name] else "answers"
    row = same_rows(bench, caplog, WITH_TOOLS[name], OPENAI, learn=learn)
    call = f'<tool_call>\n{{"name": "oven", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call><|im_end|>'
    assert (f"⟦{call}⟧" if learn == "answers" else call) in row


@pytest.mark.parametrize("name", ["Anthropic", "Gemini", "Bedrock", "Glaive"])
def test_a_result_is_linked_to_its_call_by_id_and_name(bench, name):
    calls = "{% for c in m.tool_calls %}{{ c.id }} {{ c.function }}{% endfor %}"
    source = "{{ tools }}{% for m in messages %}[{{ m.name }}|{{ m.tool_call_id }}]{{ m.content }}" + calls
    template = bench.write("t.jinja", source + "</s>{% endfor %}{{ '[|]' if add_generation_prompt }}")
    [row] = bench.texts(bench.write("a.jsonl", [WITH_TOOLS[name]]), chat_template=template)
    assert f"[oven|{row.partition('⟦')[2].split()[0]}]" in row


def test_xlam(bench, caplog):
    calls = [{"name": "oven", "arguments": ARGUMENTS}] * 2
    tools = [NAMED | {"parameters": SCHEMA["properties"]}]
    record = {"id": 0, "query": ASKED, "answers": json.dumps(calls), "tools": json.dumps(tools)}
    messages = [said("user", ASKED), said("assistant", "", tool_calls=[CALL] * 2)]
    same_rows(bench, caplog, record, OPENAI | {"messages": messages})


def test_hermes_rows_have_their_tools_and_tags_once(bench):
    turns = {
        "system": f"Functions: <tools>{json.dumps(OPENAI['tools'])}</tools>",
        "human": ASKED,
        "gpt": '<tool_call>\n{"name": "oven"}\n</tool_call>',
        "tool": "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\n",
    }
    messages = [{"from": who, "value": text} for who, text in [*turns.items(), ("gpt", SAID)]]
    wrapped = "'<tool_response>\\n' + m.content + '\\n</tool_response>' if m.role == 'tool' else m.content"
    template = bench.write("t.jinja", "{{ tools or '' }}{% for m in messages %}{{ " + wrapped + " }}</s>{% endfor %}")
    name = bench.write("a.jsonl", [{"conversations": messages, "tools": json.dumps(OPENAI["tools"]), "task": "Bake"}])
    assert bench.texts(name, chat_template=template) == [
        f"{turns['system']}</s>{ASKED}</s>⟦{turns['gpt']}</s>⟧{turns['tool'].strip()}</s>⟦{SAID}</s>⟧"
    ]


PLAIN = [said("system", SYSTEM), said("user", ASKED), said("assistant", SAID)]
SHAREGPT = [{"from": "human", "value": ASKED, "weight": None}, {"from": "gpt", "value": SAID, "weight": 1.0}]
WITHOUT_TOOLS = {
    "OpenOrca": {"id": "t0.1", "system_prompt": SYSTEM, "question": ASKED, "response": SAID},
    "OpenHermes": {"conversations": SHAREGPT, "system_prompt": SYSTEM, "skip_prompt_formatting": True, "views": 3},
    "Tulu": {"id": "oasst1_5921", "messages": PLAIN, "source": "ai2-adapt-dev/oasst1_converted"},
    "MetaMath": {"system": SYSTEM, "query": ASKED, "response": SAID, "type": "GSM_Rephrased"},
    "FLAN": {"system": SYSTEM, "inputs": ASKED, "targets": SAID, "task_name": "cot_gsm8k"},
    "Capybara": {"conversation": [{"system": SYSTEM, "input": ASKED, "output": SAID}]},
    "Nemotron": {"input": PLAIN[1:2], "output": SAID, "system_prompt": SYSTEM, "reasoning": "off"},
    "Vertex": {"context": SYSTEM, "messages": [{"author": m["role"], "content": m["content"]} for m in PLAIN[1:]]},
    "Glaive": {"system": f"SYSTEM: {SYSTEM}\n\n", "chat": f"USER: {ASKED}\n\nASSISTANT: {SAID} <|endoftext|>\n\n"},
}


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_plain_chats(bench, caplog, name):
    same_rows(bench, caplog, WITHOUT_TOOLS[name], {"messages": PLAIN})


def test_dolly(bench, caplog):
    record = {"instruction": ASKED, "context": "Rye likes heat.", "response": SAID, "category": "closed_qa"}
    same_rows(bench, caplog, record, {"instruction": ASKED, "input": "Rye likes heat.", "output": SAID})


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"text": "Hm.", "thought": True},
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}},
    ],
    ids=["Anthropic", "Mistral", "Gemini", "Bedrock"],
)
def test_reasoning(bench, caplog, part):
    record = {"messages": [PLAIN[1], said("assistant", [part, {"text": SAID}])]}
    same_rows(bench, caplog, record, {"messages": [PLAIN[1], said("assistant", SAID, reasoning_content="Hm.")]})


TURNS = [said("user", "Rye?"), said("assistant", "Yes."), PLAIN[1]]
DIALOGUE = f"\n\nHuman: Rye?\n\nAssistant: Yes.\n\nHuman: {ASKED}\n\nAssistant: "
GOOD, BAD = said("assistant", SAID), said("assistant", "23.")
CANDIDATES = [("23.", "non-preferred"), (SAID, "preferred")]
PAIRS = {
    "OpenAI": {
        "input": {"messages": TURNS, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "Gemini": {
        "contents": [gemini(m["role"].replace("assistant", "model"), m["content"]) for m in TURNS],
        "completions": [{"score": at, "completion": gemini("model", text)} for at, (text, _) in enumerate(CANDIDATES)],
    },
    "hh-rlhf": {"chosen": DIALOGUE + SAID, "rejected": DIALOGUE + "23."},
    "Orca": {"history": [["Rye?", "Yes."]], "question": ASKED, "chosen": SAID, "rejected": "23."},
    "distilabel": {
        **{"history": [["Rye?", "Yes."]], "system": "", "input": ASKED, "chosen": SAID, "rejected": "23."},
        **{"rationale": "The first is right.", "chosen_score": 9.0, "in_gsm8k_train": False, "order": ["chosen"]},
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs(bench, caplog, name):
    same_rows(bench, caplog, PAIRS[name], {"messages": TURNS, "chosen": [GOOD], "rejected": [BAD]}, objective="dpo")


def test_pairs_of_bedrock_and_with_openais_tools(bench):
    candidates = [{"content": [{"text": text}], "preferenceLabel": label} for text, label in CANDIDATES]
    records = [
        {"messages": TURNS, "tools": OPENAI["tools"], "chosen": [GOOD], "rejected": [BAD]},
        PAIRS["OpenAI"] | {"input": {"messages": TURNS, "tools": OPENAI["tools"]}},
        WITH_TOOLS["Bedrock"] | {"system": [], "messages": [*TURNS, {"role": "assistant", "candidates": candidates}]},
    ]
    rows = bench.texts(bench.write("a.jsonl", records), chat_template="chatml", objective="dpo")
    assert (rows, rows[0].count("The heat")) == (rows[:1] * 3, 2)


def test_hh_rlhf_stays_text_without_a_template_or_under_the_plain_style(bench):
    name = bench.write("a.jsonl", [PAIRS["hh-rlhf"]])
    [row] = bench.texts(name, objective="dpo")
    assert row.startswith(DIALOGUE)
    assert bench.texts(name, objective="dpo", chat_template="firefly", prompt_style="plain") == [row]


@pytest.mark.parametrize("record", [*WITH_TOOLS.values(), *WITHOUT_TOOLS.values()], ids=[*WITH_TOOLS, *WITHOUT_TOOLS])
def test_each_is_a_prompt_too(bench, record):
    corpus = bench.corpus(bench.write("a.jsonl", [record]), chat_template="chatml", learn="last_answer")
    [(ids, labels)] = bench.rows_of(corpus)
    [prompt] = PromptEncoder(corpus.tokenizer, corpus.prompt_style).read("a.jsonl", None)
    assert (prompt.ids, prompt.expected) == (ids[: [label >= 0 for label in labels].index(True)], SAID)


@pytest.mark.parametrize(
    ("record", "objective", "message"),
    [
        ({"contents": [gemini("user", {"fileData": {"fileUri": "a.png"}})]}, "lm", "an image but 'fileData'"),
        ({"chat": "USER: Q\n\nASSISTANT: <functioncall> {oven} <|endoftext|>"}, "lm", "'chat' has a <functioncall>"),
        (PAIRS["OpenAI"], "lm", "'preferred_output' belongs to a preference pair"),
        (PAIRS["Gemini"] | {"completions": PAIRS["Gemini"]["completions"][:1] * 2}, "dpo", "one answer marked 1"),
        ({"question": "Q", "answer": "B"}, "lm", "make no known row.*columns"),
    ],
)
def test_what_cannot_be_read_is_refused(bench, record, objective, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        bench.corpus(bench.write("a.jsonl", [record]), chat_template="chatml", objective=objective)
