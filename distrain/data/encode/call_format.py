"""How a chat template writes tool calls and their results, as rendering probe chats shows."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from distrain.data.encode.call_syntax import (
    ARGUMENTS,
    CALL_ID,
    NUMBER,
    TOOL,
    RawText,
    Reader,
    candidates,
    literal,
    loosely,
)
from distrain.data.encode.content import Message
from distrain.data.encode.template import MARK, OTHER_TEMPLATE, ChatTemplate, shared_start
from distrain.data.encode.text import TextEncoder, as_plain_text
from distrain.data.read.records import RowError
from distrain.errors import UserError

_ASKED = "QzXaskedXzQ"
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z")
_AFTER_ANY_TAGS = r"\A(?:\s*<[^<>\s]*>)*"
_PROBE_TYPES = {key: "string" if isinstance(value, str) else "integer" for key, value in ARGUMENTS.items()}


class CallFormat:
    """Parses an answer into a message with its calls, and gives the ids that bring their results back to the model."""

    def __init__(self, template: ChatTemplate, schemas: Sequence[Message]) -> None:
        """`schemas` are the tools', in OpenAI's form."""
        self.template, self.schemas, self.tokenizer = template, list(schemas), template.tokenizer
        self._encoder = TextEncoder(self.tokenizer)
        self._special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._types = {each["function"]["name"]: _types_of(each["function"]) for each in schemas} | {TOOL: _PROBE_TYPES}
        try:
            self._find_markup()
            if MARK not in self._text_after([{"role": "tool", "name": TOOL, "content": MARK}]):
                raise RowError(f"the chat template does not render the results of tools; {OTHER_TEMPLATE}")
        except RowError as error:
            raise UserError(f"rollout.tools: {error}.") from None

    def _find_markup(self) -> None:
        template = self.template
        self._question = [*template.question[:-1], {"role": "user", "content": _ASKED}]
        self._prompt = template.render(self._question, self.schemas, prompt=True).rpartition(_ASKED)[2]
        self._before_text = self._written({"role": "assistant", "content": MARK}).partition(MARK)[0].strip()
        if TOOL not in (written := self._written(self._calls([TOOL]))):
            raise RowError(f"the chat template does not render tool calls; {OTHER_TEMPLATE}")
        written, self.stop, _ = template.split_at_stop(written, is_call=True)
        written = written.removesuffix(self.stop)
        start, self._read, end = self._probe_call_in(written)
        self._first = re.compile(loosely(written[:start]).removeprefix(r"\s*") or _AFTER_ANY_TAGS)
        self._closing = re.compile(loosely(written[end:]))
        self._end_of_calls = re.compile(loosely(written[written.rindex(str(NUMBER)) :]))
        self._next: re.Pattern[str] | None = None  # some templates take one call in a message
        with suppress(RowError):
            second = self._written(self._calls([TOOL, TOOL]))[end:]
            self._next = re.compile(loosely(second[: self._probe_call_in(second)[0]]))

    def _probe_call_in(self, written: str) -> tuple[int, Reader, int]:
        for start, read in candidates(written):
            with suppress(ValueError):
                name, arguments, end = read(written, start)
                if (name, self._typed(name, arguments)) == (TOOL, ARGUMENTS):
                    return start, read, end
        raise RowError(f"the chat template writes tool calls in a form that cannot be read back; {OTHER_TEMPLATE}")

    def _calls(self, names: Sequence[str]) -> Message:
        arguments = json.dumps(ARGUMENTS) if self.template.takes_text_arguments else ARGUMENTS
        calls = [
            {"id": _call_id(number), "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, name in enumerate(names)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _written(self, message: Message) -> str:
        """What the model would write of an answer, after any empty block of reasoning."""
        rendered = self.template.try_render([*self._question, message], self.schemas).rpartition(_ASKED)[2]
        written = rendered.removeprefix(_UNFINISHED_TAG.sub("", shared_start(rendered, self._prompt)))
        closing = self.template.reasoning.closing.strip() if self.template.reasoning else ""
        is_empty_block = closing and not any(mark in written.partition(closing)[0] for mark in (TOOL, MARK))
        return re.sub(r"QzX\d{6}", CALL_ID, written.partition(closing)[2] if is_empty_block else written)

    def parse(self, ids: Sequence[int], before: Sequence[int]) -> Message:
        """`ids` are an answer's, without its stop token, and follow `before`. A call that is malformed stays text."""
        reasoning, text = self._split_reasoning(self._decode(ids), self._decode(before[-32:]))
        calls: list[Message] = []
        said: list[str] = []
        start = 0
        while (first := self._first.search(text, start)) and (self._next or not calls):
            try:
                found, end = self._calls_from(text, first.end())
            except (ValueError, TypeError, RecursionError):
                break
            calls, said, start = calls + found, [*said, text[start : first.start()]], end
        content = "".join([*said, text[start:]])
        content = (
            content.partition(self._before_text)[2] if self._before_text and self._before_text in content else content
        )
        message = {"role": "assistant", "content": self._without_special_tokens(content).strip()}
        return (
            message | ({"reasoning_content": reasoning} if reasoning else {}) | ({"tool_calls": calls} if calls else {})
        )

    def _split_reasoning(self, text: str, before: str) -> tuple[str, str]:
        """What a model writes while it reasons is no call."""
        form = self.template.reasoning
        if not form or not form.closing.strip():
            return "", text
        opening = form.opening.strip()
        starts = tuple(filter(None, (opening, form.closing.strip())))
        if not form.is_open_after(before) and not text.lstrip().startswith(starts):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(opening).partition(form.closing.strip())
        return reasoning.strip(), answer

    def _calls_from(self, text: str, start: int) -> tuple[list[Message], int]:
        calls = []
        while True:
            name, arguments, start = self._read(text, start)
            function = {"name": name, "arguments": self._typed(name, arguments)}
            # Plain JSON values in valid text, as they are logged.
            calls.append(
                {"type": "function", "function": json.loads(json.dumps(function, ensure_ascii=False).encode())}
            )
            if self._next and (between := self._next.match(text, start)) and self._is_call(text, between.end()):
                start = between.end()
            elif closing := self._closing.match(text, start):
                return calls, closing.end()
            else:
                raise ValueError("the call is not closed")

    def _is_call(self, text: str, start: int) -> bool:
        with suppress(ValueError):
            return bool(self._read(text, start))
        return False

    def _typed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        types = self._types.get(name, {})
        return {
            key: _value(each.text, types.get(key)) if isinstance(each, RawText) else each
            for key, each in arguments.items()
        }

    def ids_after(self, results: Sequence[Message], stop: int) -> list[int]:
        """From the stop token that the model wrote after its calls, up to its next turn. Results stay plain text."""
        text, written = self._text_after(results), self._decode([stop])
        ends_turn = "" if self.template.next_turn_opener(True) else self.template.stop  # any stop token stands for it
        for token in filter(None, (written, ends_turn)):
            if text.lstrip().startswith(token):
                return self._encoder.encode(text.lstrip().removeprefix(token), before=token)
        return self._encoder.encode(text, before=written)

    def _text_after(self, results: Sequence[Message]) -> str:
        """Cut from a chat in which probe calls stand for the model's."""
        plain = [{key: as_plain_text(text, self._special) for key, text in each.items()} for each in results]
        messages = [each | {"tool_call_id": _call_id(number)} for number, each in enumerate(plain)]
        chat = [*self._question, self._calls([each["name"] for each in plain]), *messages]
        rendered = self.template.render(chat, self.schemas, prompt=True).partition(_ASKED)[2]
        ends = [found.end() for found in self._end_of_calls.finditer(rendered)]
        return rendered[ends[min(len(ends), len(results)) - 1] :] if ends else ""

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _without_special_tokens(self, text: str) -> str:
        for token in self._special:
            text = text.replace(token, "")
        return text


def _call_id(number: int) -> str:
    """Some templates want nine letters or digits."""
    return f"QzX{number:06}"


def _types_of(function: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each.get("type") for key, each in function.get("parameters", {}).get("properties", {}).items()}


def _value(text: str, kind: Any) -> Any:
    """`kind` is the argument's type in its JSON schema."""
    if kind != "string":
        with suppress(ValueError):
            return literal(text)
    return text
