"""Prompts to generate from: text, or any rows that training reads, in the format that a model was trained on."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from distrain.data.cache import Cache
from distrain.data.encode import messages
from distrain.data.encode.chats import Renderers
from distrain.data.encode.content import Message
from distrain.data.encode.findings import Findings
from distrain.data.encode.image_marks import RecordImages, as_shown
from distrain.data.encode.images import NO_PROCESSOR, ImageEncoder, ReadImage
from distrain.data.encode.layouts import read_row
from distrain.data.encode.prompts import PLAIN_FORMATS, PromptFormat, after_system, first_fitting, formatted
from distrain.data.encode.text import TextEncoder
from distrain.data.encode.token_ids import SpecialIds, ids_and_labels
from distrain.data.encode.unused import account_for_fields
from distrain.data.encode.values import Values, as_list
from distrain.data.images.processing import ImageProcessing
from distrain.data.read.fields import CHAT_FIELDS, FieldNames, fold, pandas_layout
from distrain.data.read.formats import read_records
from distrain.data.read.in_memory import plain_rows, plain_value
from distrain.data.read.records import DataFile, Passage, Record, RowError
from distrain.data.read.sources import find_source
from distrain.data.read.suspect_fields import MEDIA_CAUSE
from distrain.data.row import IGNORE_INDEX, RowImage
from distrain.errors import UserError
from distrain.recipe import DataConfig, Recipe, Source
from distrain.recipe.given_rows import is_data_frame

log = logging.getLogger(__name__)

_ANSWERS = ("completion", "output", "chosen", "response", "solution", "answer", "targets", "output_text")
_HELP = "A prompt is in messages, prompt, instruction or text, or in a field that the run's columns or formats name"


@dataclass(frozen=True)
class Prompt:
    """One prompt: its text or last user message, the ids that training would put before its answer, and that answer."""

    text: str
    ids: list[int]
    expected: str | None = None
    images: tuple[RowImage, ...] = ()

    @cached_property
    def image_column(self) -> dict[str, list[str]]:
        """What a row of these ids needs beside them."""
        return {"images": [image.file.as_value() for image in self.images]} if self.images else {}


class PromptNames(FieldNames):
    """The shapes that training reads, with or without an answer. A shape is the name of the prompt's field."""

    def _possible_shapes(self) -> list[tuple[str, tuple[str, ...]]]:
        names = ["input_ids", *CHAT_FIELDS, "prompt", "instruction", "input", *sorted(self.format_fields - {*_ANSWERS})]
        mapped_first = sorted([*names, "text", "chosen"], key=lambda name: name not in self.columns or name in _ANSWERS)
        return [(name, (name,)) for name in mapped_first if name != "system"]

    def refusal_cause(self, field: str, value: Any) -> str | None:
        """Nothing is learned, so labels and weights do not matter."""
        return cause if (cause := super().refusal_cause(field, value)) == MEDIA_CAUSE else None

    def no_shape(self, record: Any) -> RowError:
        return RowError(f"the fields ({', '.join(record)}) hold no prompt. {_HELP}")


class _Columns:
    """The `columns` and `ignore` of a run's sources, and the columns that `generate` was given."""

    def __init__(self, fields: list[str], data: DataConfig | None, given: Mapping[str, str]) -> None:
        sources = [*data.train, *(data.eval or ())] if data else []
        self.fields, self.given = fields, {fold(ours): fold(theirs) for ours, theirs in given.items()}
        self.of_run = [(fold(ours), fold(theirs)) for source in sources for ours, theirs in source.columns.items()]
        self.readable = PromptNames({}, [*fields, *(theirs for _, theirs in self.of_run), *self.given.values()])
        self.ignore = {fold(name) for source in sources for name in source.ignore} - self.readable.format_fields
        if unknown := [ours for ours in self.given if not self.readable.uses(ours)]:
            raise UserError(
                f"--columns names {unknown[0]!r}, which no prompt reads. Write ours=theirs: prompt=question."
            )

    def names_in(self, row: dict[str, Any]) -> PromptNames:
        present = set(map(fold, row))
        if missing := [theirs for theirs in self.given.values() if theirs not in present]:
            raise RowError(f"--columns names the field {missing[0]!r}, but the fields are {', '.join(row)}")
        present -= set(self.given.values())
        fitting = {ours: theirs for ours, theirs in self.of_run if theirs in present and self.readable.uses(ours)}
        return PromptNames(fitting | self.given, self.fields, self.ignore)


class PromptEncoder:
    """Makes prompts for one model. `style` is its `Corpus.prompt_style`; `system` is for prompts that have none."""

    def __init__(
        self,
        tokenizer: Any,
        style: dict[str, Any],
        system: str | None = None,
        *,
        images: ImageProcessing | None = None,
        image_refusal: str = NO_PROCESSOR,
    ) -> None:
        self._images = ImageEncoder(images, image_refusal)
        self.tokenizer, self.style, self.system = tokenizer, style, system
        self.formats = [PromptFormat(text) for text in style.get("formats", ())]
        self._encoder = TextEncoder(tokenizer)
        self._renderers = Renderers(tokenizer, style.get("template_kwargs", {}))
        self._fields = [*_ANSWERS, *(name for form in self.formats for name in form.fields)]

    def encode(self, prompt: Any) -> Prompt:
        """`prompt` is text, a list of messages, or a row."""
        row = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        try:
            values = read_row(row, Findings(PromptNames({}, self._fields)))
            encoded = self._of_row(values)
            for name in row.keys() - values.taken:  # media that would be left out
                values.findings.check(name, row[name])
            return encoded
        except RowError as error:
            raise UserError(f"Cannot make the prompt: {error}.") from None

    def samples(self, recipe: Recipe) -> list[Prompt]:
        """Those of `log.samples`."""
        if file := recipe.log.samples_file:
            return self.read(file, recipe.data)
        samples = recipe.log.samples
        return self.encode_all([samples] if isinstance(samples, str) else samples, recipe.data)

    def encode_all(self, prompts: Any, data: DataConfig | None) -> list[Prompt]:
        """`prompts` is a list of what `encode` takes, a table of rows, or one prompt. `data` is as in `read`."""
        columns, encoded = _Columns(self._fields, data, {}), []
        for number, prompt in enumerate(_listed(prompts), 1):
            try:
                row = prompt if isinstance(prompt, dict) else {"prompt": prompt}
                encoded.append(prompt if isinstance(prompt, Prompt) else self._of_whole_row(row, columns))
            except RowError as error:
                raise UserError(f"Cannot make prompt {number}: {error}.") from None
        return encoded

    def read(self, path: str, data: DataConfig | None, columns: Mapping[str, str] | None = None) -> list[Prompt]:
        """`data` is that of the model's run. Its `columns` apply to rows that have those fields, as does `ignore`.

        `columns` come before the run's, and every row must have them.
        """
        names = _Columns(self._fields, data, columns or {})
        found = find_source(Source(path=path), "eval", 0, Cache(data.cache_dir if data else None))
        prompts = []
        for file in found.files:
            for number, row in _rows_in(file, names.readable):
                try:
                    prompts.append(self._of_whole_row(row, names, file.folder))
                except RowError as error:
                    raise file.error(number, pandas_layout(row) or str(error)) from None
        if not prompts:
            raise UserError(f"{path} holds no prompt. Write one on each line.")
        for warning in found.warnings:
            log.warning(f"{found.label}: {warning}")
        return prompts

    def _of_whole_row(self, row: dict[str, Any], columns: "_Columns", folder: str = "") -> Prompt:
        """It refuses fields that the model should see, and that would not reach the prompt."""
        values = read_row(row, Findings(columns.names_in(row), RecordImages(folder)))
        prompt = self._of_row(values)
        account_for_fields(values, is_learned=False)
        return prompt

    def _of_row(self, values: Values) -> Prompt:
        if self.system and not values.values.get("system"):
            values.values["system"], values.theirs["system"] = self.system, messages.SYSTEM_FLAG
        name = values.shape
        if name == "input_ids":
            return self._of_ids(values)
        expected = next((_answer_text(values, answer) for answer in _ANSWERS if answer in values.values), None)
        is_chat = name in CHAT_FIELDS or messages.holds_messages(values.values[name])
        if name == "chosen" and not is_chat:
            raise RowError(f"it is not clear where the prompt in this pair ends. {_HELP}")
        if self.style.get("kind") == "chat" and not is_chat and self._is_rendered(values):
            return self._of_text(values.text(name), values, expected)
        if is_chat or self.style.get("kind") == "chat":
            return self._of_chat(messages.prompt_chat(values, name), values, expected)
        return self._of_text(self._as_text(values), values, expected)

    def _of_text(self, text: str, values: Values, expected: str | None) -> Prompt:
        text, images = self._images.in_prompt(text, values)
        ids = self._encoder.opened(self._encoder.encode(text))
        return self._prompt(values.text(values.shape), ids, expected, images)

    def _prompt(self, text: str, ids: list[int], expected: str | None, images: Sequence[ReadImage]) -> Prompt:
        return Prompt(text, ids, expected, self._images.placed(np.array(ids), images) if images else ())

    def _is_rendered(self, values: Values) -> bool:
        """As in training, a `prompt` of text that is already in the template's format does not get it twice."""
        return values.shape == "prompt" and self._renderers.of({}).template.has_rendered(values.text("prompt"))

    def _as_text(self, values: Values) -> str:
        text = values.text(values.shape)
        formats = self.formats or (PLAIN_FORMATS if values.shape in ("instruction", "input") else [])
        fields = {name: values.text(name) for form in formats for name in form.fields}
        if form := first_fitting(formats, fields):
            text, values.is_formatted = form.fill(fields), bool(self.formats)
        elif formats:
            text = formatted(formats, text)
        # A format of the user's has the row's system prompt only where it names that field.
        is_plain = {form.text for form in formats} <= {form.text for form in PLAIN_FORMATS}
        is_asked_for = values.theirs.get("system") == messages.SYSTEM_FLAG and not (form and "system" in form.fields)
        return after_system(values, text) if is_plain or is_asked_for else text

    def _of_chat(self, chat: messages.Chat, values: Values, expected: str | None) -> Prompt:
        if chat.messages and chat.messages[-1]["role"] == "assistant":
            expected = _said(chat.messages.pop())
        text = next((message["content"] for message in reversed(chat.messages) if message["role"] == "user"), "")
        turns, images = self._renderers.of(chat.variables), self._images.in_chat(chat, values)
        turns.prepare(chat)
        rendered = turns.template.render(chat.messages, chat.tools, prompt=True)
        turns.check_prompt(chat, len(chat.messages), rendered)
        if images:
            self._images.require_rendered(chat, turns.template)
        (rendered,), _ = self._images.expanded([rendered], images)
        return self._prompt(as_shown(text), self._encoder.encode(rendered), expected, images)

    def _of_ids(self, values: Values) -> Prompt:
        """The last run of learned tokens is the answer."""
        ids, labels = ids_and_labels(values, SpecialIds.of(self.tokenizer))
        is_learned = labels != IGNORE_INDEX
        starts = np.flatnonzero(is_learned[1:] & ~is_learned[:-1]) + 1
        cut = starts[-1] if len(starts) and starts[-1] > 1 else len(ids)
        expected = self.tokenizer.decode(ids[cut:][is_learned[cut:]], skip_special_tokens=True)
        images = self._images.in_ids(ids[:cut], values)
        return Prompt(self.tokenizer.decode(ids[:cut]), ids[:cut].tolist(), expected or None, images)


def _listed(prompts: Any) -> list[Any]:
    if is_data_frame(prompts):
        return list(plain_rows(prompts, "prompts"))
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts is a {type(prompts).__name__}. Give a list of texts, chats or rows.")
    listed = list(map(plain_value, [prompts] if isinstance(prompts, str | Mapping) else prompts))
    if any(type(each[0] if each and isinstance(each, list) else each) is int for each in listed):
        raise UserError('A prompt is text, messages or a row. Give token ids as a row: {"input_ids": [...]}.')
    is_one_chat = listed and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in listed)
    return [listed] if is_one_chat else listed


def _answer_text(values: Values, name: str) -> str:
    """An answer is only shown, so it may be of any type."""
    answer = values.take(name)
    listed = messages.listed_answer(answer)
    if not messages.holds_messages(listed if isinstance(listed, str) else json.dumps(listed, default=str)):
        return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
    chat = messages.Chat(values.findings)
    chat.extend(as_list(listed, name), name)
    return _said(chat.messages[-1])


def _said(message: Message) -> str:
    calls = message.get("tool_calls")
    return message["content"] or (json.dumps(calls, ensure_ascii=False) if calls else "")


def prompt_records(file: DataFile, raw: IO[bytes], names: FieldNames) -> Iterator[Record]:
    """As `read_records`, but a text file has a prompt on each line."""
    unfinished = ""
    for record in read_records(file, raw, names):
        if not isinstance(record.content, Passage):
            yield record
            continue
        *lines, unfinished = (unfinished + record.content.text + ("\n" if record.content.last else "")).split("\n")
        yield from (
            Record(at, {"prompt": line}, len(line)) for at, line in enumerate(lines, record.number) if line.strip()
        )


def _rows_in(file: DataFile, names: FieldNames) -> Iterator[tuple[int, Any]]:
    with file.open() as raw:
        for record in prompt_records(file, raw, names):
            if record.fault:
                raise file.error(record.number, record.fault)
            yield record.number, record.content
