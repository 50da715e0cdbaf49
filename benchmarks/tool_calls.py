"""Reads tool calls back under every chat template of the installed TRL, as an episode does.

    python -m benchmarks.tool_calls [PATTERN]

Stock transformers renders the calls. They must be read back with their arguments, and the ids that follow them must be
the stock rendering of their results. The exit status is 1 if any template has a fault.
"""

import argparse
import collections
import json
import sys
from typing import Any

from transformers.utils import get_json_schema

from benchmarks.chat_templates import template_files, tokenizer_for
from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.template import ChatTemplate, shared_start
from distrain.errors import UserError


def forecast(city: str, days: int = 1, hours: list[float] | None = None, options: dict[str, Any] | None = None) -> str:
    """The weather.

    Args:
        city: Where.
        days: How long.
        hours: When.
        options: How.
    """
    return "Result"


PLAIN_STOP_TOKENS = ["</assistant>"]  # which do not look like control tokens
SCHEMAS = [get_json_schema(forecast)]
QUESTION = {"role": "user", "content": "Question1?"}
HARD = {"city": "São Paulo (SP), {centro}:\n  <b>1</b>", "days": -3, "hours": [1.5, 2], "options": {"wet": True}}
CASES: dict[str, tuple[list[dict[str, Any]], dict[str, str]]] = {
    "a call": ([HARD], {}),
    "no arguments": ([{}], {}),
    "a string of digits": ([{"city": "1234"}], {}),
    "two calls": ([{"city": "Oslo"}, {"days": 2}], {}),
    "text and a call": ([{"city": "Oslo"}], {"content": "Answer1."}),
    "reasoning and a call": ([{"city": "Oslo"}], dict.fromkeys(("reasoning_content", "thinking"), "Thought1.")),
}


def verdict_on(source: str) -> str:
    """`read`, `refused: WHY` or `fault: WHAT`."""
    template = ChatTemplate(tokenizer_for(source), {})
    template.tokenizer.add_tokens([token for token in PLAIN_STOP_TOKENS if token in source])
    try:
        calls = CallFormat(template, SCHEMAS)
    except UserError as error:
        return f"refused: {str(error).removeprefix('rollout.tools: ').partition(';')[0].partition(' (')[0]}"
    faults = [f"{name}: {fault}" for name, case in CASES.items() if (fault := _fault(template, calls, *case))]
    faults += [f"an answer: {fault}" for fault in [_fault_in_an_answer(template, calls)] if fault]
    return f"fault: {'; '.join(faults)}" if faults else "read"


def _parsed(template: ChatTemplate, calls: CallFormat, message: dict[str, Any]) -> tuple[dict[str, Any] | None, str]:
    """Of the template's rendering from where its generation prompt ends or differs. None if it refuses the message."""
    prompt, whole = template.render([QUESTION], SCHEMAS, prompt=True), template.try_render([QUESTION, message], SCHEMAS)
    if not whole:
        return None, ""
    prompt, whole = (text.partition(QUESTION["content"])[2] for text in (prompt, whole))
    before = shared_start(prompt, whole)
    before = before[: before.rfind("<")] if before.rfind("<") > before.rfind(">") else before
    written, stop, _ = template.split_at_stop(whole[len(before) :], "tool_calls" in message)
    encode = template.tokenizer.encode
    return calls.parse(encode(written.removesuffix(stop)), encode(before)), written


def _fault(template: ChatTemplate, calls: CallFormat, asked: list[dict[str, Any]], more: dict[str, str]) -> str | None:
    given = [json.dumps(each) if template.takes_text_arguments else each for each in asked]
    listed = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "forecast", "arguments": each}}
        for number, each in enumerate(given)
    ]
    message = {"role": "assistant", "content": "", "tool_calls": listed} | more
    parsed, written = _parsed(template, calls, message)
    if parsed is None or ("days" in asked[-1] and "days" not in written):  # it takes one call in a message
        return None
    if (found := [each["function"]["arguments"] for each in parsed.get("tool_calls", ())]) != asked:
        return f"{written!r} is read as {found}"
    if not more and parsed["content"]:
        return f"{parsed['content']!r} is left as text"
    results = [{"role": "tool", "name": "forecast", "content": f"Result{number}"} for number in range(len(asked))]
    linked = [result | {"tool_call_id": call["id"]} for result, call in zip(results, listed, strict=True)]
    stock = template.render([QUESTION, message | {"content": ""}, *linked], SCHEMAS, prompt=True)
    text = template.tokenizer.decode(calls.ids_after(results, template.tokenizer.convert_tokens_to_ids(calls.stop)))
    is_whole = all(result["content"] in text for result in results) and stock.endswith(text)
    return None if is_whole and not text.startswith(calls.stop) else f"the results come back as {text!r}"


def _fault_in_an_answer(template: ChatTemplate, calls: CallFormat) -> str | None:
    answer = {"role": "assistant", "content": 'Answer1, as in f(x) and {"a": 1}.'}
    parsed, _ = _parsed(template, calls, answer)
    return None if parsed == answer else f"it is read as {parsed}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*")
    by_verdict = collections.defaultdict(list)
    for file in template_files(parser.parse_args().pattern):
        by_verdict[verdict_on(file.read_text(encoding="utf-8"))].append(file.stem)
    for verdict, names in sorted(by_verdict.items()):
        print(f"{len(names):4} {verdict}\n     {', '.join(names)}")
    return int(any(verdict.startswith("fault") for verdict in by_verdict))


if __name__ == "__main__":
    sys.exit(main())
