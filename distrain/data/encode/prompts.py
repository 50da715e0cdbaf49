"""Prompts made from a row's fields, in training and afterwards."""

import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.data.encode.messages import system_text
from distrain.data.encode.values import Values, from_json_text
from distrain.data.read.fields import fold
from distrain.data.read.records import RowError
from distrain.errors import UserError
from distrain.recipe import DataConfig


class PromptFormat:
    """A format string over a row's fields, such as `Question: {question}`."""

    def __init__(self, text: str) -> None:
        self.text = text
        fix = "Name fields as {instruction}, and write a brace itself twice: {{"
        try:
            self._pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UserError(f"data.prompt_format {text!r} is not a format string: {error}. {fix}.") from None
        self.fields = list(dict.fromkeys(fold(name) for _, name, _, _ in self._pieces if name is not None))
        if not self.fields or "" in self.fields or any(spec or conversion for _, _, spec, conversion in self._pieces):
            raise UserError(f"data.prompt_format {text!r} needs fields, each a plain name. {fix}.")
        for answer in {"output", "completion"}.intersection(self.fields):
            raise UserError(
                f"data.prompt_format has {{{answer}}}, but the answer follows the prompt by itself. Remove it."
            )

    def has_filled(self, prompt: str) -> bool:
        """Whether a prompt is already in this format."""
        literals = [literal.strip() for literal, _, _, _ in self._pieces if literal.strip()]
        return all(literal in prompt for literal in literals)

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + (values.get(fold(name), "") if name else "") for literal, name, _, _ in self._pieces)


# For instruction rows when there is neither a prompt format nor a chat template.
PLAIN_FORMATS = [
    PromptFormat("### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"),
    PromptFormat("### Instruction:\n{instruction}\n\n### Response:\n"),
    PromptFormat("### Instruction:\n{input}\n\n### Response:\n"),
]


def with_inherited_style(data: DataConfig, earlier: dict[str, Any] | None) -> DataConfig:
    """`data` with the way to put a prompt that the run before was trained with. `earlier` is its `prompt_style`."""
    if data.prompt_style == "chat" and data.prompt_format:
        raise UserError("data.prompt_style=chat and data.prompt_format are two ways to put a prompt. Remove one.")
    if not earlier or data.prompt_format or data.prompt_style not in ("auto", earlier["kind"]):
        return data
    inherited: dict[str, Any] = {}
    if earlier["kind"] == "chat":
        variables = {name: value for name, value in earlier.get("template_kwargs", {}).items() if name != "tools"}
        variables |= data.chat_template_kwargs  # without `rollout.tools`, which each run names for itself
        inherited = {"prompt_style": "chat", "chat_template_kwargs": variables}
    elif earlier["kind"] == "format" and not data.chat_template:
        is_plain = set(earlier["formats"]) <= {form.text for form in PLAIN_FORMATS}
        inherited = {"prompt_style": "format", "prompt_format": None if is_plain else tuple(earlier["formats"])}
    return data.model_copy(update=inherited)


def commonest_style(data: DataConfig, styles: Counter[str]) -> dict[str, Any] | None:
    """The way in which most prompts were made, by the counts of encoded rows; None if there are none."""
    formats = [style.removeprefix("format:") for style, _ in styles.most_common() if style.startswith("format:")]
    formatted = sum(styles[f"format:{text}"] for text in formats)
    if styles["chat"] and styles["chat"] >= max(formatted, styles["completion"]):
        return {"kind": "chat", "template_kwargs": data.chat_template_kwargs}
    if formatted and formatted >= styles["completion"]:
        in_order = [text for text in data.prompt_format or [form.text for form in PLAIN_FORMATS] if text in formats]
        return {"kind": "format", "formats": in_order}
    return {"kind": "plain"} if styles["completion"] else None


def text_prompt(
    values: Values, given: list[PromptFormat], *, always_formatted: bool
) -> tuple[str, PromptFormat | None]:
    """A row's prompt where no chat template makes it, and the format that it is in. `given` are the recipe's."""
    if values.shape != "completion" and values.items("history"):
        raise RowError("field 'history' needs a chat template. Set data.chat_template, and no data.prompt_format")
    formats = given or (PLAIN_FORMATS if values.shape == "instruction" or always_formatted else [])
    fields = {name: values.text(name, take=False) for form in formats for name in form.fields if name in values.theirs}
    form = first_fitting(formats, fields)
    if form is None and len(formats) == 1 and all(name in fields for name in formats[0].fields):
        form = formats[0]  # with nothing to choose from, a field may be empty
    if form is not None:
        values.is_formatted = bool(given)
        prompt = form.fill({name: values.text(name) for name in form.fields})
        return prompt if given else after_system(values, prompt), form
    if always_formatted and values.shape in ("completion", "instruction"):  # as `generate` puts a prompt
        names = ["prompt"] if values.shape == "completion" else ["instruction", "input"]
        prompt, form = "\n\n".join(filter(None, map(values.text, names))), _shortest(formats)
        return after_system(values, prompt if form.has_filled(prompt) else formatted([form], prompt)), form
    if values.shape == "completion":
        return after_system(values, values.text("prompt")), None
    lacking = [name for name in _shortest(formats).fields if not fields.get(name, "").strip()]
    raise RowError(
        f"field {lacking[0]!r} is missing or empty, so no prompt format fits. "
        "Fill it in, or add a format without it to data.prompt_format"
    )


def after_system(values: Values, prompt: str) -> str:
    return f"{system}\n\n{prompt}" if (system := system_text(values)) else prompt


def first_fitting(formats: Sequence[PromptFormat], values: Mapping[str, str]) -> PromptFormat | None:
    return next((form for form in formats if all(values.get(name, "").strip() for name in form.fields)), None)


def _shortest(formats: Sequence[PromptFormat]) -> PromptFormat:
    return min(formats, key=lambda form: len(form.fields))


def formatted(formats: list[PromptFormat], prompt: str) -> str:
    """For a format of several fields, `prompt` may be a JSON object of them."""
    if isinstance(given := from_json_text(prompt), dict):
        values = {fold(name): str(value) for name, value in given.items()}
        if form := first_fitting(formats, values):
            return form.fill(values)
    form = _shortest(formats)
    usual = (name for name in ("instruction", "prompt", "question", "input") if name in form.fields)
    return form.fill({next(usual, form.fields[0]): prompt})
