"""A setting that changes by stage, as `{first step: value}`. A single value is one stage, from step 1."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Discriminator, Tag

T = TypeVar("T")
Number = TypeVar("Number", int, float)
_AS_TEXT = re.compile(r"\{?\s*\d+\s*:.*")


def checked_stages(value: Any) -> Any:
    """JSON and TOML have only text for keys, and an override may be written as in Python or YAML."""
    if isinstance(value, str) and _AS_TEXT.fullmatch(value):
        if not (value.startswith("{") and value.endswith("}")):
            raise ValueError("needs its stages in braces, which a shell needs in quotes: 'KEY={1: 256, 2000: 1024}'")
        pairs = [item.partition(":")[::2] for item in value[1:-1].split(",") if item.strip()]
        return _by_step([(step.strip(), amount.strip()) for step, amount in pairs])
    return _by_step(list(value.items())) if isinstance(value, Mapping) else value


def _by_step(pairs: list[tuple[Any, Any]]) -> dict[int, Any]:
    stages = {}
    for key, value in pairs:
        if not str(key).isdecimal() or int(key) < 1:
            raise ValueError(f"has the key {key!r}, but stages are {{first step: value}}, and steps count from 1")
        if int(key) in stages:
            raise ValueError(f"has two stages from step {int(key)}; keep one")
        stages[int(key)] = value
    if 1 not in stages:
        raise ValueError("has no value for step 1; add that stage, as in {1: 256, 2000: 1024}")
    return dict(sorted(stages.items()))


Staged = Annotated[
    Annotated[T, Tag("one")] | Annotated[dict[int, T], Tag("stages")],
    Discriminator(lambda value: "stages" if isinstance(value, dict) else "one"),
    BeforeValidator(checked_stages),
]


def stages_of(setting: T | dict[int, T]) -> dict[int, T]:
    return setting if isinstance(setting, dict) else {1: setting}


def at_step(setting: T | dict[int, T], step: int) -> T:
    stages = stages_of(setting)
    return stages[max((first for first in stages if first <= step), default=1)]


def combined(function: Callable[..., T], *settings: Any) -> dict[int, T]:
    """The function of several settings' values, with a stage wherever any of them has one."""
    steps = sorted({step for setting in settings for step in stages_of(setting)})
    return {step: function(*(at_step(setting, step) for setting in settings)) for step in steps}


def total_over(setting: Number | dict[int, Number], after: int, last: int) -> Number:
    """The sum of its values at the steps that follow step `after`, up to `last`."""
    return sum(value * max(0, int(min(end, last)) - start) for start, end, value in _spans(setting, after))


def step_reaching(setting: Number | dict[int, Number], amount: float, after: int = 0) -> int:
    """The first step at which its values since step `after` add up to `amount`."""
    for start, end, value in _spans(setting, after):
        if (step := start + math.ceil(round(amount / value, 6))) <= end:
            break
        amount -= (end - start) * value
    return step


def _spans(setting: T | dict[int, T], after: int) -> Iterator[tuple[int, float, T]]:
    """What is left of each stage after that step: the step before it, its last step, and its value."""
    stages = stages_of(setting)
    ends = [*(first - 1 for first in list(stages)[1:]), math.inf]
    for (first, value), end in zip(stages.items(), ends, strict=True):
        if end > after:
            yield max(first - 1, after), end, value


def in_words(setting: Number | dict[int, Number], unit: str) -> str:
    """Such as `256 rows, then 1,024 from step 2,000`."""
    first, *later = stages_of(setting).items()
    return f"{first[1]:,} {unit}" + "".join(f", then {value:,} from step {step:,}" for step, value in later)
