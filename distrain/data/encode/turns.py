"""One answer of a chat as the model would generate it, checked against what the record says."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from distrain.data.encode.content import Message
from distrain.data.encode.findings import CONTEXT, LEARNED, UNUSED
from distrain.data.encode.image_marks import IMAGE
from distrain.data.encode.messages import Chat
from distrain.data.encode.reasoning import USUAL_TAGS, spelled_out, without_gap
from distrain.data.encode.template import MARK, OTHER_TEMPLATE, ChatTemplate, shared_start
from distrain.data.encode.text import as_plain_text, without_final
from distrain.data.encode.tools import function_of
from distrain.data.encode.values import as_text, from_json_text, wrong_type
from distrain.data.read.fields import REASONING_FIELDS, is_blank
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import SAID_IN_MESSAGE

_LINKS = ("role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_LINKS = ("id", "call_id", "index", "type", "function", "name")
_NOT_LETTERS = re.compile(r"\\[nrtbf]|[\W_]")
_MARKUP_LENGTH = 24  # a shorter question may be part of the template's own markup by chance
_WRAPPED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_PART_OF_THE_ANSWER = (
    "is part of the answer, but the chat template does not render it. "
    "Store text in content, reasoning in reasoning_content and calls in tool_calls"
)


class Turn(NamedTuple):
    """One answer, with the text around it."""

    prompt: str  # all that inference sends
    answer: str  # what the model is to write, up to and with its stop token
    stop: str
    tail: str  # what the template writes after that


class Answer(NamedTuple):
    """What the assistant says in one message, however the record stored it."""

    message: Message  # without the reasoning
    reasoning: str
    reasoning_field: str


class TurnRenderer:
    """Renders the answers of chats with one template, and refuses whatever the template would lose."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._is_rendered: dict[tuple[str, str, bool], bool] = {}  # by role, field, and whether the message is first

    def prepare(self, chat: Chat) -> dict[int, Answer]:
        """Puts the messages in the form that the template takes. Returns the assistant's, by their index."""
        if chat.tools and self._are_tools_in_system_message(chat):
            chat.tools = None
        said = {}
        for at, message in enumerate(chat.messages):
            if message["role"] == "tool" and "<tool_response>" in self.template.source:
                message["content"] = _without_outer_tags(message["content"])
            if message["role"] == "assistant":
                said[at] = self._prepare_answer(chat, at)
                if at - 1 in said:
                    _check_answers_in_a_row(chat, at, said[at - 1])
        for at, message in enumerate(chat.messages):
            if message["role"] == "developer" and not self._renders(chat, at, "content"):
                message["role"] = "system"
            if message["role"] != "assistant" and not self._renders(chat, at, "content"):
                self.template.render(chat.messages[: at + 1], chat.tools, prompt=True)  # its own error says more
                raise _not_rendered(chat, at)
            if len(message) > 2:
                self._account_for_other_fields(chat, at)
        return said

    def _are_tools_in_system_message(self, chat: Chat) -> bool:
        """Hermes' rows list them there too, and so must a row whose template lists none."""
        system = chat.messages[0]["content"] if chat.messages and chat.messages[0]["role"] == "system" else ""
        if not system or not all(str(function_of(tool).get("name", "")) in system for tool in chat.tools or ()):
            return False
        return "<tools>" in system or not self.template.lists_tools

    def _prepare_answer(self, chat: Chat, at: int) -> Answer:
        template, message, place = self.template, chat.messages[at], chat.places[at]
        # A stop token within an answer would teach the model to stop there.
        message["content"] = as_plain_text(without_final(message["content"], template.stops), template.stops)
        if "tool_calls" in message:
            if template.ignores_calls and (template.lists_tools or not chat.tools):  # else the tools are refused
                cause = f"is lost: the chat template does not render 'tool_calls'. Either {OTHER_TEMPLATE}"
                chat.findings.refuse(chat.field_name(at, "tool_calls"), cause)
            message["tool_calls"] = [self._standard_call(chat, at, n) for n in range(len(message["tool_calls"]))]
        stored = {
            key: as_text(message.pop(key), f"{place}.{key}").strip() for key in REASONING_FIELDS if key in message
        }
        if template.reasoning:
            stored = {key: template.reasoning.unwrapped(text, f"{place}.{key}") for key, text in stored.items()}
            stored["content"], message["content"] = template.reasoning.split(message["content"], place)
        keys = [key for key, text in stored.items() if text]
        if not keys:
            return Answer(message, "", "")
        if len({stored[key] for key in keys}) > 1:
            raise RowError(f"field {place!r} has one reasoning in {keys[0]!r} and another in {keys[-1]!r}. Keep one")
        reasoning, field = as_plain_text(stored[keys[0]], template.stops), chat.field_name(at, keys[0])
        if not template.reasoning:
            message["content"] = spelled_out(reasoning, message["content"])
            chat.findings.add(LEARNED, field)
            return Answer(message, "", "")
        message["content"] = without_gap(message["content"])
        chat.messages[at] = template.reasoning.store(message, reasoning)
        return Answer(message, reasoning, field)

    def _standard_call(self, chat: Chat, at: int, number: int) -> Message:
        call, place = chat.messages[at]["tool_calls"][number], f"{chat.places[at]}.tool_calls[{number}]"
        function = function_of(call)
        key = next((key for key in _ARGUMENTS if function.get(key)), "arguments")
        for other, value in (call | function).items():
            if other not in _CALL_LINKS and (other != key or other not in function):
                if value and isinstance(from_json_text(value), dict) and function.keys().isdisjoint(_ARGUMENTS):
                    raise RowError(f"field {place!r} has no arguments, but has {other!r}. Rename that to arguments")
                chat.findings.unused(chat.field_name(at, f"tool_calls.{other}"), value)
        arguments = from_json_text(function.get(key) or {})
        if not isinstance(arguments, dict):
            raise wrong_type(f"{place}.{key}", arguments, "an object, or an object as valid JSON text")
        text = as_text(json.dumps(arguments, ensure_ascii=False, default=str), f"{place}.{key}")
        for stop in (stop for stop in self.template.stops if stop in text):
            raise RowError(f"field '{place}.{key}' has the stop token {stop}, which would end the call. Remove it")
        arguments = text if self.template.takes_text_arguments else json.loads(text)
        rest = {name: value for name, value in call.items() if name not in ("name", key)}
        return rest | {"type": "function", "function": {"name": str(function["name"]), "arguments": arguments}}

    def _account_for_other_fields(self, chat: Chat, at: int) -> None:
        message = chat.messages[at]
        for key in (key for key, value in message.items() if not is_blank(value)):
            if key == "tool_call_id" or (key == "name" and message["role"] == "tool"):  # they link a result to its call
                chat.findings.add(CONTEXT, chat.field_name(at, key))
            elif key not in ("role", "content") and not (key in _LINKS and message["role"] == "assistant"):
                if self._renders(chat, at, key):
                    chat.findings.add(LEARNED if message["role"] == "assistant" else CONTEXT, chat.field_name(at, key))
                    continue
                is_said = SAID_IN_MESSAGE.fullmatch(key) and (key != "channel" or message[key] == "analysis")
                if is_said and message[key] and message["role"] == "assistant":
                    chat.findings.refuse(chat.field_name(at, key), _PART_OF_THE_ANSWER)
                chat.findings.unused(chat.field_name(at, key), message[key])

    def _renders(self, chat: Chat, at: int, key: str) -> bool:
        """Whether a field of a message changes the rendering. It is tried once for each role."""
        message = chat.messages[at]
        kind = (message["role"], key, at == 0)
        if kind not in self._is_rendered:
            roles = (later for later in range(at, len(chat.messages)) if chat.messages[later]["role"] == "assistant")
            end = max(at + 1, next(roles, len(chat.messages)))

            def rendered(changed: Message) -> str:
                messages = [*chat.messages[:at], changed, *chat.messages[at + 1 : end]]
                return self.template.try_render(messages, chat.tools, prompt=message["role"] != "assistant")

            if key == "content":
                changed = rendered(message | {key: MARK})
                is_rendered = MARK in changed
            else:
                changed = rendered(message)
                is_rendered = changed != rendered({other: message[other] for other in message.keys() - {key}})
            if not changed:  # the template fails on this chat, which says nothing about the next
                return False
            self._is_rendered[kind] = is_rendered
        return self._is_rendered[kind]

    def turn(self, chat: Chat, at: int, said: Answer) -> Turn:
        template = self.template
        prompt = template.render(chat.messages[:at], chat.tools, prompt=True)
        if said.reasoning and template.reasoning and template.reasoning.is_closed_after(prompt):
            switch = re.search(r"\b(enable_thinking|thinking)\b", template.source)
            raise RowError(
                f"field {chat.places[at]!r} has reasoning, but the chat template's prompt rules that out: it ends in "
                f"{prompt[-30:]!r}. Set data.chat_template_kwargs.{switch[0] if switch else 'enable_thinking'}=true, "
                "or remove the reasoning"
            )
        written = self._continuation(prompt, template.render(chat.messages[: at + 1], chat.tools), said)
        if written is None:
            written = self._rendered_alone(chat.messages[at], prompt, said)
        turn = Turn(prompt, *template.split_at_stop(written, "tool_calls" in said.message))
        self.check_prompt(chat, at, prompt)
        self.check_answer(chat, at, said, turn.answer)
        _check_reasoning_comes_first(chat, at, said, turn.answer)
        asked = chat.messages[at - 1]["content"].strip()
        if len(asked) > _MARKUP_LENGTH and asked in turn.answer and not _shows(" ".join(_leaves(said[:2])), asked):
            raise RowError(f"the chat template repeats {chat.places[at - 1]!r} in the answer. Set data.chat_template")
        return turn

    def _continuation(self, prompt: str, whole: str, said: Answer) -> str | None:
        """What `whole` adds to the prompt, if that is something which the model could generate."""
        if not whole.startswith(prompt):
            return None
        written, reasoning = whole[len(prompt) :], self.template.reasoning
        return written if not reasoning or reasoning.is_complete(prompt, written, said.reasoning) else None

    def _rendered_alone(self, message: Message, prompt: str, said: Answer) -> str:
        """The answer, where the template renders a finished turn differently from how the model generates one."""
        template, reasoning = self.template, self.template.reasoning
        short_prompt = template.render(template.question, prompt=True)
        ends_alike = not reasoning or all(
            is_so(prompt) == is_so(short_prompt) for is_so in (reasoning.is_open_after, reasoning.is_closed_after)
        )
        written = self._continuation(short_prompt, template.render([*template.question, message]), said)
        if ends_alike and written is not None:  # as where the system prompt moves to the last question
            return written
        whole = template.render([*template.question, said.message])
        if reasoning and (body := reasoning.without_empty_block(template.header, whole)) is not None:
            return reasoning.lead(prompt, said.reasoning) + body
        prefill = short_prompt[len(shared_start(short_prompt, template.header)) :]
        if whole.startswith(template.header) and prompt.endswith(prefill):
            body = whole[len(template.header) :]
            return body.removeprefix(prefill if body.startswith(prefill) else prefill.strip())
        raise RowError(
            "an answer, as the chat template renders it, cannot follow the template's own prompt, which ends in "
            f"{prompt[-40:]!r}. Check data.chat_template_kwargs, or set data.chat_template"
        )

    def check_prompt(self, chat: Chat, at: int, prompt: str) -> None:
        """The tools, and the messages since the last answer, must have reached the prompt of the answer `at`."""
        for earlier in reversed(range(at)):
            if chat.messages[earlier]["role"] == "assistant":
                break
            if not _shows(prompt, chat.messages[earlier]["content"]):
                raise _not_rendered(chat, earlier)
        names = (str(function_of(tool).get("name", "")) for tool in chat.tools or ())
        if chat.tools and not (self.template.lists_tools and all(_shows(prompt, name) for name in names)):
            raise RowError(
                f"the chat template does not render {chat.tools_field!r}, so the prompt would not show the tools. "
                f"Describe them in a system message, add the field to the source's ignore, or {OTHER_TEMPLATE}"
            )

    def check_answer(self, chat: Chat, at: int, said: Answer, written: str) -> None:
        functions = [call["function"] for call in said.message.get("tool_calls", ())]
        names = [function["name"] for function in functions]
        for function in functions:
            times = max(written.count(text) for text in (function["name"], json.dumps(function["name"])[1:-1]))
            arguments = _leaves(from_json_text(function["arguments"]))
            if times < names.count(function["name"]) or not all(_shows(written, text) for text in arguments):
                hint = " (some take only one in a message)" if len(functions) > 1 else ""
                raise RowError(
                    f"field {chat.places[at]!r}: the chat template does not render 'tool_calls' in full{hint}. "
                    f"Remove the row, or {OTHER_TEMPLATE}"
                )
        if functions:
            chat.findings.add(LEARNED, chat.field_name(at, "tool_calls"))
        if not _shows(written, said.message["content"]):
            if not functions:
                raise RowError(f"the chat template changes the text of {chat.places[at]!r}. Set data.chat_template")
            cause = "has text or reasoning beside a tool call, which the chat template drops. Set data.chat_template"
            _leave_out(chat, chat.field_name(at, "content"), cause)
        if said.reasoning and not _shows(written, said.reasoning):  # only where all turns share one rendering
            cause = "has reasoning, which the chat template drops from a finished chat. Set data.learn=answers"
            _leave_out(chat, said.reasoning_field, cause)
        elif said.reasoning and not said.reasoning_field.endswith(".content"):
            chat.findings.add(LEARNED, said.reasoning_field)


def _check_answers_in_a_row(chat: Chat, at: int, earlier: Answer) -> None:
    """Answers that could not be joined are two turns, and the first ends in a stop token."""
    if earlier.reasoning and not earlier.message["content"] and "tool_calls" not in earlier.message:
        raise RowError(
            f"field {chat.places[at - 1]!r} has only reasoning, so the model would learn to stop before it answers. "
            f"Join it with {chat.places[at]!r}"
        )


def _check_reasoning_comes_first(chat: Chat, at: int, said: Answer, written: str) -> None:
    """Reasoning that is part of the content would follow the call, under a template that writes calls first."""
    if "tool_calls" not in said.message or not said.message["content"].startswith(USUAL_TAGS[0]):
        return
    if said.message["tool_calls"][0]["function"]["name"] in written.partition(USUAL_TAGS[0])[0]:
        raise RowError(
            f"field {chat.places[at]!r} has reasoning, which the chat template would put after its tool call. "
            "Add the reasoning's field to the source's ignore, or set data.chat_template"
        )


def _leave_out(chat: Chat, field: str, cause: str) -> None:
    chat.findings.refuse(field, cause)
    chat.findings.add(UNUSED, field)


def _without_outer_tags(result: str) -> str:
    """Hermes' rows have the tags that the template writes around a result. Those between several results stay."""
    wrapped = _WRAPPED_RESULT.fullmatch(result)
    return wrapped[1] if wrapped else result


def _shows(rendered: str, text: str) -> bool:
    """Whether `text` is in `rendered`. A template may trim, quote or escape it."""
    if text.strip() in rendered:
        return True
    if IMAGE in text:
        return all(_shows(rendered, piece) for piece in text.split(IMAGE))
    return json.dumps(text)[1:-1] in rendered or _NOT_LETTERS.sub("", text) in _NOT_LETTERS.sub("", rendered)


def _leaves(value: Any) -> Iterator[str]:
    """The keys, strings and whole numbers in a JSON value. Templates spell the other values in their own ways."""
    if isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _not_rendered(chat: Chat, at: int) -> RowError:
    return RowError(
        f"the chat template does not render {chat.places[at]!r}, a message of role {chat.messages[at]['role']!r}. "
        f"Remove it, or {OTHER_TEMPLATE}"
    )
