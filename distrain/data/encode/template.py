"""A chat template, and what rendering probe chats shows of it. No template is known by name."""

import json
import os
import re
from functools import cached_property
from typing import Any

from distrain.data.encode.content import Message
from distrain.data.encode.image_marks import IMAGE, as_parts
from distrain.data.encode.reasoning import ReasoningFormat, with_reasoning
from distrain.data.read.records import RowError

MARK = "QzXprobeXzQ"
OTHER_TEMPLATE = "set data.chat_template to one that does, such as chatml"
_THOUGHT = "QzXthoughtXzQ"
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": MARK}
_ARGUMENTS = {MARK: 1}
_SCHEMA = {"type": "object", "properties": {}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A probe", "parameters": _SCHEMA}}]
_RESULT = {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": "123456789"}


class ChatTemplate:
    """A tokenizer's chat template with one set of variables: it renders chats, and knows how an answer ends."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables

    def render(self, messages: list[Message], tools: list[Message] | None = None, *, prompt: bool = False) -> str:
        """Where the template knows no images, their marks pass through it as text."""
        return self._apply(list(map(self._as_taken, messages)), tools, prompt)

    def _as_taken(self, message: Message) -> Message:
        if IMAGE in message["content"] and self._renders_images:
            return message | {"content": as_parts(message["content"])}
        return _as_parts(message) if self._takes_only_parts else message

    def try_render(self, messages: list[Message], tools: list[Message] | None = None, *, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt=prompt)
        except RowError:
            return ""

    def _apply(self, messages: list[Message], tools: list[Message] | None, prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            raise RowError(
                "this is a chat, but the tokenizer has no chat template. "
                "Set data.chat_template to chatml, firefly or a .jinja file"
            )
        settings = {**self.variables, **({"tools": tools} if tools else {}), "add_generation_prompt": prompt}
        try:
            return self.tokenizer.apply_chat_template(messages, **settings, tokenize=False)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f"the chat template fails on this chat ({type(error).__name__}: {str(error)[:300]}). "
                "Fix the chat, or set data.chat_template"
            ) from None

    def split_at_stop(self, written: str, is_call: bool = False) -> tuple[str, str, str]:
        """The answer with its stop token, that token, and what the template writes after it."""
        if opener := self.next_turn_opener(is_call):
            return written.removesuffix(self.closing) + opener, opener.strip(), ""
        if self.stop and self.stop in written:
            tail = self.closing.partition(self.stop)[2]
            if written.endswith(self.stop + tail):
                return written.removesuffix(tail), self.stop, tail
            body, stop, tail = written.rpartition(self.stop)
            if not is_call or not tail.strip():
                return body + stop, stop, tail
        body = written.rstrip()
        if self.stop and (other := next((token for token in self._special if body.endswith(token)), None)):
            return body, other, written[len(body) :]  # a tool call may have a stop token of its own
        if self.tokenizer.eos_token is None:
            raise RowError(
                "nothing would end an answer: the template writes no stop token. Set model.special_tokens.eos"
            )
        blank = self.closing[len(self.closing.rstrip()) :]
        return written.removesuffix(blank) + self.tokenizer.eos_token, self.tokenizer.eos_token, ""

    @cached_property
    def stop(self) -> str | None:
        """The token that ends a turn, if the template has one."""
        if opener := self.next_turn_opener(False):
            return opener.strip()
        ends_thought = self.reasoning.closing if self.reasoning else ""
        # Some templates add EOS after the last turn only; what ends every turn comes first.
        for closing in (shared_start(self.closing, self._after_answer), self.closing):
            found = sorted((token for token in self._added if token in closing), key=closing.index)
            if self.tokenizer.eos_token in found:
                return self.tokenizer.eos_token
            if found := [token for token in found if token not in ends_thought] or found:
                return next((token for token in found if token in self._special), found[-1])
        return None

    @cached_property
    def stops(self) -> list[str]:
        """The tokens at which generation ends."""
        return [token for token in dict.fromkeys((self.stop, self.tokenizer.eos_token)) if token]

    def has_rendered(self, prompt: str) -> bool:
        """Whether a prompt of text is already in this template's format."""
        return bool(self._before_answer) and self._before_answer in prompt

    @cached_property
    def _before_answer(self) -> str:
        """What follows a user's message in a prompt, less any start of reasoning."""
        rendered = self.render([*self.question[:-1], {"role": "user", "content": MARK}], prompt=True)
        after = rendered.partition(MARK)[2]
        opening = self.reasoning.opening.strip() if self.reasoning else ""
        return (after.partition(opening)[0] if opening else after).strip()

    def next_turn_opener(self, is_call: bool) -> str:
        """Where a turn has no end marker, the model stops by writing the token that opens the next turn."""
        return self._openers[is_call] or self._openers[False]

    @cached_property
    def _openers(self) -> list[str]:
        if self.closing.strip():
            return ["", ""]
        asking = [*self.question, self._call]
        after_call = self.try_render([*asking, _RESULT], _TOOLS).removeprefix(self.try_render(asking, _TOOLS).rstrip())
        return [self._leading_token(self._after_answer), self._leading_token(after_call)]

    def _leading_token(self, text: str) -> str:
        token = next((token for token in self._added if text.lstrip().startswith(token)), None)
        return text[: text.index(token)] + token if token else ""

    @cached_property
    def question(self) -> list[Message]:
        """The shortest chat that the template takes."""
        return (
            [_QUESTION] if self.try_render([_QUESTION]) else [{"role": "system", "content": "Be helpful."}, _QUESTION]
        )

    @cached_property
    def header(self) -> str:
        """The rendering of `question` and an answer, up to the answer's text."""
        return self.render([*self.question, _ANSWER]).partition(MARK)[0]

    @cached_property
    def closing(self) -> str:
        """What follows the text of the last answer."""
        _, mark, closing = self.render([*self.question, _ANSWER]).partition(MARK)
        if not mark:
            raise RowError(f"the chat template does not render the assistant's answers; {OTHER_TEMPLATE}")
        return closing

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        """How this family of models writes its reasoning, if the template tells."""
        prompt = self.try_render(self.question, prompt=True)
        for answer in (_ANSWER, self._call):  # some templates keep reasoning only before a tool call
            before, mark, after = self.try_render([*self.question, with_reasoning(answer, _THOUGHT)]).partition(
                _THOUGHT
            )
            if mark:
                return ReasoningFormat.around(prompt, before, after.partition(MARK)[0])
        return ReasoningFormat.mentioned_in(self.source, self.header)

    @cached_property
    def source(self) -> str:
        template = self.tokenizer.chat_template or ""
        return re.sub(r"(?s)\{#.*?#\}", "", template if isinstance(template, str) else "".join(template.values()))

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Most templates take a call's arguments as an object. Some can only join JSON text to their own."""
        as_object = self.try_render([*self.question, _call(_ARGUMENTS)], _TOOLS)
        return (MARK not in as_object or repr(_ARGUMENTS) in as_object) and self.prints_text_arguments

    @cached_property
    def prints_text_arguments(self) -> bool:
        return json.dumps(_ARGUMENTS) in self.try_render([*self.question, _call(json.dumps(_ARGUMENTS))], _TOOLS)

    @cached_property
    def lists_tools(self) -> bool:
        """Some templates list them only in a system message that the chat has."""
        chats = (self.question, [{"role": "system", "content": "Be helpful."}, _QUESTION])
        return any("probe" in self.try_render(chat, _TOOLS, prompt=True) for chat in chats)

    @cached_property
    def ignores_calls(self) -> bool:
        without = self.try_render([*self.question, {"role": "assistant", "content": ""}], _TOOLS)
        return bool(without) and without == self.try_render([*self.question, self._call], _TOOLS)

    @cached_property
    def _call(self) -> Message:
        return _call(json.dumps(_ARGUMENTS) if self.takes_text_arguments else _ARGUMENTS)

    @cached_property
    def _after_answer(self) -> str:
        return self.try_render([*self.question, _ANSWER, _QUESTION]).partition(MARK)[2]

    @cached_property
    def _takes_only_parts(self) -> bool:
        """The templates of some vision models render nothing of a content that is a plain string."""

        def shows(message: Message) -> bool:
            try:
                return MARK in self._apply([message], None, True)
            except RowError:
                return False

        marked = {"role": "user", "content": MARK}
        return not shows(marked) and shows(_as_parts(marked))

    @cached_property
    def _renders_images(self) -> bool:
        def rendered(content: str) -> str:
            try:
                return self._apply([*self.question[:-1], _QUESTION | {"content": as_parts(content)}], None, True)
            except RowError:
                return ""

        with_image = rendered(IMAGE + MARK)
        return MARK in with_image and with_image != rendered(MARK) and not re.search("[\"']type[\"']", with_image)

    @cached_property
    def _added(self) -> list[str]:
        return sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)

    @cached_property
    def _special(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are not paths


def _call(arguments: object) -> Message:
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
