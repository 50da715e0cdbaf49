"""A recipe as it is stored, and what may not change between a stop and a resume."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.recipe.schema import Recipe
from distrain.runtime.secrets import could_be, redact_address, redact_all, redact_shell

FREE_TO_CHANGE = (
    "output_dir",  # a run's folder may be moved
    "layout",
    "checkpoint",
    "log",
    "slurm",
    "train.stop_at_step",
    "train.eval_every",
    "data.workers",
    "data.cache_dir",
)
SHELL_KEYS = ("setup", "args")  # of the `slurm` section
_LISTED_CHANGES = 20


def saved_form(recipe: Recipe) -> dict[str, Any]:
    """Every key as JSON values, for recipe.json. Secrets are hidden in the keys that hold shell lines or addresses.

    A `Dataset` has no such form: `store_datasets` comes first.
    """
    keys = recipe.model_dump(mode="json")
    for key in SHELL_KEYS:
        keys["slurm"][key] = redact_all(keys["slurm"][key], redact_shell)
    for holder, key in [(keys["data"], "train"), (keys["data"], "eval"), (keys["model"], "path")]:
        holder[key] = redact_all(holder[key], redact_address)
    return keys


def shareable_form(recipe: Recipe) -> dict[str, Any]:
    """The saved form without its shell lines, for what leaves the run folder: trackers, checkpoints and results."""
    keys = saved_form(recipe)
    for key in SHELL_KEYS:
        del keys["slurm"][key]
    return keys


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each key that differs between two saved forms and that changes what is learned."""
    current = saved_form(Recipe.model_validate(before))  # fills in the keys that an older release did not have
    return list(_differences(current, now, ""))


def refuse_changes(lines: list[str], run: Path) -> None:
    if lines:
        listed = "".join(f"\n  {line}" for line in lines[:_LISTED_CHANGES])
        more = f"\n  and {len(lines) - _LISTED_CHANGES:,} more" if len(lines) > _LISTED_CHANGES else ""
        raise UserError(
            f"{run} holds a run that was started otherwise:{listed}{more}\n"
            f"Undo this to go on. To branch off instead, choose a new output_dir and set checkpoint.resume_from={run}; "
            "to start again, train with --overwrite."
        )


def _without_cache_dir(value: Any) -> Any:
    """An in-memory data set is stored in the cache under its hash, and the cache may move."""
    return re.sub(r".*/(datasets/[0-9a-f]{32})$", r"\1", value) if isinstance(value, str) else value


def _differences(before: Any, now: Any, key: str) -> Iterator[str]:
    if key in FREE_TO_CHANGE or _without_cache_dir(before) == _without_cache_dir(now):
        return
    if isinstance(before, str) and isinstance(now, str) and could_be(before, now):
        return  # an older release hid more, such as the `DATE_KEY=2024/` of a path
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for inner in before | now:
            yield from _differences(before.get(inner), now.get(inner), f"{key}.{inner}".lstrip("."))
    else:
        yield f"{key}: was {json.dumps(before, ensure_ascii=False)}, is {json.dumps(now, ensure_ascii=False)}"
