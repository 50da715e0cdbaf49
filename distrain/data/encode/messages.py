"""Reads a conversation of any known form into one list of messages in OpenAI's."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from distrain.data.encode.content import Message, bare_calls, read_parts, result_text, tool_call, tool_result
from distrain.data.encode.findings import CONTEXT, LEARNED, SELECTS, Findings
from distrain.data.encode.tools import function_of, standard_tools
from distrain.data.encode.transcripts import dialogue_messages
from distrain.data.encode.values import Values, as_list, as_text, from_json_text, wrong_type
from distrain.data.read.fields import CHAT_FIELDS, MESSAGE_SWITCHES, REASONING_FIELDS, fold, is_blank, is_missing
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import ANSWER_TO_CHAT

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(
        ("function", "ipython", "observation", "function_response", "tool_response", "environment"), "tool"
    ),
}
SYSTEM_FLAG = "--system"  # stands for the field, where a command gives the system prompt
_ROLE_KEYS = ("role", "from", "author", "speaker")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message")
_SWITCH_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_PLAIN_KEYS = ({"role", "content"}, {"from", "value"})
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))  # an item that is two messages
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{[^{}]*?["'](role|from)["']\s*:|\s*\[\s*\{\s*["']content["']\s*:""")
_SYSTEM_AS_JSON = re.compile(r'\[\s*\{\s*"(text|type)"\s*:|\{\s*"(parts|role)"\s*:')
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
    open_calls: list[Message] = field(default_factory=list)  # those of other formats that have no result yet

    def add(self, role: str, content: str, place: str, more: Message | None = None) -> None:
        self.messages.append({"role": role, "content": content, **(more or {})})
        self.places.append(place)

    def field_name(self, at: int, key: str) -> str:
        """The name by which a field of a message is reported, such as `messages.name`."""
        holder, is_listed, _ = self.places[at].partition("[")
        return f"{holder}.{key}" if is_listed else key

    def excerpt(self, head: int, start: int, end: int) -> Self:
        """The first `head` messages, and those from `start` to `end`."""
        messages, places = self.messages[:head] + self.messages[start:end], self.places[:head] + self.places[start:end]
        return replace(self, messages=messages, places=places, unlearned=set())

    def extend(self, items: list[Any], name: str) -> None:
        first = len(self.messages)
        for at, item in enumerate(items):
            place = f"{name}[{at}]"
            if not isinstance(item, dict):
                raise wrong_type(place, item, 'an object such as {"role": "user", "content": "..."}')
            item = {fold(key): value for key, value in item.items() if not is_missing(value)}
            is_learned = item.keys() in _PLAIN_KEYS or self._read_switches(item, name, place)
            is_call = item.get("role") == "tool_call" or item.get("type") == "function_call"
            self._add_item(item, name, place)
            if not is_learned or (self.is_prompt and self.messages[-1]["role"] == "assistant"):
                self.unlearned.add(len(self.messages) - 1)
            if len(self.messages) > first + 1 and self.messages[-1]["role"] == self.messages[-2]["role"] == "assistant":
                self._join_last_answers(is_call)

    def _join_last_answers(self, is_call: bool) -> None:
        """One answer may be stored in several messages: its reasoning, its text and each call. It has one end."""
        at = len(self.messages) - 2
        first, second = self.messages[at:]
        is_marked_alike = (at in self.unlearned) == (at + 1 in self.unlearned)
        if is_call and not is_marked_alike and "tool_calls" not in first:
            raise RowError(
                f"field {self.places[-1]!r} is one turn with the text before it, but only one of the two is to be "
                "learned. Mark them alike"
            )
        has_other_speaker = any(first.get(key) != second.get(key) for key in ("name", "channel"))
        follows_a_call = "tool_calls" in first and bool(second["content"])
        if not is_call and (has_other_speaker or follows_a_call or not is_marked_alike):
            return
        if any(map(second.get, REASONING_FIELDS)) and (first["content"] or any(map(first.get, REASONING_FIELDS))):
            raise RowError(f"field {self.places[-1]!r} has reasoning in the middle of an answer. Join the two messages")
        joined = first | {key: value for key, value in second.items() if value}
        joined["content"] = "\n\n".join(filter(None, (first["content"], second["content"])))
        if calls := [*first.get("tool_calls", ()), *second.get("tool_calls", ())]:
            joined["tool_calls"] = calls
        self.messages[at:] = [joined]
        self.places.pop()
        self.unlearned.discard(at + 1)

    def _read_switches(self, item: Message, name: str, place: str) -> bool:
        """Whether the message is learned, by the fields that other trainers have for that. Drops ignored fields."""
        is_learned = True
        for key in list(item):
            if self.findings.names.skips(f"{name}.{key}"):
                self._leave_out(item, key, f"{name}.{key}")
            elif key in MESSAGE_SWITCHES:
                if (value := _SWITCH_VALUES.get(str(given := item.pop(key)).lower())) is None:
                    raise RowError(f"field '{place}.{key}' is {given!r}, but must be 0 (not learned) or 1. Correct it")
                speaker = _ROLES.get(fold(str(item.get("role", item.get("from", "assistant")))))
                if value and key in ("train", "training") and speaker != "assistant":
                    self.findings.refuse(f"{name}.{key}", "asks to learn a prompt. Remove it and set data.learn=all")
                self.findings.add(SELECTS, f"{name}.{key}")
                is_learned &= bool(value)
            else:
                self.findings.check(f"{name}.{key}", item[key])
        return is_learned

    def _leave_out(self, item: Message, key: str, field: str) -> None:
        """Ignoring the content itself only allows the template to drop it beside a call."""
        if key not in _CONTENT_KEYS:
            self.findings.unused(field, item.pop(key))
        if key in ("tool_calls", "function_call") and item.keys().isdisjoint(_CONTENT_KEYS):
            item["content"] = ""

    def _add_item(self, item: Message, name: str, place: str) -> None:
        role_key = next((key for key in _ROLE_KEYS if key in item), None)
        if role_key:
            self._add_message(item, role_key, name, place)
        elif item.get("type") == "function_call":  # this and the next are items of OpenAI's Responses API
            call = {key: item.get(key) for key in ("call_id", "name", "arguments")}
            self.add("assistant", "", place, {"tool_calls": self._opened(_tool_calls([tool_call(call)], place))})
        elif item.get("type") == "function_call_output":
            self._add_result(tool_result(item, name, place, self.findings), place)
        elif keys := next((keys for keys in _EXCHANGES if keys[0] in item), None):
            self._add_exchange(item, keys, name, place)
        elif "assistant" in item:
            self._add_exchange(item, _EXCHANGES[0], name, place)
        else:  # Gemini's role may be absent
            self._add_message({"role": "user" if "parts" in item else None} | item, "role", name, place)

    def _add_exchange(self, item: Message, keys: tuple[str, str], name: str, place: str) -> None:
        if system := item.pop("system", None):
            self.add("system", as_text(system, f"{place}.system"), place)
        for key, role, kind in zip(keys, ("user", "assistant"), (CONTEXT, LEARNED), strict=True):
            self.add(role, as_text(item.pop(key, None), f"{place}.{key}"), place)
            self.findings.add(kind, f"{name}.{key}")
        self.messages[-1] = item | self.messages[-1]

    def _add_message(self, item: Message, role_key: str, name: str, place: str) -> None:
        speaker = fold(as_text(item.pop(role_key), f"{place}.{role_key}"))
        if speaker not in _ROLES:
            raise RowError(f"field '{place}.{role_key}' is {speaker[:40]!r}. Use system, user, assistant or tool")
        key = next((key for key in _CONTENT_KEYS if key in item), "content")
        role, content = _ROLES[speaker], item.pop(key, None)
        is_learned = role == "assistant" and not self.is_prompt
        self.findings.add(LEARNED if is_learned else CONTEXT, f"{name}.{key} of {role}")
        if speaker in ("function_call", "tool_call"):
            content, item["function_call"] = None, content
        calls = _stored_calls(item, place) if item else []
        if any(call.get("id", "") is None for call in calls):
            calls = self._opened(calls)
        if role == "tool" and key != "parts":
            self._add_result(item | {"content": result_text(content, name, f"{place}.{key}", self.findings)}, place)
            return
        if isinstance(content, list):
            self.findings.images.has_parts |= role == "user"
            parts = read_parts(content, f"{name}.{key}", f"{place}.{key}", self.findings)
            content, calls = "".join(parts.texts), calls + self._opened(_tool_calls(parts.calls, place))
            if parts.reasoning:
                item["reasoning_content"] = as_text(item.get("reasoning_content", ""), place) + parts.reasoning
            for result in parts.results:
                self._add_result(result, place)
            if parts.results and not (content or calls):
                return
        if calls:
            item["tool_calls"] = calls
        self.add(role, "" if content is None and calls else as_text(content, f"{place}.{key}"), place, item)

    def _opened(self, calls: list[Message]) -> list[Message]:
        """Notes calls for their results. A missing id is made up, of nine letters and digits as Mistral's must be."""
        if calls and self.messages and self.messages[-1]["role"] != "assistant":
            self.open_calls.clear()
        for call in calls:
            made_up = f"c{len(self.messages):04}{len(self.open_calls):04}"
            self.open_calls.append(call | {"id": call.get("id") or made_up})
        return self.open_calls[len(self.open_calls) - len(calls) :]

    def _add_result(self, result: Message, place: str) -> None:
        """A result is for the call that its id names, else for the oldest that has none yet."""
        if self.open_calls:
            wanted = result.get("tool_call_id")
            at = next((at for at, call in enumerate(self.open_calls) if call["id"] == wanted), 0)
            call = self.open_calls.pop(at)
            result = {"tool_call_id": call["id"], "name": function_of(call)["name"]} | result
        self.add("tool", result.pop("content"), place, result)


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
        return all(isinstance(item, dict) and item.keys() & {"role", "from", "call_id"} for item in parsed)
    return "'role'" in value or "'from'" in value  # as Python prints a list, which is then refused


def holds_answer(value: Any) -> bool:
    """Whether it is messages that start with the assistant's. A whole chat as JSON text may be text to learn."""
    if not holds_messages(value):
        return False
    messages = from_json_text(value)
    first = messages[0] if isinstance(value, str) and isinstance(messages, list) else {"role": "assistant"}
    return _ROLES.get(fold(str(first.get("role", first.get("from"))))) == "assistant"


def listed_answer(answer: Any) -> Any:
    """An answer that is one message, as a list of it. Any other stays as it is."""
    if isinstance(answer, str) and _ONE_MESSAGE.match(answer) and holds_messages(f"[{answer}]"):
        return from_json_text(f"[{answer}]")
    return [answer] if isinstance(answer, dict) else answer


def prompt_and_completion(values: Values) -> Chat:
    """Each may be text or, as in TRL, a list of messages. Only the completion is learned."""
    chat = prompt_chat(values, "prompt")
    add_answer(chat, values, "completion")
    return chat


def instruction_chat(values: Values) -> Chat:
    chat = _instruction_prompt(values)
    add_answer(chat, values, "output")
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
    if dialogue := dialogue_messages(values.text(name)):
        chat.is_prompt = True
        chat.extend(dialogue, values.theirs[name])
    else:
        chat.add("user", values.text(name), values.theirs[name])
    return chat


def add_answer(chat: Chat, values: Values, name: str) -> None:
    chat.is_prompt = False
    if holds_messages(values.values[name]) and (name != "output" or holds_answer(values.values[name])):
        values.has_messages = True
        chat.extend(values.items(name), values.theirs[name])
    else:
        _add_text_answer(chat, values, name)


def _add_text_answer(chat: Chat, values: Values, name: str) -> None:
    reasoning = {"reasoning_content": text} if (text := values.reasoning()) else {}
    chat.add("assistant", values.text(name), values.theirs[name], reasoning)


def chat_of(values: Values, name: str | None, *, is_prompt: bool = False) -> Chat:
    """The record's tools, template variables and system prompt, and the messages of its field `name`."""
    chat = Chat(values.findings, is_prompt=is_prompt)
    if offered := next((key for key in ("tools", "functions") if not is_blank(values.values.get(key))), None):
        chat.tools_field = values.theirs[offered]
        chat.tools = standard_tools(values.take(offered), chat.tools_field) or None
    chat.variables = from_json_text(values.take("chat_template_kwargs", {}))
    if not isinstance(chat.variables, dict):
        raise wrong_type("chat_template_kwargs", chat.variables, "an object")
    if name:
        values.has_messages = True
        chat.extend(values.items(name), values.theirs[name])
    if system := system_text(values):
        _add_system(chat, system, values.theirs["system"])
    return chat


def system_text(values: Values) -> str:
    """A row's system prompt. Anthropic's and Bedrock's is a list of parts, and Gemini's a message."""
    system, field = values.take("system", ""), values.theirs.get("system", "system")
    if isinstance(system, str) and _SYSTEM_AS_JSON.match(system):
        system = from_json_text(system)
    if isinstance(system, dict) and "parts" in system:
        system = as_list(system["parts"], f"{field}.parts")
    if isinstance(system, list):
        return "\n\n".join(read_parts(system, field, field, values.findings).texts)
    return as_text(system, field)


def _add_system(chat: Chat, system: str, field: str) -> None:
    """It goes before the chat's own system message, unless that already has it."""
    if not chat.messages or chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": system})
        chat.places.insert(0, field)
        chat.unlearned = {at + 1 for at in chat.unlearned}
    elif system.strip() not in (own := chat.messages[0]["content"]) and field != SYSTEM_FLAG:
        chat.messages[0]["content"] = system if own.strip() in system else f"{system}\n\n{own}"


def _stored_calls(item: Message, place: str) -> list[Message]:
    calls = as_list(item.pop("tool_calls", None) or [], f"{place}.tool_calls")
    if not calls and (bare := item.pop("function_call", None)):
        calls = bare_calls(bare)
    return _tool_calls(calls, place)


def _tool_calls(calls: list[Any], place: str) -> list[Message]:
    """The calls, each checked to have a name."""
    for at, call in enumerate(calls):
        function = call.get("function", call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise wrong_type(f"{place}.tool_calls[{at}]", function, "an object with name and arguments")
        as_text(function.get("name"), f"{place}.tool_calls[{at}].name")
    return calls
