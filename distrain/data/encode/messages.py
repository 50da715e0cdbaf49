"""Reads OpenAI, ShareGPT, Firefly and Alpaca conversations into one list of messages."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from distrain.data.encode.findings import CONTEXT, LEARNED, SELECTS, UNUSED, Findings
from distrain.data.encode.values import Values, as_list, as_text, from_json_text, wrong_type
from distrain.data.read.fields import CHAT_FIELDS, MESSAGE_SWITCHES, fold, is_blank, is_missing
from distrain.data.read.objections import ANSWER_TO_CHAT
from distrain.data.read.records import RowError

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "environment"), "tool"),
}
_PLAIN_KEYS = ({"role", "content"}, {"from", "value"})
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{[^{}]*?["'](role|from)["']\s*:|\s*\[\s*\{\s*["']content["']\s*:""")
_ONE_MESSAGE = re.compile(r"""(?s)\s*\{.*["'](role|from)["']\s*:\s*["'](assistant|gpt|function_call)["'].*\}\s*\Z""")


@dataclass
class Chat:
    """A conversation, with what its record says about how to render and learn it."""

    findings: Findings
    messages: list[Message] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # of each message in the record, such as `messages[3]`
    tools: list[Message] | None = None
    tools_field: str = "tools"
    variables: dict[str, Any] = field(default_factory=dict)  # the record's own `chat_template_kwargs`
    is_prompt: bool = False  # whether the answers that are being added are context
    unlearned: set[int] = field(default_factory=set)  # the messages of weight 0

    def add(self, role: str, content: str, place: str, more: Message | None = None) -> None:
        self.messages.append({"role": role, "content": content, **(more or {})})
        self.places.append(place)

    def field_name(self, at: int, key: str) -> str:
        """The name by which a field of a message is reported, such as `messages.name`."""
        holder, is_listed, _ = self.places[at].partition("[")
        return f"{holder}.{key}" if is_listed else key

    def extend(self, items: list[Any], name: str) -> None:
        for at, item in enumerate(items):
            place = f"{name}[{at}]"
            if not isinstance(item, dict):
                raise wrong_type(place, item, 'an object such as {"role": "user", "content": "..."}')
            item = {fold(key): value for key, value in item.items() if not is_missing(value)}
            is_learned = item.keys() in _PLAIN_KEYS or self._read_switches(item, name, place)
            is_call = item.get("role") == "tool_call"
            self._add_item(item, name, place)
            if is_call and self.messages[-2:-1] and self.messages[-2]["role"] == "assistant":
                self._join_last_call(is_learned and not self.is_prompt)
            if not is_learned or (self.is_prompt and self.messages[-1]["role"] == "assistant"):
                self.unlearned.add(len(self.messages) - 1)

    def _join_last_call(self, is_learned: bool) -> None:
        """ms-swift stores each tool call as a message of its own, after the assistant's text."""
        place, before = self.places.pop(), len(self.messages) - 2
        if "tool_calls" not in self.messages[before] and is_learned == (before in self.unlearned):
            raise RowError(
                f"field {place!r} is one turn with the text before it, but only one of the two is to be learned. "
                "Mark them alike"
            )
        calls = self.messages.pop()["tool_calls"]
        self.messages[-1]["tool_calls"] = [*self.messages[-1].get("tool_calls", ()), *calls]

    def _read_switches(self, item: Message, name: str, place: str) -> bool:
        """Whether the message is learned, by the fields that other trainers have for that. Drops ignored fields."""
        is_learned = True
        for key in list(item):
            if self.findings.names.skips(f"{name}.{key}"):
                self.findings.unused(f"{name}.{key}", item.pop(key))
            elif key in MESSAGE_SWITCHES:
                if (value := item.pop(key)) not in (0, 1):
                    raise RowError(f"field '{place}.{key}' is {value!r}, but must be 0 (not learned) or 1. Correct it")
                speaker = _ROLES.get(fold(str(item.get("role", item.get("from", "assistant")))))
                if value and key in ("train", "training") and speaker != "assistant":
                    self.findings.refuse(f"{name}.{key}", "asks to learn a prompt. Remove it and set data.learn=all")
                self.findings.add(SELECTS, f"{name}.{key}")
                is_learned &= bool(value)
            else:
                self.findings.check(f"{name}.{key}", item[key])
        return is_learned

    def _add_item(self, item: Message, name: str, place: str) -> None:
        if ("human" in item or "assistant" in item) and "role" not in item and "from" not in item:
            for key, role, kind in (("human", "user", CONTEXT), ("assistant", "assistant", LEARNED)):
                self.add(role, as_text(item.pop(key, None), f"{place}.{key}"), place)
                self.findings.add(kind, f"{name}.{key}")
            self.messages[-1] = item | self.messages[-1]
            return
        role_key = "from" if "from" in item and "role" not in item else "role"
        content_key = "value" if "value" in item and "content" not in item else "content"
        speaker = fold(as_text(item.pop(role_key, None), f"{place}.{role_key}"))
        if speaker not in _ROLES:
            raise RowError(f"field '{place}.{role_key}' is {speaker[:40]!r}. Use system, user, assistant or tool")
        role, content = _ROLES[speaker], item.pop(content_key, None)
        if speaker in ("function_call", "tool_call"):
            content, item["function_call"] = None, content
        if calls := item and _tool_calls(item, place):
            item["tool_calls"] = calls
        if role in ("tool", "function", "ipython") and _is_json_result(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        elif isinstance(content, list):
            content = self._join_parts(content, item, f"{name}.{content_key}", f"{place}.{content_key}")
        text = "" if content is None and calls else as_text(content, f"{place}.{content_key}")
        self.add(role, text, place, item)
        is_learned = role == "assistant" and not self.is_prompt
        self.findings.add(LEARNED if is_learned else CONTEXT, f"{name}.{content_key} of {role}")

    def _join_parts(self, parts: list[Any], item: Message, name: str, place: str) -> str:
        """The text of a list of parts. Reasoning and tool calls go to the message's fields for them."""
        texts: list[str] = []
        for at, part in enumerate(parts):
            kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
            if not isinstance(part, dict) or kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
                raise RowError(f"field '{place}[{at}]' is not a text part but {kind!r}, and only text can be learned")
            key = next((key for key in (kind, "text", "value") if part.get(key) is not None), "text")
            text = as_text(part.get(key), f"{place}[{at}].{key}")
            if kind in _TEXT_PARTS:
                texts.append(text)
            elif kind == "tool_call":  # LLaMA-Factory's
                item["tool_calls"] = [*item.get("tool_calls", ()), *_tool_calls({"function_call": text}, place)]
            else:
                item["reasoning_content"] = as_text(item.get("reasoning_content", ""), place) + text
            for other in sorted(part.keys() - {"type", key}):
                self.findings.unused(f"{name}.{other}", part[other])
        return "".join(texts)


def conversation(values: Values) -> Chat:
    name = next(name for name in (*values.names.columns, *CHAT_FIELDS) if name in CHAT_FIELDS and name in values.values)
    chat = chat_of(values, name)
    if not chat.messages or chat.messages[-1]["role"] != "assistant":
        for other, value in values.record.items():
            if ANSWER_TO_CHAT.fullmatch(fold(other)) and not is_blank(value):
                columns = json.dumps({"prompt": values.theirs[name], "completion": other})
                values.findings.refuse(
                    other, f"looks like the answer to the chat. Set the source's columns to {columns}"
                )
    return chat


def holds_messages(value: Any) -> bool:
    """Whether a field that may be text is a list of messages, perhaps as JSON in a CSV cell."""
    if not isinstance(value, str):
        return isinstance(value, list)
    if not (_LIST_OF_MESSAGES.match(value) and value.rstrip().endswith("]")):
        return False
    parsed = from_json_text(value)
    if isinstance(parsed, list):
        return all(isinstance(item, dict) and ("role" in item or "from" in item) for item in parsed)
    return "'role'" in value or "'from'" in value  # as Python prints a list, which is then refused


def listed_answer(answer: Any) -> Any:
    """An answer that is one message, as a list of it. Any other stays as it is."""
    if isinstance(answer, str) and _ONE_MESSAGE.match(answer) and holds_messages(f"[{answer}]"):
        return from_json_text(f"[{answer}]")
    return [answer] if isinstance(answer, dict) else answer


def prompt_and_completion(values: Values) -> Chat:
    """TRL's form, in which both are lists of messages and only the completion's are learned."""
    chat = chat_of(values, "prompt", is_prompt=True)
    add_answer(chat, values, "completion")
    return chat


def instruction_chat(values: Values) -> Chat:
    chat = _instruction_prompt(values)
    _add_text_answer(chat, values, "output")
    return chat


def _instruction_prompt(values: Values) -> Chat:
    chat = chat_of(values, None)
    for at, pair in enumerate(values.items("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise wrong_type(f"history[{at}]", pair, "a question and its answer, in a list of two")
        chat.add("user", as_text(pair[0], f"history[{at}][0]"), f"history[{at}][0]")
        chat.add("assistant", as_text(pair[1], f"history[{at}][1]"), f"history[{at}][1]")
    chat.add("user", "\n\n".join(filter(None, (values.text("instruction"), values.text("input")))), "instruction")
    return chat


def prompt_chat(values: Values, name: str | None) -> Chat:
    """The chat up to the answer, where the field `name` is the prompt: an instruction, messages or text."""
    if name in ("instruction", "input"):
        return _instruction_prompt(values)
    if name is None or name in CHAT_FIELDS or holds_messages(values.values[name]):
        return chat_of(values, name, is_prompt=True)
    chat = chat_of(values, None)
    chat.add("user", values.text(name), values.theirs[name])
    return chat


def add_answer(chat: Chat, values: Values, name: str) -> None:
    chat.is_prompt = False
    if holds_messages(values.values[name]):
        chat.extend(values.items(name), values.theirs[name])
    else:
        _add_text_answer(chat, values, name)


def _add_text_answer(chat: Chat, values: Values, name: str) -> None:
    reasoning = {"reasoning_content": text} if (text := values.text("reasoning_content")) else {}
    chat.add("assistant", values.text(name), values.theirs[name], reasoning)


def chat_of(values: Values, name: str | None, *, is_prompt: bool = False) -> Chat:
    """The record's tools, template variables and system prompt, and the messages of its field `name`."""
    chat = Chat(values.findings, is_prompt=is_prompt)
    if offered := next((key for key in ("tools", "functions") if values.items(key)), None):
        chat.tools, chat.tools_field = list(map(from_json_text, values.items(offered))), values.theirs[offered]
    for at, tool in enumerate(chat.tools or ()):
        if not isinstance(tool, dict):
            raise wrong_type(f"{chat.tools_field}[{at}]", tool, "an object (a JSON schema)")
    chat.variables = from_json_text(values.take("chat_template_kwargs", {}))
    if not isinstance(chat.variables, dict):
        raise wrong_type("chat_template_kwargs", chat.variables, "an object")
    if name:
        chat.extend(values.items(name), values.theirs[name])
    if system := values.text("system"):
        if not chat.messages or chat.messages[0]["role"] != "system":
            chat.messages.insert(0, {"role": "system", "content": system})
            chat.places.insert(0, values.theirs["system"])
            chat.unlearned = {at + 1 for at in chat.unlearned}
        elif system.strip() != chat.messages[0]["content"].strip():
            chat.findings.add(UNUSED, values.theirs["system"], "the chat has a system message of its own")
    return chat


def _is_json_result(content: Any) -> bool:
    if isinstance(content, list):
        return not all(isinstance(part, dict) and ("text" in part or "type" in part) for part in content)
    return isinstance(content, dict)


def _tool_calls(item: Message, place: str) -> list[Message]:
    calls = as_list(item.pop("tool_calls", None) or [], f"{place}.tool_calls")
    if not calls and (bare := from_json_text(item.pop("function_call", None))):
        calls = [{"type": "function", "function": call} for call in (bare if isinstance(bare, list) else [bare])]
    for at, call in enumerate(calls):
        function = call.get("function", call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise wrong_type(f"{place}.tool_calls[{at}]", function, "an object with name and arguments")
        as_text(function.get("name"), f"{place}.tool_calls[{at}].name")
    return calls


def function_of(call_or_tool: Message) -> Message:
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool
