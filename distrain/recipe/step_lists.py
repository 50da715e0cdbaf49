"""A list of steps as users write it: `7`, `[7, 9]`, `"7-9"` or `"7,20-25"`."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from distrain.recipe.section import PositiveCount

_MOST_STEPS = 100_000


def _spelled_out(value: Any) -> list[Any]:
    steps: list[Any] = []
    for item in [] if value is None else value if isinstance(value, list | tuple | set | range) else [value]:
        for part in item.strip("[] ").split(",") if isinstance(item, str) else [item]:
            steps += _range_of(part) if isinstance(part, str) else [part]
            if len(steps) > _MOST_STEPS:
                raise ValueError(f"lists more than {_MOST_STEPS:,} steps; leave those rows out of the data instead")
    return steps


def _range_of(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    steps = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not steps:
        raise ValueError(f'has {text!r}; write steps or rising ranges of them, as in [7, "20-25"]')
    return steps[: _MOST_STEPS + 1]


Steps = Annotated[
    tuple[PositiveCount, ...], BeforeValidator(_spelled_out), AfterValidator(lambda steps: tuple(sorted(set(steps))))
]
