"""One record of any shape as examples: token ids, or for a chat, text that is tokenized later."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrain.data.encode import messages, pairs
from distrain.data.encode.chats import RenderedChat, Renderers, Span, render_chat
from distrain.data.encode.content import Message
from distrain.data.encode.findings import DOUBT, Findings, Tally
from distrain.data.encode.images import ImageEncoder, ReadImage
from distrain.data.encode.layouts import read_row
from distrain.data.encode.numbers import numbers_on
from distrain.data.encode.prompts import PromptFormat, after_system, text_prompt
from distrain.data.encode.reasoning import spelled_out
from distrain.data.encode.template import shared_start
from distrain.data.encode.text import TextEncoder, as_plain_text, without_final
from distrain.data.encode.token_ids import SpecialIds, read_token_ids
from distrain.data.encode.tools import function_of
from distrain.data.encode.unused import account_for_fields
from distrain.data.encode.values import Values
from distrain.data.groups import group_of_ids, group_of_shared_start, group_of_texts
from distrain.data.images.processing import ImageProcessing
from distrain.data.read.fields import PAIR_FIELDS, REASONING_FIELDS
from distrain.data.read.records import Passage, RowError
from distrain.data.row import IGNORE_INDEX, Fields, RowImage
from distrain.recipe import DataConfig

_SAID = ("tool_calls", "function_calls", "refusal", *REASONING_FIELDS)
_REPEATS_THE_PROMPT = (
    "have a completion that starts with its prompt, which would be learned twice. Remove it from the completion; "
    "or, if that is meant, set data.prompt_format='{prompt}'"
)


@dataclass
class TokenizedExample:
    """One example; or, without labels, some running text."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    document_ends: list[int] = field(default_factory=list)
    group: int | None = None  # the key of its group, from the record's texts; None: from the ids
    fields: Fields = field(default_factory=dict)  # as a `Row`'s
    images: tuple[RowImage, ...] = ()
    record: bytes = b""  # of a prompt to answer: its `packed_record`


Draft = list[TokenizedExample] | RenderedChat  # what one record becomes; a chat is tokenized later


@dataclass
class Encoded:
    """The result of one batch of records."""

    pieces: list[tuple[int, int, TokenizedExample]] = field(default_factory=list)  # with their file and line
    counts: Counter[str] = field(default_factory=Counter)  # of things worth saying
    styles: Counter[str] = field(default_factory=Counter)  # rows by the way that their prompt was made
    stops: Counter[str] = field(default_factory=Counter)  # rows by the token that closes their answers
    tally: Tally = field(default_factory=Tally)
    image_files: list[tuple[int, str, str]] = field(default_factory=list)  # as in an `ImageFileList`


class ExampleMaker:
    """Turns one record into examples, by its shape."""

    def __init__(self, tokenizer: Any, data: DataConfig, max_length: int, images: ImageProcessing | None) -> None:
        self.images = ImageEncoder(images)
        self.tokenizer, self.learn, self.max_length = tokenizer, data.learn, max_length
        self.style, self._special = data.prompt_style, SpecialIds.of(tokenizer)
        self.formats = [PromptFormat(text) for text in data.prompt_format or ()]
        self._renderers = Renderers(tokenizer, data.chat_template_kwargs)
        if tokenizer is not None:
            self.text = TextEncoder(tokenizer)
            self.eos = tokenizer.eos_token_id
            self.eos_text = tokenizer.eos_token
            self._stops = [self.eos_text] if self.eos_text else []

    def draft(self, record: dict[str, Any], findings: Findings, out: Encoded) -> tuple[Draft, Fields]:
        """Also returns the numbers on the record, which all its examples get."""
        values = read_row(record, findings)
        for ours in findings.names.columns.keys() & findings.names.renaming(tuple(record)).keys():
            out.counts[f"column {ours}"] += 1
        tokens = read_token_ids(values, self._special) if values.shape == "ids" else None
        numbers = numbers_on(values, tokens)
        draft: Draft
        if tokens:
            out.styles["ids"] += 1
            images = self.images.in_ids(tokens.ids, values)
            out.counts["with context"] += bool(np.count_nonzero(tokens.labels[1:] == IGNORE_INDEX))
            draft = _learnable([_with_images(TokenizedExample(tokens.ids, tokens.labels), images)], out)
        elif values.shape == "text":
            draft = self.document(Passage(_document_text(values)), out, split_at_eos=False)
        elif values.shape == "pair":
            draft = self._pair(values, out)
        elif chat := self._as_chat(values):
            read = self.images.in_chat(chat, values)
            account_for_fields(values)  # a field that is refused explains more than the template's error
            group = group_of_texts(_texts_of(chat.messages))
            return self._rendered(_without_empty_answers(chat, out), out, read)._replace(group=group), numbers
        else:
            draft = self._example_of_text(values, out)
        account_for_fields(values)
        return draft, numbers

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
            prompt, completion = values.values["prompt"], values.values["completion"]
            is_chat = messages.holds_messages(prompt) or messages.holds_answer(completion)
            if not is_chat and not self.formats:
                _note_repeated_prompt(values)
            return messages.prompt_and_completion(values) if is_chat or self._is_a_message(values) else None
        if values.shape != "instruction" or self.formats:
            return None
        _need_instruction(values)
        return messages.instruction_chat(values) if self._are_instructions_chats else None

    @property
    def _are_instructions_chats(self) -> bool:
        has_template = bool(self.tokenizer.chat_template) or self.style == "chat"
        return has_template and not self.formats and self.style != "format"

    def _is_a_message(self, values: Values) -> bool:
        """Whether the `prompt` of text goes through the chat template, which one in that format does not."""
        return self.style == "chat" and not self._is_rendered(values.text("prompt"))

    def _is_rendered(self, text: str) -> bool:
        return self._renderers.of({}).template.has_rendered(text)

    def _example_of_text(self, values: Values, out: Encoded) -> list[TokenizedExample]:
        field = "output" if values.shape == "instruction" or "completion" not in values.values else "completion"
        prompt, images = self.images.in_prompt(self._prompt(values, out), values)
        said = values.text(field)
        self.images.require_only_text(said, values.theirs.get(field, field), values)
        answer = spelled_out(reasoning, said) if (reasoning := values.reasoning()) else said
        if self._is_empty(answer, out):
            return []
        if not prompt.strip() and self.learn != "all":
            out.counts["empty prompt"] += 1
            return []
        group = group_of_texts([*self._asked_texts(values), said])
        return [self._completion(prompt, answer, out, group, images)]

    def _asked_texts(self, values: Values) -> list[str]:
        """The texts of a prompt without any format's, so that a later run in another format finds the same group."""
        names = {"completion": ["prompt"], "instruction": ["instruction", "input"]}.get(values.shape, [])
        if self.formats:
            names += sorted({name for form in self.formats for name in form.fields} - {"system", *names})
        return [str(values.values.get(name, "")) for name in ("system", *names)]

    def _is_empty(self, answer: str, out: Encoded) -> bool:
        """An empty answer would teach the model to stop at once."""
        is_empty = not without_final(answer, self._stops).strip()
        out.counts["empty answer"] += is_empty
        return is_empty

    def _pair(self, values: Values, out: Encoded) -> Draft:
        """Two examples, the chosen answer's first; or none."""
        self._need_tokenizer()
        asked, is_chat = pairs.prompt_field(values), pairs.has_messages(values)
        if is_instruction := asked in ("instruction", "input"):
            _need_instruction(values)
        if asked and not is_chat:
            pairs.drop_repeated_prompt(values, values.text(asked, take=False))
            is_chat = self._are_instructions_chats if is_instruction else self._is_a_message(values)
        elif not is_chat and self.style != "plain" and self._are_instructions_chats:
            is_chat = pairs.find_dialogue(values)
        noticed = [Encoded(), Encoded()]  # apart, as what holds for both answers counts once
        draft: Draft
        if is_chat:
            better, worse = pairs.both_chats(values)
            images = self._images_of_pair(better, worse, values)
            asked_messages = (m for at, m in enumerate(better.messages) if at in better.unlearned)
            group = group_of_texts(_texts_of(asked_messages))
            chosen, rejected = map(self._rendered, (_without_empty_answers(better, out), worse), noticed, [images] * 2)
            if len(chosen.rows) > 1 or len(rejected.rows) > 1:
                raise RowError(
                    "an answer of the pair has several turns, and the chat template rewrites the earlier ones, so "
                    "they make no single row. Set data.learn=last_answer, or set data.chat_template"
                )
            rows = chosen.rows + rejected.rows if chosen.rows and rejected.rows else []
            draft = RenderedChat(rows, [], group=group, images=images)
        else:
            draft = self._text_pair(values, asked, noticed)
            if not all(map(_has_target, draft)):
                draft = _learnable([], out)
        out.counts += noticed[0].counts | noticed[1].counts
        out.styles += noticed[0].styles | noticed[1].styles
        out.stops += noticed[0].stops | noticed[1].stops
        return draft

    def _images_of_pair(self, better: messages.Chat, worse: messages.Chat, values: Values) -> list[ReadImage]:
        images, others = (self.images.in_chat(chat, values) for chat in (better, worse))
        if [image.file.digest for image in images] != [image.file.digest for image in others]:
            raise RowError("the pair's two chats have different images. A pair is one prompt and two answers")
        return images

    def _text_pair(self, values: Values, asked: str | None, noticed: list[Encoded]) -> list[TokenizedExample]:
        if asked or self.formats:
            values.shape = {"prompt": "completion", None: "formatted"}.get(asked, "instruction")
            prompt = self._prompt(values, noticed[0])
            if prompt != values.values.get(asked or ""):
                pairs.drop_repeated_prompt(values, prompt)
            prompt, images = self.images.in_prompt(prompt, values)
            answers = [values.text(side) for side in PAIR_FIELDS]
            for side, answer in zip(PAIR_FIELDS, answers, strict=True):
                self.images.require_only_text(answer, values.theirs.get(side, side), values)
            if self._is_empty(answers[0], noticed[0]):
                return []
            group = group_of_texts(self._asked_texts(values))
            return [
                self._completion(prompt, text, out, group, images) for text, out in zip(answers, noticed, strict=True)
            ]
        pairs.refuse_unread_prompt(values)
        texts = [values.text(side) for side in PAIR_FIELDS]
        if self.style == "chat" and not all(map(self._is_rendered, texts)):
            raise RowError(
                "the pair is two whole texts, so there is no prompt to put in the chat template that the model was "
                "trained with. Add a prompt, or set data.prompt_style=plain"
            )
        # The common start is found in the ids, so that it never ends within a token.
        both = [self._ended(self.text.opened(self.text.encode(after_system(values, text)))) for text in texts]
        start = len(os.path.commonprefix([ids[:-1] for ids in both]))  # noqa: RUF071 - these are not paths
        if start <= len(self.text.opening) or not shared_start(*texts):
            raise pairs.no_prompt()
        noticed[0].styles[self._unformatted_style] = noticed[0].stops[self.eos_text] = 1
        group = group_of_shared_start(shared_start(*texts))
        return [_example([(ids[:start], False), (ids[start:], True)], group) for ids in both]

    def _ended(self, ids: list[int]) -> list[int]:
        if self.eos is None:
            raise RowError(
                'the tokenizer has no EOS token to end this with. Set model.special_tokens.eos, such as "</s>"'
            )
        return ids if ids[-1:] == [self.eos] else [*ids, self.eos]

    def _prompt(self, values: Values, out: Encoded) -> str:
        prompt, form = text_prompt(values, self.formats, always_formatted=self.style == "format")
        out.styles[f"format:{form.text}" if form else self._unformatted_style] += 1
        return prompt

    @property
    def _unformatted_style(self) -> str:
        """Under the chat style, a prompt is left as it is only if the template has already rendered it."""
        return "chat" if self.style == "chat" else "completion"

    def _completion(
        self, prompt: str, completion: str, out: Encoded, group: int, images: Sequence[ReadImage]
    ) -> TokenizedExample:
        # A stop token within an answer would teach the model to stop there.
        completion = as_plain_text(without_final(completion, self._stops), self._stops)
        asked, answer = self.text.encode_in_turn([prompt, completion])
        out.stops[self.eos_text] += 1
        out.counts["prompt ends in a space"] += prompt.endswith(" ")
        example = _example([(self.text.opened(asked), self.learn == "all"), (self._ended(answer), True)], group)
        return _with_images(example, self.images.placed(example.ids, images))

    def _rendered(self, chat: messages.Chat, out: Encoded, images: Sequence[ReadImage]) -> RenderedChat:
        turns = self._renderers.of(chat.variables)
        rendered = render_chat(chat, turns, self.text, self.learn, self.max_length)
        if images:
            self.images.require_rendered(chat, turns.template)
        out.styles["chat"] += 1
        out.stops.update(rendered.stops)
        out.counts["several rows"] += len(rendered.rows) > 1
        out.counts["cut messages"] += rendered.cut_messages
        out.counts["no stop in template"] += bool(rendered.rows) and turns.template.stop is None
        return rendered._replace(images=images) if images else rendered

    def tokenized(self, draft: Draft, fields: Fields, out: Encoded) -> list[TokenizedExample]:
        if isinstance(draft, RenderedChat):
            draft = _learnable([self._spans(row, draft) for row in draft.rows], out)
        return [replace(example, fields=fields) for example in draft] if fields else draft

    def _spans(self, spans: list[Span], chat: RenderedChat) -> TokenizedExample:
        spans = [span for span in spans if span.text]
        texts, images = self.images.expanded([span.text for span in spans], chat.images)
        encoded = self.text.encode_in_turn(texts)
        example = _example([(ids, span.learned) for ids, span in zip(encoded, spans, strict=True)], chat.group)
        return _with_images(example, self.images.placed(example.ids, images), chat.images)


def _with_images(
    example: TokenizedExample, images: tuple[RowImage, ...], of_record: Sequence[ReadImage] = ()
) -> TokenizedExample:
    """Their tokens are never learned. Rows with the same words are copies only if their images are the same too."""
    if not (images or of_record):
        return example
    assert example.labels is not None
    for image in images:
        example.labels[image.start : image.end] = IGNORE_INDEX
    words = group_of_ids(example.ids) if example.group is None else example.group
    group = group_of_texts([str(words), *(image.file.digest for image in of_record or images)])
    return replace(example, images=images, group=group)


def _texts_of(chat: Iterable[Message]) -> Iterator[str]:
    for message in chat:
        yield message["content"]
        for function in map(function_of, message.get("tool_calls", ())):
            yield str(function)


def _document_text(values: Values) -> str:
    if messages.holds_messages(text := values.text("text")):
        columns = json.dumps({"messages": values.theirs["text"]})
        raise RowError(f"field {values.theirs['text']!r} holds messages. Set the source's columns to {columns}")
    return text


def _without_empty_answers(chat: messages.Chat, out: Encoded) -> messages.Chat:
    """They stay as context. Learned, they would teach the model to stop at once."""
    empty = {
        at
        for at, message in enumerate(chat.messages)
        if message["role"] == "assistant" and not message["content"].strip() and not any(map(message.get, _SAID))
    }
    out.counts["empty answer"] += bool(empty - chat.unlearned)
    chat.unlearned |= empty
    return chat


def _note_repeated_prompt(values: Values) -> None:
    prompt, completion = str(values.values["prompt"]), str(values.values["completion"])
    if len(completion) > len(prompt) > 1 and completion.startswith(prompt):
        values.findings.add(DOUBT, "", _REPEATS_THE_PROMPT)


def _need_instruction(values: Values) -> None:
    is_null = "instruction" in values.theirs and "instruction" not in values.values
    if is_null or not (values.text("instruction") + values.text("input")).strip():
        name = values.theirs.get("instruction", "instruction")
        raise RowError(
            f"field {name!r} is null, missing or empty, so the row asks nothing. Fill it in, or remove the row"
        )


def _has_target(example: TokenizedExample) -> bool:
    return example.labels is not None and bool(np.count_nonzero(example.labels != IGNORE_INDEX))


def _learnable(examples: Iterable[TokenizedExample], out: Encoded) -> list[TokenizedExample]:
    """Those of one record's examples that have a target."""
    kept = list(filter(_has_target, examples))
    out.counts["nothing to learn"] += not kept
    return kept


def _example(parts: list[tuple[list[int], bool]], group: int | None) -> TokenizedExample:
    ids = np.fromiter(itertools.chain.from_iterable(tokens for tokens, _ in parts), np.int32)
    labels, start = ids.copy(), 0
    for tokens, learned in parts:
        if not learned:
            labels[start : start + len(tokens)] = IGNORE_INDEX
        start += len(tokens)
    labels[:1] = IGNORE_INDEX
    return TokenizedExample(ids, labels, group=group)
