"""Two rewards for maths, for `objective.rewards`: `"distrain.rewards:final_number"` and `":has_form"`."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?P<sign>(?<![\w)])-)?\$?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+))?")
_ONLY_A_NUMBER = re.compile(rf"[\s$]*{_NUMBER.pattern}[\s$%.]*")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MARKED = re.compile(r"####(?!#)([^\n]*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
MARKED_NUMBER = rf"(?s).*(?:####\s*{_NUMBER.pattern}|\\boxed\{{.+\}})[\s$.]*"


def final_number(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where a completion's final number equals the row's `answer`, else 0. None where that is not a number.

    In both, only the last marked answer counts if there is one: after `####`, in `\\boxed{}` or in `<answer>` tags.
    """
    rewards: list[float | None] = []
    for completion, right in zip(completions, answer, strict=True):
        expected = _value(_ONLY_A_NUMBER.fullmatch(_marked_answer(_as_decimal(right))))
        found = [None, *_NUMBER.finditer(_marked_answer(_text_of(completion)))][-1]
        rewards.append(None if expected is None else float(_value(found) == expected))
    return rewards


def has_form(
    completions: Sequence[Any], form: str | Sequence[str | None] = MARKED_NUMBER, **_: Any
) -> list[float | None]:
    """1 where a whole completion matches the regular expression `form`, else 0. A column of that name gives one a row.

    By default it must end in `#### NUMBER` or in `\\boxed{...}`.
    """
    forms = [form] * len(completions) if isinstance(form, str) else form
    return [
        float(bool(re.fullmatch(pattern, _text_of(completion).strip()))) if pattern else None
        for completion, pattern in zip(completions, forms, strict=True)
    ]


def _text_of(completion: Any) -> str:
    """Of a chat, the last message."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def _as_decimal(value: Any) -> str:
    return f"{value:.12f}" if isinstance(value, float) else str(value)


def _marked_answer(text: str) -> str:
    marked = ["".join(found) for found in _MARKED.findall(text)]
    numbered = [each for each in marked if re.search(r"\d", each)]  # `####` may also begin a Markdown heading
    text = (numbered or marked or [text])[-1]
    return _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace("\\$", "$").replace("\\%", "%"))


def _value(number: re.Match[str] | None) -> Fraction | None:
    if number is None:
        return None
    try:
        return Fraction((number["sign"] or "") + number["top"].replace(",", "")) / int(number["bottom"] or 1)
    except (ValueError, ZeroDivisionError):  # Python reads no number of thousands of digits
        return None
