"""One record of any shape as examples: token ids, or for a chat, text that is tokenized later."""

import copy
import itertools
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrain.data.encode import messages, pairs
from distrain.data.encode.chats import RenderedChat, Renderers, Span, render_chat
from distrain.data.encode.findings import Findings, Tally
from distrain.data.encode.prompts import PLAIN_FORMATS, PromptFormat, after_system, first_fitting
from distrain.data.encode.template import shared_start
from distrain.data.encode.text import TextEncoder
from distrain.data.encode.token_ids import ids_and_labels
from distrain.data.encode.values import Values
from distrain.data.read.fields import PAIR_FIELDS
from distrain.data.read.records import Passage, RowError
from distrain.data.row import IGNORE_INDEX
from distrain.recipe import DataConfig

_TEXT_FIELDS = {"text": ["text"], "completion": ["completion"], "instruction": ["output"]}


@dataclass
class TokenizedExample:
    """One example; or, without labels, some running text."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    document_ends: list[int] = field(default_factory=list)


Draft = list[TokenizedExample] | RenderedChat  # what one record becomes; a chat is tokenized later


@dataclass
class Encoded:
    """The result of one batch of records."""

    pieces: list[tuple[int, int, TokenizedExample]] = field(default_factory=list)  # with their file and line
    counts: Counter[str] = field(default_factory=Counter)  # of things worth saying
    styles: Counter[str] = field(default_factory=Counter)  # rows by the way that their prompt was made
    stops: Counter[str] = field(default_factory=Counter)  # rows by the token that closes their answers
    tally: Tally = field(default_factory=Tally)


class ExampleMaker:
    """Turns one record into examples, by its shape."""

    def __init__(self, tokenizer: Any, data: DataConfig, max_length: int) -> None:
        self.tokenizer, self.learn, self.max_length = tokenizer, data.learn, max_length
        self.formats = [PromptFormat(text) for text in data.prompt_format or ()]
        self._renderers = Renderers(tokenizer, data.chat_template_kwargs)
        if tokenizer is not None:
            self.text = TextEncoder(tokenizer)
            self.eos = tokenizer.eos_token_id
            self.eos_text = tokenizer.eos_token

    def draft(self, record: dict[str, Any], findings: Findings, out: Encoded) -> Draft:
        names = findings.names
        values = Values(copy.deepcopy(record) if names.is_released else record, findings)
        for ours in names.columns.keys() & values.theirs.keys():
            out.counts[f"column {ours}"] += 1
        draft: Draft
        if values.shape == "ids":
            out.styles["ids"] += 1
            draft = _learnable([TokenizedExample(*ids_and_labels(values))], out)
        elif values.shape == "text":
            draft = self.document(Passage(values.text("text")), out, split_at_eos=False)
        elif values.shape == "pair":
            draft = self._pair(values, out)
        elif chat := self._as_chat(values):
            values.account()  # a field that is refused explains more than the template's error
            return self._rendered(chat, out)
        else:
            answer = "output" if values.shape == "instruction" or "completion" not in values.values else "completion"
            draft = _learnable([self._completion(self._prompt(values, out), values.text(answer), out)], out)
        if any(map(messages.holds_messages, map(values.values.get, _TEXT_FIELDS.get(values.shape, ())))):
            findings.warn("hold a list of messages where text belongs, which is learned as text. See columns")
        values.account()
        return draft

    def _need_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise RowError("this is text, but the model has no tokenizer. Set model.tokenizer to a folder or hub name")

    def document(self, passage: Passage, out: Encoded, *, split_at_eos: bool) -> list[TokenizedExample]:
        self._need_tokenizer()
        if not passage.text and not passage.before:
            out.counts["empty"] += 1
            return []
        ids = self.text.encode(passage.text, passage.before)
        if not passage.before:
            ids = self.text.opened(ids)
            out.styles["text"] += 1
        if passage.last:
            ids = self._ended(ids)
        array = np.array(ids, dtype=np.int32)
        ends = [len(ids)] if passage.last else []
        if split_at_eos and self.eos_text and self.eos_text in passage.text:
            opening = 0 if passage.before else len(self.text.opening)
            ends = (np.flatnonzero(array[opening:] == self.eos) + opening + 1).tolist()
        return [TokenizedExample(array, document_ends=ends)]

    def _as_chat(self, values: Values) -> messages.Chat | None:
        self._need_tokenizer()
        if values.shape == "chat":
            return messages.conversation(values)
        if values.shape == "completion":
            prompt = values.values["prompt"]
            is_chat = isinstance(prompt, list) if values.names.is_released else messages.holds_messages(prompt)
            return messages.prompt_and_completion(values) if is_chat else None
        if values.shape != "instruction" or self.formats:
            return None
        if not values.names.is_released:
            _need_instruction(values)
        return messages.instruction_chat(values) if self.tokenizer.chat_template else None

    def _pair(self, values: Values, out: Encoded) -> Draft:
        """Two examples, the chosen answer's first; or none."""
        self._need_tokenizer()
        asked, is_chat = pairs.prompt_field(values), pairs.has_messages(values)
        if is_instruction := asked in ("instruction", "input"):
            _need_instruction(values)
        noticed = [Encoded(), Encoded()]  # apart, as what holds for both answers counts once
        draft: Draft
        if is_chat or (is_instruction and not self.formats and self.tokenizer.chat_template):
            chosen, rejected = map(self._rendered, pairs.both_chats(values), noticed)
            if len(chosen.rows) > 1 or len(rejected.rows) > 1:
                raise RowError(
                    "an answer of the pair has several turns, and the chat template rewrites the earlier ones, so "
                    "they make no single row. Set data.learn=last_answer, or set data.chat_template"
                )
            draft = RenderedChat(chosen.rows + rejected.rows if chosen.rows and rejected.rows else [], [])
        else:
            draft = self._text_pair(values, asked, noticed)
            if not all(map(_has_target, draft)):
                draft = _learnable([], out)
        out.counts += noticed[0].counts | noticed[1].counts
        out.styles += noticed[0].styles | noticed[1].styles
        out.stops += noticed[0].stops | noticed[1].stops
        return draft

    def _text_pair(self, values: Values, asked: str | None, noticed: list[Encoded]) -> list[TokenizedExample]:
        texts = [values.text(side) for side in PAIR_FIELDS]
        if asked or self.formats:
            values.shape = {"prompt": "completion", None: "formatted"}.get(asked, "instruction")
            prompt = self._prompt(values, noticed[0])
            if prompt.strip() and all(text.startswith(prompt) for text in texts):
                values.findings.warn("have answers that repeat the prompt. If they are whole texts, ignore that field")
            return [self._completion(prompt, text, out) for text, out in zip(texts, noticed, strict=True)]
        pairs.refuse_unread_prompt(values)
        # The common start is found in the ids, so that it never ends within a token.
        both = [self._ended(self.text.opened(self.text.encode(after_system(values, text)))) for text in texts]
        start = len(os.path.commonprefix([ids[:-1] for ids in both]))  # noqa: RUF071 - these are not paths
        if start <= len(self.text.opening) or not shared_start(*texts):
            raise pairs.no_prompt()
        noticed[0].styles["completion"] = noticed[0].stops[self.eos_text] = 1
        return [_example([(ids[:start], False), (ids[start:], True)]) for ids in both]

    def _ended(self, ids: list[int]) -> list[int]:
        if self.eos is None:
            raise RowError(
                'the tokenizer has no EOS token to end this with. Set model.special_tokens.eos, such as "</s>"'
            )
        return ids if ids[-1:] == [self.eos] else [*ids, self.eos]

    def _prompt(self, values: Values, out: Encoded) -> str:
        if values.shape != "completion" and values.items("history"):
            raise RowError("field 'history' needs a chat template. Set data.chat_template, and no data.prompt_format")
        formats = self.formats or (PLAIN_FORMATS if values.shape == "instruction" else [])
        present = {name for form in formats for name in form.fields if name in values.theirs}
        fields = {name: values.text(name, take=False) for name in present}
        form = first_fitting(formats, fields)
        if form is None and len(formats) == 1 and all(name in fields for name in formats[0].fields):
            form = formats[0]  # with nothing to choose from, a field may be empty
        if form is not None:
            out.styles[f"format:{form.text}"] += 1
            prompt = form.fill({name: values.text(name) for name in form.fields})
            return prompt if self.formats else after_system(values, prompt)
        if values.shape == "completion":
            out.styles["completion"] += 1
            return values.text("prompt") if values.names.is_released else after_system(values, values.text("prompt"))
        shortest = min(formats, key=lambda form: len(form.fields))
        lacking = [name for name in shortest.fields if not fields.get(name, "").strip()]
        raise RowError(
            f"field {lacking[0]!r} is missing or empty, so no prompt format fits. "
            "Fill it in, or add a format without it to data.prompt_format"
        )

    def _completion(self, prompt: str, completion: str, out: Encoded) -> TokenizedExample:
        asked = self.text.opened(self.text.encode(prompt))
        answer = self._ended(self.text.encode(completion, prompt))
        out.stops[self.eos_text] += 1
        out.counts["empty answer"] += not completion
        out.counts["empty prompt"] += not prompt
        out.counts["prompt ends in a space"] += prompt.endswith(" ")
        return _example([(asked, self.learn == "all"), (answer, True)])

    def _rendered(self, chat: messages.Chat, out: Encoded) -> RenderedChat:
        turns = self._renderers.of(chat)
        rendered = render_chat(chat, turns, self.text, self.learn, self.max_length)
        out.styles["chat"] += 1
        out.stops.update(rendered.stops)
        out.counts["several rows"] += len(rendered.rows) > 1
        out.counts["cut messages"] += rendered.cut_messages
        out.counts["no stop in template"] += bool(rendered.rows) and turns.template.stop is None
        silent = {message["role"] for message in chat.messages if not (message["content"] or "tool_calls" in message)}
        out.counts["empty answer"] += "assistant" in silent
        out.counts["empty prompt"] += "user" in silent
        return rendered

    def tokenized(self, draft: Draft, out: Encoded) -> list[TokenizedExample]:
        return _learnable(map(self._spans, draft.rows), out) if isinstance(draft, RenderedChat) else draft

    def _spans(self, spans: list[Span]) -> TokenizedExample:
        spans = [span for span in spans if span.text]
        encoded = self.text.encode_in_turn([span.text for span in spans])
        return _example([(ids, span.learned) for ids, span in zip(encoded, spans, strict=True)])


def _need_instruction(values: Values) -> None:
    is_null = "instruction" in values.theirs and "instruction" not in values.values
    if is_null or not (values.text("instruction") + values.text("input")).strip():
        name = values.theirs.get("instruction", "instruction")
        raise RowError(
            f"field {name!r} is null, missing or empty, so the row asks nothing. Fill it in, or remove the row"
        )


def _has_target(example: TokenizedExample) -> bool:
    return example.labels is not None and bool((example.labels != IGNORE_INDEX).any())


def _learnable(examples: Iterable[TokenizedExample], out: Encoded) -> list[TokenizedExample]:
    """Those of one record's examples that have a target."""
    kept = list(filter(_has_target, examples))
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
