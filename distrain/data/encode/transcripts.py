"""Chats that are stored as one text: Glaive's, and the `Human:` and `Assistant:` of hh-rlhf."""

import json
import os
import re
from typing import Any

from distrain.data.encode.content import Message
from distrain.data.read.records import RowError

_GLAIVE_ROLES = {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_GLAIVE_START = re.compile(r"\s*(SYSTEM|USER):")
# A marker starts a line, or follows the end of an answer.
_GLAIVE_MARKER = re.compile(r"(?:^|(?<=<\|endoftext\|>)) *(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE):", re.MULTILINE)
_GLAIVE_CALL = re.compile(r"""\s*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*'(.*)'\s*\}\s*""", re.DOTALL)
_GLAIVE_END = "<|endoftext|>"
_DIALOGUE_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
_ANSWER_MARKER = "\n\nAssistant:"


def is_glaive_chat(value: Any) -> bool:
    return isinstance(value, str) and bool(_GLAIVE_START.match(value))


def glaive_messages(chat: str, field: str) -> list[Message]:
    _, *pieces = _GLAIVE_MARKER.split(chat)
    messages = []
    for marker, text in zip(pieces[::2], pieces[1::2], strict=True):
        message: Message = {"role": _GLAIVE_ROLES[marker], "content": text.strip().removesuffix(_GLAIVE_END).strip()}
        if message["role"] == "assistant" and "<functioncall>" in text:
            said, *calls = message["content"].split("<functioncall>")
            message |= {"content": said.strip(), "tool_calls": [_glaive_call(call, field) for call in calls]}
        messages.append(message)
    return messages


def _glaive_call(text: str, field: str) -> Message:
    """The arguments are JSON in single quotes, which may hold more of those, escaped or not."""
    text = text.replace("</functioncall>", "").replace(_GLAIVE_END, "")
    try:
        if quoted := _GLAIVE_CALL.fullmatch(text):
            function = {"name": quoted[1], "arguments": json.loads(quoted[2].replace("\\'", "'"), strict=False)}
        else:
            function = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise RowError(
            f"field {field!r} has a <functioncall> that is not a name with JSON arguments: {text.strip()[:60]!r}. "
            "Correct it, or set data.bad_rows=drop"
        ) from None
    return {"type": "function", "id": None, "function": function}


def glaive_system(system: str) -> tuple[str, list[Message]]:
    """The text of a system prompt, and the functions that end it as JSON objects, one after another."""
    text = system.strip().removeprefix("SYSTEM:").strip()
    prose, brace, rest = text.partition("{")
    rest, functions = brace + rest, []
    while rest:
        try:
            function, end = json.JSONDecoder(strict=False).raw_decode(rest)
        except (ValueError, RecursionError):
            return text, []
        if not isinstance(function, dict) or "name" not in function:
            return text, []
        functions.append(function)
        rest = rest[end:].lstrip(", \n")
    return prose.strip(), functions


def dialogue_messages(prompt: str) -> list[Message] | None:
    """The turns of a prompt that starts with `Human:` and ends with `Assistant:`. None for any other."""
    text = "\n\n" + prompt.strip()
    if not (text.startswith("\n\nHuman:") and text.endswith(_ANSWER_MARKER)):
        return None
    _, *pieces = _DIALOGUE_MARKER.split(text.removesuffix(_ANSWER_MARKER))
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": "user" if marker == "Human" else "assistant", "content": said} for marker, said in turns]


def shared_dialogue(chosen: str, rejected: str) -> str:
    """The start of two whole dialogues, up to and with the last `Assistant:` that they share."""
    before, marker, _ = os.path.commonprefix([chosen, rejected]).rpartition(_ANSWER_MARKER)  # noqa: RUF071
    return before + marker
