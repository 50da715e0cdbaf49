"""Prompts made from a row's fields, in training and afterwards."""

import string
from collections.abc import Mapping, Sequence

from distrain.data.encode.values import Values, from_json_text
from distrain.data.read.fields import fold
from distrain.errors import UserError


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

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + (values.get(fold(name), "") if name else "") for literal, name, _, _ in self._pieces)


# For instruction rows when there is neither a prompt format nor a chat template.
PLAIN_FORMATS = [
    PromptFormat("### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"),
    PromptFormat("### Instruction:\n{instruction}\n\n### Response:\n"),
    PromptFormat("### Instruction:\n{input}\n\n### Response:\n"),
]


def after_system(values: Values, prompt: str) -> str:
    return f"{system}\n\n{prompt}" if (system := values.text("system")) else prompt


def first_fitting(formats: Sequence[PromptFormat], values: Mapping[str, str]) -> PromptFormat | None:
    return next((form for form in formats if all(values.get(name, "").strip() for name in form.fields)), None)


def formatted(formats: list[PromptFormat], prompt: str) -> str:
    """For a format of several fields, `prompt` may be a JSON object of them."""
    if isinstance(given := from_json_text(prompt), dict):
        values = {fold(name): str(value) for name, value in given.items()}
        if form := first_fitting(formats, values):
            return form.fill(values)
    form = min(formats, key=lambda form: len(form.fields))
    usual = (name for name in ("instruction", "prompt", "question", "input") if name in form.fields)
    return form.fill({next(usual, form.fields[0]): prompt})
