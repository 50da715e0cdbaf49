"""A batch of records to arrays of ids and labels. This is the work that tokenising processes do."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrain.data.encode import messages
from distrain.data.encode.chats import RenderedChat, Span, render_chat
from distrain.data.encode.prompts import PLAIN_FORMATS, PromptFormat, first_fitting
from distrain.data.encode.template import ChatTemplate
from distrain.data.encode.text import TextEncoder
from distrain.data.encode.values import Values, as_text
from distrain.data.read.fields import FieldNames
from distrain.data.read.records import DataFile, Passage, Record, RowError
from distrain.data.row import IGNORE_INDEX
from distrain.recipe import DataConfig

Located = tuple[int, DataFile, Record]  # the first is the file's place in its part


@dataclass
class TokenizedExample:
    """One example; or, without labels, some running text."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    document_ends: list[int] = field(default_factory=list)


@dataclass
class Encoded:
    pieces: list[tuple[int, int, TokenizedExample]] = field(default_factory=list)  # with their file and line
    counts: Counter[str] = field(default_factory=Counter)  # of things worth saying
    styles: Counter[str] = field(default_factory=Counter)  # rows by the way that their prompt was made
    stops: Counter[str] = field(default_factory=Counter)  # rows by the token that closes their answers


def format_fields(data: DataConfig) -> list[str]:
    return [name for text in data.prompt_format or () for name in PromptFormat(text).fields]


class RecordEncoder:
    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self.tokenizer, self.learn = tokenizer, data.learn
        self.formats = [PromptFormat(text) for text in data.prompt_format or ()]
        self.plain_formats = [PromptFormat(text) for text in PLAIN_FORMATS]
        self.unknown: int | None = None
        if tokenizer is not None:
            self.text = TextEncoder(tokenizer)
            self.template = ChatTemplate(tokenizer, data.chat_template_kwargs)
            self.eos = tokenizer.eos_token_id
            self.eos_text = tokenizer.eos_token
            in_other_use = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
            self.unknown = None if tokenizer.unk_token in in_other_use else tokenizer.unk_token_id

    def encode(self, batch: list[Located], names: FieldNames) -> Encoded:
        out = Encoded()
        drafts = []
        for _, file, record in batch:
            try:
                drafts.append(self._draft(record.content, names, out))
            except RowError as error:
                raise file.error(record.number, str(error)) from None
        # Chats are tokenised once all are rendered: taking turns, Jinja and the tokenizer evict each other's caches.
        for (file_index, _, record), draft in zip(batch, drafts, strict=True):
            pieces = _learnable(map(self._spans, draft.rows), out) if isinstance(draft, RenderedChat) else draft
            out.pieces += [(file_index, record.number, piece) for piece in pieces]
        if self.unknown is not None and not out.styles["ids"]:
            out.counts["unknown"] += sum(int((piece.ids == self.unknown).sum()) for _, _, piece in out.pieces)
        return out

    def _draft(
        self, content: dict[str, Any] | Passage, names: FieldNames, out: Encoded
    ) -> list[TokenizedExample] | RenderedChat:
        if isinstance(content, Passage):
            self._need_tokenizer()
            return self._document(content, out, split_at_eos=True)
        values = Values(content, names)
        for ours in names.columns.keys() & values.theirs.keys():
            out.counts[f"column {ours}"] += 1
        if values.shape == "ids":
            out.styles["ids"] += 1
            return _learnable([_ready_made(values)], out)
        self._need_tokenizer()
        if values.shape == "text":
            return self._document(Passage(values.text("text")), out, split_at_eos=False)
        if chat := self._as_chat(values, names):
            return self._rendered(chat, out)
        answer = "output" if values.shape == "instruction" or "completion" not in values.values else "completion"
        return _learnable([self._completion(self._prompt(values, out), values.text(answer), out)], out)

    def _need_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise RowError("this is text, but the model has no tokenizer. Set model.tokenizer to a folder or hub name")

    def _end_token(self) -> int:
        if self.eos is None:
            raise RowError(
                'the tokenizer has no EOS token to end this with. Set model.special_tokens.eos, such as "</s>"'
            )
        return self.eos

    def _document(self, passage: Passage, out: Encoded, *, split_at_eos: bool) -> list[TokenizedExample]:
        if not passage.text and not passage.before:
            out.counts["empty"] += 1
            return []
        ids = self.text.encode(passage.text, passage.before)
        if not passage.before:
            ids = self.text.opened(ids)
            out.styles["text"] += 1
        if passage.last and ids[-1:] != [self._end_token()]:
            ids.append(self._end_token())
        array = np.array(ids, dtype=np.int32)
        ends = [len(ids)] if passage.last else []
        if split_at_eos and self.eos_text and self.eos_text in passage.text:
            opening = 0 if passage.before else len(self.text.opening)
            ends = (np.flatnonzero(array[opening:] == self.eos) + opening + 1).tolist()
        return [TokenizedExample(array, document_ends=ends)]

    def _as_chat(self, values: Values, names: FieldNames) -> messages.Chat | None:
        if values.shape == "chat":
            return messages.conversation(values, list(names.columns))
        if values.shape == "completion" and isinstance(values.values["prompt"], list):
            return messages.prompt_and_completion(values)
        if values.shape == "instruction" and not self.formats and self.tokenizer.chat_template:
            return messages.instruction_chat(values)
        return None

    def _prompt(self, values: Values, out: Encoded) -> str:
        if values.shape != "completion" and values.items("history"):
            raise RowError("field 'history' needs a chat template. Set data.chat_template, and no data.prompt_format")
        formats = self.formats or (self.plain_formats if values.shape == "instruction" else [])
        fields = {
            name: _format_value(values, name) for form in formats for name in form.fields if name in values.theirs
        }
        form = first_fitting(formats, fields)
        if form is None and len(formats) == 1 and all(name in fields for name in formats[0].fields):
            form = formats[0]  # with nothing to choose from, a field may be empty
        if form is not None:
            out.styles[f"format:{form.text}"] += 1
            system = "" if self.formats else values.text("system")
            return (system and f"{system}\n\n") + form.fill(fields)
        if values.shape == "completion":
            out.styles["completion"] += 1
            return values.text("prompt")
        shortest = min(formats, key=lambda form: len(form.fields))
        lacking = [name for name in shortest.fields if not fields.get(name, "").strip()]
        raise RowError(
            f"field {lacking[0]!r} is missing or empty, so no prompt format fits. "
            "Fill it in, or add a format without it to data.prompt_format"
        )

    def _completion(self, prompt: str, completion: str, out: Encoded) -> TokenizedExample:
        asked = self.text.opened(self.text.encode(prompt))
        answer = self.text.encode(completion, prompt)
        if answer[-1:] != [self._end_token()]:
            answer.append(self._end_token())
        out.stops[self.eos_text] += 1
        out.counts["empty answer"] += not completion
        out.counts["empty prompt"] += not prompt
        out.counts["prompt ends in a space"] += prompt.endswith(" ")
        return _example([(asked, self.learn == "all"), (answer, True)])

    def _rendered(self, chat: messages.Chat, out: Encoded) -> RenderedChat:
        rows, stops = rendered = render_chat(chat, self.template, self.text, self.learn)
        out.styles["chat"] += 1
        out.stops.update(stops)
        out.counts["several rows"] += len(rows) > 1
        out.counts["no stop in template"] += bool(rows) and self.template.stop is None
        out.counts["empty answer"] += any(
            message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
            for message in chat.messages
        )
        return rendered

    def _spans(self, spans: list[Span]) -> TokenizedExample:
        spans = [span for span in spans if span.text]
        encoded = self.text.encode_in_turn([span.text for span in spans])
        return _example([(ids, span.learned) for ids, span in zip(encoded, spans, strict=True)])


def _learnable(examples: Iterable[TokenizedExample], out: Encoded) -> list[TokenizedExample]:
    """Those of one record's examples that have a target."""
    kept = [piece for piece in examples if piece.labels is not None and (piece.labels != IGNORE_INDEX).any()]
    out.counts["nothing to learn"] += not kept
    return kept


def _example(parts: list[tuple[list[int], bool]]) -> TokenizedExample:
    ids = np.fromiter(itertools.chain.from_iterable(tokens for tokens, _ in parts), np.int32)
    labels, start = ids.copy(), 0
    for tokens, learned in parts:
        if not learned:
            labels[start : start + len(tokens)] = IGNORE_INDEX
        start += len(tokens)
    labels[:1] = IGNORE_INDEX
    return TokenizedExample(ids, labels)


def _format_value(values: Values, name: str) -> str:
    """A whole number has one spelling, so it may fill a field of the user's own."""
    value = values.values.get(name, "")
    is_own_number = type(value) is int and name not in ("instruction", "input", "prompt")
    return str(value) if is_own_number else as_text(value, values.theirs[name])


def _ready_made(values: Values) -> TokenizedExample:
    ids = values.integers("input_ids")
    given = {name: values.integers(name) for name in ("labels", "attention_mask") if name in values.values}
    for name, array in given.items():
        if len(array) != len(ids):
            raise RowError(
                f"field {values.theirs[name]!r} has {len(array)} values, but {values.theirs['input_ids']!r} has "
                f"{len(ids)}. Give one for each id, unshifted"
            )
    labels, mask = given.get("labels", ids), given.get("attention_mask", np.ones_like(ids))
    if ((mask != 0) & (mask != 1)).any():
        raise RowError(f"field {values.theirs['attention_mask']!r} must hold only 0 (padding) and 1. Correct it")
    ids, labels = ids[mask == 1], labels[mask == 1]
    if (ids < 0).any():
        raise RowError(f"field {values.theirs['input_ids']!r} has the id {ids.min()}, but ids start at 0. Correct it")
    if len(wrong := labels[(labels < 0) & (labels != IGNORE_INDEX)]):
        raise RowError(f"field {values.theirs['labels']!r} has {wrong[0]}. Use -100 for a token that is not learned")
    labels[:1] = IGNORE_INDEX
    return TokenizedExample(ids, labels)
