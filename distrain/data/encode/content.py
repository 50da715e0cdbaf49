"""A message's content as a list of parts, in the forms of OpenAI, Anthropic, Gemini, Bedrock, Cohere and Mistral."""

import json
from dataclasses import dataclass, field
from typing import Any

from distrain.data.encode.findings import Findings
from distrain.data.encode.image_marks import IMAGE_PARTS, is_image_part
from distrain.data.encode.values import as_text, from_json_text, wrong_type
from distrain.data.read.records import RowError

Message = dict[str, Any]

# A part's `type`; or for Gemini and Bedrock, which have none, its one key.
_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning", "reasoning_text", "reasoningContent")
_CALL = ("tool_use", "toolUse", "functionCall", "function_call", "tool_call")
_RESULT = ("tool_result", "toolResult", "functionResponse", "function_response")
_WITHOUT_TEXT = ("cachePoint", "redacted_thinking")
_KINDS = (*_TEXT, *_REASONING, *_CALL, *_RESULT, *_WITHOUT_TEXT, *IMAGE_PARTS)
_IDS = ("tool_use_id", "toolUseId", "call_id", "id")


@dataclass
class Content:
    """What a list of parts holds."""

    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)  # in OpenAI's form
    results: list[Message] = field(default_factory=list)  # as messages of role `tool`


def read_parts(parts: list[Any], name: str, place: str, findings: Findings) -> Content:
    """`name` is the field as it is reported, and `place` this one list, such as `messages[3].content`."""
    content = Content()
    for at, given in enumerate(parts):
        part, here = _as_object(given, f"{place}[{at}]"), f"{place}[{at}]"
        kind = part.pop("type", None) or next((key for key in part if key in _KINDS), next(iter(part), "text"))
        if kind in _CALL:
            content.calls += _calls(part, kind, here)
        elif kind in _RESULT:
            content.results.append(tool_result(_inner(part, kind, here), name, here, findings))
        elif kind in _REASONING or (kind in _TEXT and part.pop("thought", False)):
            content.reasoning += _text(part, kind, here)
        elif kind in _TEXT:
            content.texts.append(_text(part, kind, here))
        elif is_image_part(kind, part):
            content.texts.append(findings.images.mark(part, here))
        elif kind in _WITHOUT_TEXT:
            continue
        else:
            raise RowError(f"field {here!r} is not a text part or an image but {kind!r}, which cannot be learned")
        for other in sorted(part):
            findings.unused(f"{name}.{other}", part[other])
    return content


def tool_result(result: Message, name: str, place: str, findings: Findings) -> Message:
    """Takes what it reads out of `result`."""
    links = {"tool_call_id": _take(result, _IDS), "name": result.pop("name", None)}
    text = result_text(_take(result, ("content", "response", "output")) or "", name, place, findings)
    return {"role": "tool", "content": text} | {key: value for key, value in links.items() if value}


def result_text(result: Any, name: str, place: str, findings: Findings) -> str:
    """What a tool returned: text, a list of parts, or any other value, which becomes JSON."""
    if isinstance(result, list) and result and all(map(_is_part, result)):
        return "".join(_result_part(part, name, place, findings) for part in result)
    is_json = isinstance(result, dict | list | float | bool)
    return as_text(json.dumps(result, ensure_ascii=False, default=str) if is_json else result, place)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() in ({"text"}, {"json"}, {"image"}) or item.get("type") in (
        *_TEXT,
        "document",
        "image",
        "image_url",
    )


def _result_part(part: Message, name: str, place: str, findings: Findings) -> str:
    if "json" in part:  # Bedrock's
        return json.dumps(part["json"], ensure_ascii=False, default=str)
    if isinstance(document := part.get("document"), dict) and "data" in document:  # Cohere's
        return result_text(document["data"], name, place, findings)
    return "".join(read_parts([part], name, place, findings).texts)


def _as_object(part: Any, place: str) -> Message:
    if isinstance(part, str):
        return {"text": part}
    if not isinstance(part, dict):
        raise wrong_type(place, part, 'a part such as {"type": "text", "text": "..."}')
    return {key: value for key, value in part.items() if value is not None}


def _take(holder: Message, keys: tuple[str, ...]) -> Any:
    return next((holder.pop(key) for key in keys if key in holder), None)


def _inner(part: Message, kind: str, place: str) -> Message:
    """Anthropic's part is the call or result itself. Gemini's and Bedrock's hold it under their key."""
    return _as_object(part.pop(kind), f"{place}.{kind}") if kind in part else part


def _text(part: Message, kind: str, place: str) -> str:
    key = next((key for key in (kind, "text", "value", "reasoningText") if key in part), "text")
    text = part.pop(key, None)
    if kind in _REASONING and isinstance(text, dict | list):  # Bedrock nests it, and Mistral lists it
        inner = text if isinstance(text, list) else [text]
        return "".join(_text(_as_object(item, place), kind, f"{place}.{key}") for item in inner)
    return as_text(text, f"{place}.{key}")


def _calls(part: Message, kind: str, place: str) -> list[Message]:
    if kind == "tool_call" and "name" not in part:  # LLaMA-Factory's holds one or several as JSON text
        return bare_calls(_take(part, (kind, "text", "value")))
    return [tool_call(_inner(part, kind, place))]


def tool_call(call: Message) -> Message:
    """OpenAI's form of a call that has its id beside its name. Takes all that `call` holds out of it."""
    call_id = _take(call, _IDS)
    function = {key: call.pop(key) for key in list(call)}
    return {"type": "function", "id": call_id, "function": function}


def bare_calls(value: Any) -> list[Message]:
    """OpenAI's form of one or several functions with their arguments, perhaps as JSON text."""
    calls = from_json_text(value)
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
