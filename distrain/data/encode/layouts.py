"""Brings the rows of API providers and of much-used data sets into our own shapes.

Other names for a field are in `read/fields.py`, and the forms of a message in `messages.py` and `content.py`.
"""

from typing import Any

from distrain.data.encode import transcripts
from distrain.data.encode.content import bare_calls
from distrain.data.encode.findings import Findings
from distrain.data.encode.messages import holds_messages
from distrain.data.encode.values import Values, from_json_text
from distrain.data.read.fields import CHAT_FIELDS, PAIR_FIELDS, fold
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import is_input, strings_in


def read_row(record: dict[str, Any], findings: Findings) -> Values:
    values = Values(record, findings)
    if "input" in values.values:
        values = _with_openai_input(values)
    if "output" in values.values and fold(values.theirs["output"]) == "answers":
        _read_xlam(values)
    for name in values.values.keys() & CHAT_FIELDS:
        if transcripts.is_glaive_chat(values.values[name]):
            _read_glaive(values, name)
    if values.names.takes_pairs:
        _read_candidates(values)
    if "context" in values.values and "context" not in values.names.format_fields:
        _read_context(values)
    return values


def _with_openai_input(values: Values) -> Values:
    """`input` may be a request with messages and tools, as in OpenAI's pairs, or the messages themselves."""
    given = values.values["input"]
    is_openai_pair = any(fold(name) == "preferred_output" for name in values.record)
    request = from_json_text(given) if is_openai_pair else given  # a CSV cell has it as JSON text
    if isinstance(request, dict) and "messages" in request:
        rest = {name: value for name, value in values.record.items() if name != values.theirs["input"]}
        return Values(rest | request, values.findings)
    if "instruction" not in values.values and "prompt" not in values.values and holds_messages(given):
        values.rename("input", "prompt")
        if "output" in values.values:
            values.rename("output", "completion")
    return values


def _read_xlam(values: Values) -> None:
    """A query, the calls that answer it, and tools whose parameters are listed without a schema around them."""
    calls = bare_calls(values.items("output"))
    values.rename("output", "completion", [{"role": "assistant", "tool_calls": [c | {"id": None} for c in calls]}])
    values.rename("instruction", "prompt", [{"role": "user", "content": values.text("instruction")}])
    values.values["tools"] = [_with_schema(from_json_text(tool)) for tool in values.items("tools")]


def _with_schema(tool: Any) -> Any:
    parameters = tool.get("parameters") if isinstance(tool, dict) else None
    if not isinstance(parameters, dict) or parameters.get("type") == "object":
        return tool
    return tool | {"parameters": {"type": "object", "properties": parameters}}


def _read_glaive(values: Values, name: str) -> None:
    values.values[name] = transcripts.glaive_messages(values.values[name], values.theirs[name])
    if "system" in values.values:
        values.values["system"], functions = transcripts.glaive_system(values.text("system"))
        if functions and "tools" not in values.values:
            values.values["tools"], values.theirs["tools"] = functions, values.theirs["system"]


def _read_candidates(values: Values) -> None:
    """Gemini scores a pair's answers in `completions`. Bedrock labels them as the last message's `candidates`."""
    if "chosen" in values.values and values.theirs["chosen"] == values.theirs.get("rejected"):
        scored = [item for item in values.items("chosen") if isinstance(item, dict)]
        _set_pair(values, "chosen", [(item.get("score"), item.get("completion")) for item in scored], 1, 0)
    elif "messages" in values.values and "chosen" not in values.values:
        *prompt, last = values.items("messages") or [None]
        if isinstance(last, dict) and isinstance(candidates := last.get("candidates"), list):
            labelled = [
                (item.get("preferenceLabel"), {"role": "assistant", "content": item.get("content")})
                for item in candidates
                if isinstance(item, dict)
            ]
            values.values["messages"] = prompt
            _set_pair(values, "messages", labelled, "preferred", "non-preferred")


def _set_pair(values: Values, holder: str, answers: list[tuple[Any, Any]], better: Any, worse: Any) -> None:
    field, marks = values.theirs[holder], [mark for mark, _ in answers]
    if marks not in ([better, worse], [worse, better]):
        raise RowError(f"field {field!r} must have one answer marked {better} and one marked {worse}. Correct it")
    for side, mark in zip(PAIR_FIELDS, (better, worse), strict=True):
        values.values[side], values.theirs[side] = [answers[marks.index(mark)][1]], field


def _read_context(values: Values) -> None:
    """Beside an instruction it is an input. In Vertex's chats, whose messages have an `author`, a system prompt."""
    context, messages = values.values["context"], from_json_text(values.values.get("messages"))
    if isinstance(messages, list) and messages and isinstance(messages[0], dict) and "author" in messages[0]:
        values.add_to("system", "context")
    elif values.values.keys() & {"instruction", "input"} and any(map(is_input, strings_in(context))):
        if isinstance(context, list) and all(isinstance(passage, str) for passage in context):
            values.values["context"] = "\n\n".join(context)
        if isinstance(values.values["context"], str):
            values.add_to("input", "context")
