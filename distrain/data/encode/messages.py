"""OpenAI, ShareGPT and Firefly conversations, as the messages that a chat template takes."""

from dataclasses import dataclass, field
from typing import Any

from distrain.data.encode.values import Values, as_list, as_text, from_json_text, wrong_type
from distrain.data.read.fields import CHAT_FIELDS, fold
from distrain.data.read.records import RowError

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    unlearned: set[int] = field(default_factory=set)  # the messages of weight 0

    def add(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})

    def extend(self, items: list[Any], name: str) -> None:
        for at, item in enumerate(items):
            if not isinstance(item, dict):
                raise wrong_type(f"{name}[{at}]", item, 'an object such as {"role": "user", "content": "..."}')
            self._add_item({fold(key): value for key, value in item.items() if value is not None}, f"{name}[{at}]")

    def _add_item(self, item: Message, name: str) -> None:
        weight = item.pop("weight", 1)
        if weight not in (0, 1):
            raise RowError(f"field '{name}.weight' is {weight!r}, but must be 0 (not learned) or 1. Correct it")
        if ("human" in item or "assistant" in item) and "role" not in item and "from" not in item:
            self.add("user", as_text(item.get("human"), f"{name}.human"))
            self.add("assistant", as_text(item.get("assistant"), f"{name}.assistant"))
        else:
            self.messages.append(_message(item, name))
        if weight == 0:
            self.unlearned.add(len(self.messages) - 1)


def conversation(values: Values, mapped: list[str]) -> Chat:
    name = next(name for name in (*mapped, *CHAT_FIELDS) if name in CHAT_FIELDS and name in values.values)
    chat = _opening(values)
    items, opening = values.items(name), len(chat.messages)
    chat.extend(items, values.theirs[name])
    if opening and chat.messages[1:] and chat.messages[1]["role"] == "system":  # the chat has its own
        chat = Chat(chat.messages[1:], chat.tools, {at - 1 for at in chat.unlearned})
    return chat


def prompt_and_completion(values: Values) -> Chat:
    """TRL's form, in which both are lists of messages and only the completion's are learned."""
    chat = _opening(values)
    chat.extend(values.items("prompt"), values.theirs["prompt"])
    chat.unlearned |= {at for at, message in enumerate(chat.messages) if message["role"] == "assistant"}
    if isinstance(values.values["completion"], str):
        chat.add("assistant", values.text("completion"))
    else:
        chat.extend(values.items("completion"), values.theirs["completion"])
    return chat


def instruction_chat(values: Values) -> Chat:
    chat = _opening(values)
    for at, pair in enumerate(values.items("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise wrong_type(f"history[{at}]", pair, "a question and its answer, in a list of two")
        chat.add("user", as_text(pair[0], f"history[{at}][0]"))
        chat.add("assistant", as_text(pair[1], f"history[{at}][1]"))
    chat.add("user", "\n\n".join(filter(None, (values.text("instruction"), values.text("input")))))
    chat.add("assistant", values.text("output"))
    return chat


def _opening(values: Values) -> Chat:
    tools = [from_json_text(tool) for tool in values.items("tools")]
    for at, tool in enumerate(tools):
        if not isinstance(tool, dict):
            raise wrong_type(f"tools[{at}]", tool, "an object (a JSON schema)")
    chat = Chat(tools=tools or None)
    if system := values.text("system"):
        chat.add("system", system)
    return chat


def _message(item: Message, name: str) -> Message:
    role_key = "from" if "from" in item and "role" not in item else "role"
    content_key = "value" if "value" in item and "content" not in item else "content"
    speaker = fold(as_text(item.pop(role_key, None), f"{name}.{role_key}"))
    if speaker not in _ROLES:
        raise RowError(f"field '{name}.{role_key}' is {speaker[:40]!r}. Use system, user, assistant or tool")
    content = item.pop(content_key, None)
    if speaker == "function_call":
        content, item["function_call"] = None, content
    calls = _tool_calls(item, name)
    text = "" if content is None and calls else _content(content, f"{name}.{content_key}")
    return {"role": _ROLES[speaker], "content": text, **item, **({"tool_calls": calls} if calls else {})}


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, name)
    for at, part in enumerate(content):
        if not isinstance(part, dict) or part.get("type", "text") != "text":
            raise RowError(f"field '{name}[{at}]' is not a text part, and only text can be learned. Remove it")
    return "".join(as_text(part.get("text"), f"{name}[{at}].text") for at, part in enumerate(content))


def _tool_calls(item: Message, name: str) -> list[Message]:
    calls = as_list(item.pop("tool_calls", None) or [], f"{name}.tool_calls")
    if bare := from_json_text(item.pop("function_call", None)):
        calls = [{"type": "function", "function": call} for call in (bare if isinstance(bare, list) else [bare])]
    for at, call in enumerate(calls):
        function = call.get("function", call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise wrong_type(f"{name}.tool_calls[{at}]", function, "an object with name and arguments")
        as_text(function.get("name"), f"{name}.tool_calls[{at}].name")
    return calls


def function_of(call_or_tool: Message) -> Message:
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool
