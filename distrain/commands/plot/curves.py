"""What is drawn of a run: its metrics by step, and its latest expert load."""

import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.runtime.files import json_object_in
from distrain.runtime.run_folder import RunFolder
from distrain.trackers.history import read_lines, scalars_of

_LOADS_AVERAGED = 10  # one step's routing is noisy


@dataclass(frozen=True)
class ExpertLoad:
    """Each expert's share of the tokens, by MoE layer, averaged over some steps. An even share is 1."""

    first_step: int
    last_step: int
    by_layer: list[list[float]]


@dataclass(frozen=True)
class Curves:
    """One run's metrics, as read from its metrics file."""

    name: str
    by_step: dict[int, dict[str, float]]
    expert_load: ExpertLoad | None
    status: dict[str, Any]  # this and the recipe are empty for a metrics file outside a run's folder
    recipe: dict[str, Any]

    @property
    def best(self) -> dict[str, Any] | None:
        """Its `step` and `value`, under `train.best`."""
        return self.status.get("best")

    @property
    def best_metric(self) -> str | None:
        at_best = self.by_step.get(self.best["step"], {}) if self.best else {}
        return next((key for key in reversed(at_best) if self.best and at_best[key] == self.best["value"]), None)

    def keys_under(self, prefix: str) -> list[str]:
        return list(dict.fromkeys(key for at in self.by_step.values() for key in at if key.startswith(prefix)))

    def series(self, key: str) -> tuple[list[int], list[float]]:
        steps = [step for step, scalars in self.by_step.items() if math.isfinite(scalars.get(key, math.nan))]
        return steps, [self.by_step[step][key] for step in steps]


def read_runs(places: Sequence[Path]) -> list[Curves]:
    """Each place is a run's folder or its metrics file. Runs are named by the part of their path that differs."""
    files = list(dict.fromkeys(_metrics_file(place).resolve() for place in places))
    runs = [file.parent if file == RunFolder(file.parent).metrics_file else file for file in files]
    shared = os.path.commonpath([run.parent for run in runs])
    return [_read(file, str(run.relative_to(shared))) for file, run in zip(files, runs, strict=True)]


def _metrics_file(place: Path) -> Path:
    file = RunFolder(place).metrics_file if place.is_dir() else place
    if not file.is_file():
        raise UserError(f"There is no {file}. Name the output_dir of a run that has made a step.")
    return file


def _read(file: Path, name: str) -> Curves:
    by_step: dict[int, dict[str, float]] = {}
    loaded: deque[dict[str, Any]] = deque(maxlen=_LOADS_AVERAGED)
    for line in read_lines(file):
        if in_quotes := [key for key in ("loss", "eval_loss") if isinstance(line.get(key), str)]:
            raise UserError(f"{file}: at step {line['step']}, {in_quotes[0]} is text. Write it as a number.")
        by_step.setdefault(line["step"], {}).update(scalars_of(line))
        if line.get("expert_load"):
            loaded.append(line)
    if not by_step:
        raise UserError(f"{file} holds no step yet. Try again when the run has made one.")
    run = RunFolder(file.parent)
    status = run.status() if file == run.metrics_file else {}
    recipe = json_object_in(run.recipe_file) if status else {}
    return Curves(name, dict(sorted(by_step.items())), _mean_load(file, loaded) if loaded else None, status, recipe)


def _mean_load(file: Path, lines: Sequence[dict[str, Any]]) -> ExpertLoad:
    try:
        layers = zip(*(line["expert_load"] for line in lines), strict=True)
        by_layer = [[sum(shares) / len(shares) for shares in zip(*layer, strict=True)] for layer in layers]
    except (TypeError, ValueError) as error:
        raise UserError(f"{file}: expert_load must hold a list of numbers for each layer. Fix or remove it.") from error
    return ExpertLoad(lines[0]["step"], lines[-1]["step"], by_layer)
