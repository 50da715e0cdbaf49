"""One record as a prompt for the model to answer in training. It is read as `generate --prompts` reads it."""

from typing import Any

import numpy as np

from distrain.data.encode import messages
from distrain.data.encode.findings import CONTEXT, FOR_REWARDS, LEARNED, UNUSED, Findings
from distrain.data.encode.image_marks import IMAGE, NUMBERED_IMAGE, as_parts
from distrain.data.encode.layouts import read_row
from distrain.data.encode.numbers import numbers_on
from distrain.data.encode.prompts import PLAIN_FORMATS
from distrain.data.encode.shapes import Encoded, TokenizedExample
from distrain.data.encode.unused import account_for_fields
from distrain.data.encode.values import Values
from distrain.data.groups import group_of_texts
from distrain.data.images.processing import ImageProcessing
from distrain.data.prompt_examples import REWARD_ARGUMENTS, packed_record
from distrain.data.prompt_rows import PromptEncoder, PromptNames
from distrain.data.read.fields import CHAT_FIELDS
from distrain.data.read.records import RowError
from distrain.data.row import IGNORE_INDEX, Fields
from distrain.recipe import DataConfig

_WHOLE_PROMPTS = ("input_ids", "prompt", *CHAT_FIELDS)  # the fields in which the user has put the prompt together


class TrainingPromptNames(PromptNames):
    """The fields of a row of `data.train` or `data.eval` that the model is to answer."""

    @property
    def reading(self) -> list[object]:
        return [*super().reading, type(self).__name__]


class RewardedPromptNames(TrainingPromptNames):
    """The fields of a prompt whose other columns go to reward functions."""

    @staticmethod
    def watches(name: str) -> bool:
        return True

    def _possible_shapes(self) -> list[tuple[str, tuple[str, ...]]]:
        """As in TRL, `prompt` is the prompt also beside `messages`, unless `columns` maps another field."""
        shapes = super()._possible_shapes()
        if shapes[0][0] in self.columns:
            return shapes
        return sorted(shapes, key=lambda shape: shape[0] not in ("input_ids", "prompt"))


def with_style_of_prompts(data: DataConfig, earlier: dict[str, Any] | None, tokenizer: Any) -> DataConfig:
    """`data` with `prompt_style=auto` settled as `generate` settles it: a model with a chat template gets a chat."""
    if data.prompt_style != "auto" or data.prompt_format:
        return data
    is_chat = tokenizer.chat_template and (data.chat_template or not earlier)
    return data.model_copy(update={"prompt_style": "chat" if is_chat else "plain"})


class PromptMaker(PromptEncoder):
    """Turns one record into an example without targets, which keeps the record for the rewards."""

    def __init__(self, tokenizer: Any, data: DataConfig, images: ImageProcessing | None) -> None:
        plain = [form.text for form in PLAIN_FORMATS] if data.prompt_style == "format" else []
        style = {"kind": data.prompt_style, "template_kwargs": data.chat_template_kwargs}
        super().__init__(tokenizer, style | {"formats": data.prompt_format or plain}, images=images)

    def draft(self, record: dict[str, Any], findings: Findings, out: Encoded) -> tuple[list[TokenizedExample], Fields]:
        values = read_row(record, findings)
        for ours in findings.names.columns.keys() & findings.names.renaming(tuple(record)).keys():
            out.counts[f"column {ours}"] += 1
        prompt, numbers, chat = self._of_row(values), numbers_on(values), _chat_in(values)
        if not prompt.ids or not (chat.messages if chat else prompt.text.strip()):
            out.counts["empty prompt"] += 1
            return [], {}
        self._count_style(values, chat, out)
        texts = [message["content"] for message in chat.messages] if chat else self._texts_in(values, prompt.text)
        ids, group = np.array(prompt.ids, np.int32), group_of_texts([*texts, *(i.file.digest for i in prompt.images)])
        labels, kept = np.full_like(ids, IGNORE_INDEX), _record(values, _with_parts(chat) if chat else prompt.text)
        return [TokenizedExample(ids, labels, group=group, record=kept, images=prompt.images)], numbers

    def _texts_in(self, values: Values, prompt: str) -> list[str]:
        """Those that make a prompt of text, without any format's, so that its copies in other styles are one group."""
        others = {"input", *(name for form in self.formats for name in form.fields)} - {"system", values.shape}
        return [messages.system_text(values), prompt, *(str(values.values.get(name, "")) for name in sorted(others))]

    def _count_style(self, values: Values, chat: messages.Chat | None, out: Encoded) -> None:
        """Counts how the prompt was put, and the token that will end its answers."""
        formats = self.formats or (PLAIN_FORMATS if values.shape in ("instruction", "input") else [])
        stop = self.tokenizer.eos_token
        if chat or self.style["kind"] == "chat":
            out.styles["chat"] += 1
            stop = self._renderers.of(chat.variables if chat else {}).template.stop or stop
        else:
            out.styles.update([f"format:{form.text}" for form in formats] or ["completion"])
        out.stops.update([stop] if stop else [])


def _chat_in(values: Values) -> messages.Chat | None:
    """The messages up to the answer, if the record's prompt is a chat."""
    name = values.shape
    if name == "input_ids" or not (name in CHAT_FIELDS or messages.holds_messages(values.values[name])):
        return None
    chat = messages.prompt_chat(values, name)
    if chat.messages and chat.messages[-1]["role"] == "assistant":
        chat.messages.pop()
    return chat


def _with_parts(chat: messages.Chat) -> list[dict[str, Any]]:
    """The messages for a reward to read. A content that had parts for images has them again, without the images."""
    return [
        each | {"content": as_parts(NUMBERED_IMAGE.sub(IMAGE, each["content"]))} if IMAGE in each["content"] else each
        for each in chat.messages
    ]


def _record(values: Values, prompt: Any) -> bytes:
    """Also notes what becomes of each field. No field is learned, and with rewards none is unused."""
    findings, has_rewards = values.findings, isinstance(values.names, RewardedPromptNames)
    if not has_rewards or values.shape not in _WHOLE_PROMPTS:
        account_for_fields(values, is_learned=False)
    findings.found = {found: None for found in findings.found if found[0] not in (LEARNED, CONTEXT, UNUSED)}
    field, answers = values.theirs[values.shape], [values.theirs.get(name) for name in ("completion", "output")]
    columns = {name: value for name, value in values.record.items() if has_rewards and not values.names.ignores(name)}
    for name in values.record:
        if is_context := name in values.taken and name not in answers:
            findings.add(CONTEXT, name)
        if name in columns and name != field:
            findings.add(FOR_REWARDS, name)
        elif not is_context:
            findings.add(UNUSED, name)
    for name in (name for name in columns if name not in values.taken):
        findings.check(name, columns[name])
    for name in (name for name in columns if name in REWARD_ARGUMENTS and name != field):
        findings.refuse(name, "has the name of an argument that every reward function gets. Rename it")
    try:
        return packed_record(prompt, field, columns)
    except TypeError as error:
        raise RowError(f"a field holds {error}, which cannot be kept for the rewards. Convert or ignore it") from None
