"""distrain: one recipe gives the same run on any hardware."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from distrain.errors import RunError, UserError
from distrain.recipe import (
    BestConfig,
    CheckpointConfig,
    DataConfig,
    LayoutConfig,
    LogConfig,
    LoraConfig,
    ModelConfig,
    MoeConfig,
    ObjectiveConfig,
    OptimConfig,
    ParameterGroup,
    Recipe,
    RolloutConfig,
    SlurmConfig,
    Source,
    TrainConfig,
    load_recipe,
)
from distrain.recipe.load import with_keys
from distrain.runtime.environment import prepare_environment
from distrain.training.callbacks import Step

__all__ = [
    "BestConfig",
    "CheckpointConfig",
    "DataConfig",
    "LayoutConfig",
    "LogConfig",
    "LoraConfig",
    "ModelConfig",
    "MoeConfig",
    "ObjectiveConfig",
    "OptimConfig",
    "ParameterGroup",
    "Recipe",
    "RolloutConfig",
    "RunError",
    "SlurmConfig",
    "Source",
    "Step",
    "TrainConfig",
    "UserError",
    "evaluate",
    "export",
    "load_recipe",
    "plan",
    "train",
]

_Path = str | PathLike[str]
_Recipe = Recipe | dict[str, Any] | _Path


@contextmanager
def _session() -> Iterator[None]:
    """torch takes seconds to import, so each function imports its work within this, once its recipe is checked."""
    prepare_environment()
    from distrain.commands.session import session

    with session():
        yield


def train(recipe: _Recipe, *, overwrite: bool = False) -> dict[str, Any]:
    """Train on this process, and on its peers under a launcher. Returns what `status.json` then holds.

    After Ctrl-C it saves the step, and then raises `KeyboardInterrupt`.
    """
    checked = load_recipe(recipe)
    with _session():
        from distrain.training import trainer

        return trainer.train(checked, overwrite=overwrite)


def evaluate(run: _Recipe, rows: Any = None) -> dict[str, Any]:
    """The fields of an evaluation's line, for a run, a checkpoint, or the model that a recipe starts from.

    `rows` is a list of dicts, a DataFrame, or anything else that `data.eval` takes. By default they are the run's own.
    """
    with _session():
        from distrain.commands.evaluate import evaluate_model, recipe_of_run

        is_run = not isinstance(run, Recipe | dict) and Path(run).is_dir()
        recipe, of_run = recipe_of_run(Path(run)) if is_run else (load_recipe(run), None)  # type: ignore[arg-type]
        return evaluate_model(recipe if rows is None else with_keys(recipe, {"data.eval": rows}), of_run=of_run)


def export(
    run: _Path, out: _Path, merge: bool = False, dtype: str | None = None, *, adapter_only: bool = False
) -> None:
    """Write a run or a checkpoint to the new folder `out`, for stock libraries. `dtype` is bf16, fp16 or fp32."""
    with _session():
        from distrain.commands.export import export_run

        name = dtype and str(dtype).removeprefix("torch.")
        export_run(fspath(run), Path(out), merge=merge, adapter_only=adapter_only, dtype=name)


def plan(recipe: _Recipe, ranks: int = 1, gpu: str | None = None) -> dict[str, Any]:
    """What `distrain plan --json` prints: whether the run fits, on which layout, and how long it takes."""
    checked = load_recipe(recipe)
    if not isinstance(ranks, int) or ranks < 1:
        raise UserError(f"ranks is {ranks!r}. Give a whole number of 1 or more.")
    with _session():
        from distrain.commands.plan import forecast

        return json.loads(json.dumps(forecast(checked, ranks=ranks, gpu=gpu)))
