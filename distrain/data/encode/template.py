"""A chat template, and what trying it out tells: how it closes an answer, and what it leaves out."""

import json
import os
from functools import cached_property
from typing import Any, NamedTuple

from distrain.data.encode.messages import Chat, Message, function_of
from distrain.data.encode.values import from_json_text
from distrain.data.read.records import RowError

_MARK = "QzXprobeXzQ"
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": _MARK}
_OTHER_TEMPLATE = "set data.chat_template to one that does, such as chatml"


class Turn(NamedTuple):
    prompt: str  # all that inference sends
    answer: str  # what the model is to write, up to and with its stop token
    stop: str
    tail: str  # what the template writes after that


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self._rendered_roles = {"assistant"}

    def render(self, messages: list[Message], tools: list[Message] | None = None, *, prompt: bool = False) -> str:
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
                "Mend the chat, or set data.chat_template"
            ) from None

    def prepare(self, chat: Chat) -> None:
        """Put the messages in the form that this template takes, and refuse what it would drop in silence."""
        for message in chat.messages:
            if message["role"] == "assistant":
                message["content"] = message["content"].removesuffix(self.stop or self.tokenizer.eos_token or "")
            for function in map(function_of, message.get("tool_calls", ())):
                if isinstance(function.get("arguments"), str) and not self._keeps_text_arguments:
                    function["arguments"] = from_json_text(function["arguments"])
        for at, message in enumerate(chat.messages):
            if message["role"] not in self._rendered_roles:
                self._check_role_is_rendered(chat, at)

    def turn(self, chat: Chat, at: int) -> Turn:
        message = chat.messages[at]
        prompt = self.render(chat.messages[:at], chat.tools, prompt=True)
        whole = self.render(chat.messages[: at + 1], chat.tools)
        written = whole[len(prompt) :] if whole.startswith(prompt) else self._written_alone(message, prompt)
        self.check_tools_are_rendered(chat.tools, prompt, [message], written)
        return Turn(prompt, *self.split_at_stop(written))

    def check_tools_are_rendered(self, tools: Any, prompt: str, messages: list[Message], written: str) -> None:
        if tools and not _is_named(function_of(tools[0]), prompt):
            raise RowError(f"the chat template does not render 'tools'. Remove the field, or {_OTHER_TEMPLATE}")
        for message in messages:
            if not all(_is_named(function_of(call), written) for call in message.get("tool_calls", ())):
                raise RowError(f"the chat template does not render 'tool_calls'. Remove them, or {_OTHER_TEMPLATE}")

    def split_at_stop(self, written: str) -> tuple[str, str, str]:
        """The answer with its stop token, that token, and the rest."""
        if self.stop and self.stop in written:
            body, stop, tail = written.rpartition(self.stop)
            return body + stop, stop, tail
        body = written.rstrip()
        if self.stop and (other := next((token for token in self._special if body.endswith(token)), None)):
            return body, other, written[len(body) :]  # a tool call may have a stop token of its own
        if self.tokenizer.eos_token is None:
            raise RowError(
                "nothing would end an answer: the template writes no stop token. Set model.special_tokens.eos"
            )
        blank = self._closing[len(self._closing.rstrip()) :]
        return written.removesuffix(blank) + self.tokenizer.eos_token, self.tokenizer.eos_token, ""

    @cached_property
    def stop(self) -> str | None:
        """The token that ends a turn, if the template writes one."""
        try:
            going_on = self.render([*self._question, _ANSWER, _QUESTION]).partition(_MARK)[2]
        except RowError:
            going_on = ""
        # Some templates add EOS after the last turn only; what ends every turn comes first.
        for closing in (shared_start(self._closing, going_on), self._closing):
            found = sorted((token for token in self._added if token in closing), key=closing.index)
            if self.tokenizer.eos_token in found:
                return self.tokenizer.eos_token
            if found:
                return next((token for token in found if token in self._special), found[-1])
        return None

    @cached_property
    def _question(self) -> list[Message]:
        """The shortest chat that the template takes."""
        try:
            self.render([_QUESTION])
        except RowError:
            return [{"role": "system", "content": "Be helpful."}, _QUESTION]
        return [_QUESTION]

    @cached_property
    def _closing(self) -> str:
        _, mark, closing = self.render([*self._question, _ANSWER]).partition(_MARK)
        if not mark:
            raise RowError(f"the chat template does not render the assistant's answers; {_OTHER_TEMPLATE}")
        return closing

    @cached_property
    def _added(self) -> list[str]:
        return sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)

    @cached_property
    def _special(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    def _written_alone(self, message: Message, real_prompt: str) -> str:
        """The answer, where the template renders its prompt differently once there is an answer."""
        prompt, whole = self.render(self._question, prompt=True), self.render([*self._question, message])
        if whole.startswith(prompt):  # as where the system text moves to the last question
            return whole[len(prompt) :]
        # The prompt has more than a stored turn does, such as an opening <think>.
        header = self.render([*self._question, _ANSWER]).partition(_MARK)[0]
        extra = prompt[len(shared_start(prompt, header)) :]
        content = message["content"]
        answer = content.removeprefix(extra if content.startswith(extra) else extra.strip())
        opens_again = bool(extra.strip()) and answer.lstrip().startswith(extra.split()[0])  # a second <think>
        has_more = any(message.get(key) for key in ("tool_calls", "reasoning_content", "reasoning", "thinking"))
        if opens_again or has_more or not real_prompt.endswith(extra):
            raise RowError(
                f"an answer, as the chat template renders it, cannot follow the template's own prompt, which ends in "
                f"{real_prompt[-40:]!r}. Check data.chat_template_kwargs (such as enable_thinking) against the data"
            )
        return answer + self._closing

    def _check_role_is_rendered(self, chat: Chat, at: int) -> None:
        role = chat.messages[at]["role"]
        marked = [*chat.messages[:at], {**chat.messages[at], "content": _MARK}, *chat.messages[at + 1 :]]
        end = next((later for later in range(at, len(marked)) if marked[later]["role"] == "assistant"), len(marked))
        if _MARK not in self.render(marked[:end], chat.tools, prompt=True):
            raise RowError(
                f"the chat template does not render messages of role {role!r}. Remove them, or {_OTHER_TEMPLATE}"
            )
        self._rendered_roles.add(role)

    @cached_property
    def _keeps_text_arguments(self) -> bool:
        """OpenAI's files hold arguments as JSON text. Most templates want an object, and would quote text again."""
        arguments = json.dumps({_MARK: 1})
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return arguments in self.render([*self._question, answer])
        except RowError:
            return False


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are not paths


def _is_named(function: Message, text: str) -> bool:
    name = str(function.get("name", ""))
    return name in text or json.dumps(name) in text
