"""Prompts to generate from: text, or any rows that training reads, in the format that a model was trained on."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrain.data.cache import Cache
from distrain.data.encode import messages
from distrain.data.encode.findings import Findings
from distrain.data.encode.prompts import PLAIN_FORMATS, PromptFormat, first_fitting, formatted
from distrain.data.encode.template import ChatTemplate
from distrain.data.encode.text import TextEncoder
from distrain.data.encode.token_ids import ids_and_labels
from distrain.data.encode.turns import TurnRenderer
from distrain.data.encode.values import Values
from distrain.data.read.fields import ANSWER_FIELDS, CHAT_FIELDS, FieldNames, fold
from distrain.data.read.formats import read_records
from distrain.data.read.records import DataFile, Passage, RowError
from distrain.data.read.sources import find_source
from distrain.data.row import IGNORE_INDEX
from distrain.errors import UserError
from distrain.recipe import DataConfig, Source

_ANSWERS = (*ANSWER_FIELDS, "chosen")
_HELP = "A prompt is in messages, prompt, instruction or text, or in a field that the run's columns or formats name"


@dataclass(frozen=True)
class Prompt:
    """One prompt: its text or last user message, the ids that training would put before its answer, and that answer."""

    text: str
    ids: list[int]
    expected: str | None = None


class _PromptNames(FieldNames):
    """The shapes that training reads, with or without an answer. Nothing is learned, so no field is refused."""

    def _possible_shapes(self) -> list[tuple[str, tuple[str, ...]]]:
        names = ["input_ids", *CHAT_FIELDS, "prompt", "instruction", "input", *sorted(self.format_fields - {*_ANSWERS})]
        return [(name, (name,)) for name in [*names, "text", "chosen"]]

    def objection(self, field: str, value: Any) -> None:
        return None

    def no_shape(self, record: Any) -> RowError:
        return RowError(f"the fields ({', '.join(record)}) hold no prompt. {_HELP}")


class PromptEncoder:
    """Makes prompts for one model. `style` is its `Corpus.prompt_style`; `system` is for prompts that have none."""

    def __init__(self, tokenizer: Any, style: dict[str, Any], system: str | None = None) -> None:
        self.tokenizer, self.style, self.system = tokenizer, style, system
        self.formats = [PromptFormat(text) for text in style.get("formats", ())]
        self._encoder = TextEncoder(tokenizer)
        self._renderers: dict[str, TurnRenderer] = {}
        self._fields = [*_ANSWERS, *(name for form in self.formats for name in form.fields)]

    def encode(self, prompt: Any) -> Prompt:
        """`prompt` is text, a list of messages, or a row."""
        try:
            return self._of_row(prompt if isinstance(prompt, dict) else {"prompt": prompt})
        except RowError as error:
            raise UserError(f"Cannot make the prompt: {error}.") from None

    def read(self, path: str, data: DataConfig | None) -> list[Prompt]:
        """`data` is that of the model's run, whose `columns` apply to a file that has those fields."""
        sources = [*data.train, *(data.eval or ())] if data else []
        columns = [(fold(ours), fold(theirs)) for source in sources for ours, theirs in source.columns.items()]
        names, prompts = _PromptNames({}, [*self._fields, *(theirs for _, theirs in columns)]), []
        for file in find_source(Source(path=path), "eval", 0, Cache(data.cache_dir if data else None)).files:
            for number, row in _rows_in(file, names):
                ours = {theirs: ours for ours, theirs in columns if ours not in map(fold, row)}
                try:
                    prompts.append(self._of_row(row | {ours[fold(k)]: v for k, v in row.items() if fold(k) in ours}))
                except RowError as error:
                    raise file.error(number, str(error)) from None
        if not prompts:
            raise UserError(f"{path} holds no prompt. Write one on each line.")
        return prompts

    def _of_row(self, row: dict[str, Any]) -> Prompt:
        values = Values(row, Findings(_PromptNames({}, self._fields)))
        if self.system and not values.text("system"):
            values.values["system"], values.theirs["system"] = self.system, "--system"
        if values.shape == "input_ids":
            return self._of_ids(values)
        expected = next((_answer_text(values, name) for name in _ANSWERS if name in values.values), None)
        if chat := self._as_chat(values):
            return self._of_chat(chat, expected)
        text = values.text(values.shape)
        formats = self.formats or [
            PromptFormat(form) for form in PLAIN_FORMATS if values.shape in ("instruction", "input")
        ]
        fields = {name: values.text(name) for form in formats for name in form.fields}
        form = first_fitting(formats, fields)
        whole = form.fill(fields) if form else formatted(formats, text) if formats else text
        whole = "\n\n".join(filter(None, (values.text("system"), whole)))
        return Prompt(text, self._encoder.opened(self._encoder.encode(whole)), expected)

    def _as_chat(self, values: Values) -> messages.Chat | None:
        name = values.shape
        if name in CHAT_FIELDS or messages.holds_messages(values.values[name]):
            return messages.chat_of(values, name)
        if name == "chosen":
            raise RowError(f"it is not clear where the prompt in this pair ends. {_HELP}")
        if self.style.get("kind") != "chat":
            return None
        if name in ("instruction", "input"):
            return messages.instruction_prompt(values)
        chat = messages.chat_of(values, None)
        chat.add("user", values.text(name), name)
        return chat

    def _of_chat(self, chat: messages.Chat, expected: str | None) -> Prompt:
        if chat.messages and chat.messages[-1]["role"] == "assistant":
            last = chat.messages.pop()
            expected = last["content"] or json.dumps(last.get("tool_calls", ""), ensure_ascii=False)
        variables = self.style.get("template_kwargs", {}) | chat.variables
        turns = self._renderers.setdefault(repr(variables), TurnRenderer(ChatTemplate(self.tokenizer, variables)))
        text = next((message["content"] for message in reversed(chat.messages) if message["role"] == "user"), "")
        turns.prepare(chat)
        return Prompt(
            text, self._encoder.encode(turns.template.render(chat.messages, chat.tools, prompt=True)), expected
        )

    def _of_ids(self, values: Values) -> Prompt:
        """The last run of learned tokens is the answer."""
        ids, labels = ids_and_labels(values)
        is_learned = labels != IGNORE_INDEX
        starts = np.flatnonzero(is_learned[1:] & ~is_learned[:-1]) + 1
        cut = starts[-1] if len(starts) and starts[-1] > 1 else len(ids)
        expected = self.tokenizer.decode(ids[cut:][is_learned[cut:]], skip_special_tokens=True)
        return Prompt(self.tokenizer.decode(ids[:cut]), ids[:cut].tolist(), expected or None)


def _answer_text(values: Values, name: str) -> str:
    if not messages.holds_messages(value := values.values[name]):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    chat = messages.Chat(values.findings)
    chat.extend(values.items(name), name)
    return chat.messages[-1]["content"] if chat.messages else ""


def _rows_in(file: DataFile, names: FieldNames) -> Iterator[tuple[int, dict[str, Any]]]:
    with file.path.open("rb") as raw:
        records = list(read_records(file, raw, names))
    passages: Sequence[str] = [record.content.text for record in records if isinstance(record.content, Passage)]
    lines = enumerate("".join(passages).split("\n"), 1)
    yield from ((number, {"prompt": line}) for number, line in lines if line.strip())
    yield from ((record.number, record.content) for record in records if isinstance(record.content, dict))
