"""Several runs side by side, as text: the keys in which they differ, and their last and best values."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from distrain.commands.plot.curves import Curves
from distrain.recipe.metric_names import Mode, mode_by_name
from distrain.recipe.saved import completed, value_at

_LEFT_OUT = ("output_dir", "slurm.setup", "slurm.args")  # the first names the run, and shell lines may hold a secret
_LONGEST_VALUE = 40


def comparison(runs: Sequence[Curves]) -> str:
    """A column for each run."""
    rows = [["", *(run.name for run in runs)], *_differing_keys(runs), *_results(runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _differing_keys(runs: Sequence[Curves]) -> Iterator[list[str]]:
    recipes = [dict(_flattened(completed(run.recipe))) if run.recipe else None for run in runs]
    known = [recipe for recipe in recipes if recipe]
    for key in dict.fromkeys(key for recipe in known for key in recipe if not key.startswith(_LEFT_OUT)):
        if any(recipe.get(key) != known[0].get(key) for recipe in known):
            yield [key, *(_shortened(recipe.get(key)) if recipe else "?" for recipe in recipes)]


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or "1" in value:  # stages are one value, as another run may have a number there
        yield key, value
        return
    for inner, item in value.items():
        yield from _flattened(item, f"{key}.{inner}".lstrip("."))


def _shortened(value: Any) -> str:
    """The end of a long value is kept, as paths differ there."""
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"


def _results(runs: Sequence[Curves]) -> Iterator[list[str]]:
    found = dict.fromkeys(key for run in runs for scalars in run.by_step.values() for key in scalars)
    chosen = {run.best_metric for run in runs}
    for key in found:
        if key in ("loss", "reward", *chosen) or (key.startswith(("eval_", "eval/")) and key != "eval_tokens"):
            series = [list(zip(*run.series(key), strict=True)) for run in runs]
            yield [f"last {key}", *(_at_its_step(points[-1:]) for points in series)]
            if mode := _mode_of(key, runs):
                ordered = (sorted(points, key=lambda point: point[1], reverse=mode == "max") for points in series)
                yield [f"best {key}", *(_at_its_step(points[:1]) for points in ordered)]


def _mode_of(key: str, runs: Sequence[Curves]) -> Mode | None:
    named = (
        value_at(run.recipe, "train.best.mode") for run in runs if value_at(run.recipe, "train.best.metric") == key
    )
    return next(named, None) or mode_by_name(key)


def _at_its_step(points: Sequence[tuple[int, float]]) -> str:
    return "".join(f"{value:.4f} (step {step})" for step, value in points) or "-"
