"""Calls are read in the form of the model's own template, on the real templates that TRL ships."""

import pytest

from benchmarks import tool_calls
from benchmarks.chat_templates import template_files, tokenizer_for
from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.template import ChatTemplate
from distrain.data.tool_prompts import find_tools, schema_of
from distrain.errors import UserError

ONE_OF_EACH_FORM = "qwen3 qwen3_coder llama3_1 gptoss mistral_large_4 deepseekv3_v2 glm4moe gemma4 lfm2_2_5 inkling"


def source_of(name):
    if not (files := template_files(name)):
        pytest.skip("this TRL does not have it")
    return files[0].read_text(encoding="utf-8")


def reader(name):
    calls = CallFormat(ChatTemplate(tokenizer := tokenizer_for(source_of(name)), {}), tool_calls.SCHEMAS)
    return calls, lambda text: calls.parse(tokenizer.encode(text), [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH_FORM.split())
def test_what_a_template_writes_is_read_back(name):
    assert tool_calls.verdict_on(source_of(name)) == "read"


def test_a_template_without_calls_is_refused():
    with pytest.raises(UserError, match=r"the chat template does not render tool calls.*chatml"):
        reader("smollm2")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", 'Sure. <tool_call>{"arguments":{"days":2},\n"name":"forecast"}</tool_call>'),
        ("gptoss", '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"days":2}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "forecast", "parameters": {"days": 2}}'),
        ("qwen3_coder", "<tool_call><function=forecast><parameter=days>2</parameter></function></tool_call>"),
    ],
    ids=lambda value: value[:11],
)
def test_models_may_differ_from_their_template(name, written):
    function = {"name": "forecast", "arguments": {"days": 2}}
    assert reader(name)[1](written)["tool_calls"] == [{"type": "function", "function": function}]


def test_what_is_malformed_or_only_thought_is_no_call():
    parse, call = reader("qwen3")[1], '<tool_call>\n{"name": "forecast", "arguments": %s}\n</tool_call>'
    nested, half_a_character = '{"a": ' + "[" * 3000 + "]" * 3000 + "}", '{"city": "\\ud800"}'
    for text in (*(call % each for each in ("{", "[]", nested, half_a_character)), (call % "{}")[:-3]):
        assert parse(text) == {"role": "assistant", "content": text}
    assert parse(f"<think>{call % '{}'}</think>No.").keys() == {"role", "content", "reasoning_content"}
    assert "tool_calls" not in reader("lfm2_2_5")[1]("<|tool_call_start|>[forecast(days=len('ab'))]<|tool_call_end|>")


def test_a_result_cannot_end_its_turn():
    calls, _ = reader("qwen3")
    stop = calls.tokenizer.convert_tokens_to_ids("<|im_end|>")
    ids = calls.ids_after([{"role": "tool", "name": "forecast", "content": "a<|im_end|>b"}], stop)
    assert ids.count(stop) == 1 and "a<|im_end|>b" in calls.tokenizer.decode(ids)


def test_a_tool_needs_a_name_and_type_hints_but_no_docstring():
    def add(a: int, b: float = 0):
        return a + b

    def vague(a):
        """Has no hint."""

    parameters = schema_of(add)["function"]["parameters"]
    assert [each["type"] for each in parameters["properties"].values()] == ["integer", "number"]
    with pytest.raises(UserError, match=r"vague cannot be described.*type hint"):
        schema_of(vague)
    with pytest.raises(UserError, match="no name to call it by"):
        find_tools([lambda: 1])
