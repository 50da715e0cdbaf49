"""distrain: one recipe gives the same run on any hardware."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from distrain.rollouts.sample import Sample
from distrain.runtime.environment import prepare_environment
from distrain.training.callbacks import Step

if TYPE_CHECKING:
    from distrain.commands.trainer import Trainer
else:

    def __getattr__(name: str) -> Any:
        """`Trainer` imports torch, so it is itself imported at its first use."""
        if name != "Trainer":
            raise AttributeError(f"module 'distrain' has no attribute {name!r}")
        prepare_environment()
        from distrain.commands.trainer import Trainer

        return Trainer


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
    "Sample",
    "SlurmConfig",
    "Source",
    "Step",
    "TrainConfig",
    "Trainer",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "load_recipe",
    "plan",
    "train",
]

_Path = str | PathLike[str]
_Recipe = Recipe | dict[str, Any] | _Path


class _DefaultTopP(int):
    """The default of `top_p`, which gives way to a model's generation_config.json where a given 1 does not."""


_DEFAULT_TOP_P = _DefaultTopP(1)


@contextmanager
def _session() -> Iterator[None]:
    """torch takes seconds to import, so each function imports its work within this, once its recipe is checked."""
    prepare_environment()
    from distrain.commands.session import session

    with session():
        yield


def _path(name: str, given: object) -> str:
    """With its `~` expanded, as a shell does for a command."""
    if not isinstance(given, str | PathLike):
        raise UserError(f"{name} is a {type(given).__name__}. Give a path.")
    return str(expanduser(given))  # noqa: PTH111 (a `Path` would drop the "./" that tells a folder from a hub name)


def train(recipe: _Recipe, *, overwrite: bool = False) -> dict[str, Any]:
    """Train on this process, and on its peers under a launcher. Returns what `status.json` then holds.

    After Ctrl-C it saves the step, and then raises `KeyboardInterrupt`.
    """
    checked = load_recipe(recipe)
    checked.data.require_train()
    with _session():
        from distrain.training import trainer

        return trainer.train(checked, overwrite=overwrite)


def generate(
    run: _Path,
    prompts: Any,
    max_new_tokens: int = 256,
    n: int = 1,
    temperature: float = 0,
    top_p: float = _DEFAULT_TOP_P,
    seed: int = 0,
) -> list[Sample]:
    """`n` samples for each prompt, which is text, messages or a row. They come prompt by prompt.

    `run` is a run, a checkpoint, a model folder or a hub name.
    """
    with _session():
        from distrain.commands.generate import generate
        from distrain.commands.session import meet_for

        arguments = (prompts, max_new_tokens, n, temperature, None if top_p is _DEFAULT_TOP_P else top_p, seed)
        return generate(_path("run", run), *arguments, meet_for("distrain.generate", run, *arguments))


def evaluate(run: _Recipe, rows: Any = None) -> dict[str, Any]:
    """The fields of an evaluation's line, for a run, a checkpoint, or the model that a recipe starts from.

    `rows` is a list of dicts, a DataFrame, or anything else that `data.eval` takes. By default they are the run's own.
    """
    with _session():
        from distrain.commands.evaluate import evaluate_model, recipe_of_run, with_other_rows
        from distrain.commands.session import meet_for

        meet_for("distrain.evaluate", run, rows)
        path = None if isinstance(run, Recipe | dict) else Path(_path("run", run))
        recipe, of_run = recipe_of_run(path) if path and path.is_dir() else (load_recipe(path or run), None)
        return evaluate_model(recipe if rows is None else with_other_rows(recipe, rows), of_run=of_run)


def export(
    run: _Path,
    out: _Path,
    merge: bool = False,
    dtype: str | None = None,
    *,
    adapter_only: bool = False,
    average: int | None = None,
) -> None:
    """Write a run or a checkpoint to the new folder `out`, for stock libraries. `dtype` is bf16, fp16 or fp32."""
    with _session():
        from distrain.commands.export import export_run
        from distrain.commands.session import meet_for

        source, folder = _path("run", run), Path(_path("out", out))
        name = dtype and str(dtype).removeprefix("torch.")
        options: dict[str, Any] = {"merge": merge, "dtype": name, "adapter_only": adapter_only, "average": average}
        meet_for("distrain.export", run, out, options).on_rank0(lambda: export_run(source, folder, **options))


def plan(recipe: _Recipe, ranks: int = 1, gpu: str | None = None) -> dict[str, Any]:
    """What `distrain plan --json` prints: whether the run fits, on which layout, and how long it takes."""
    checked = load_recipe(recipe)
    if not isinstance(ranks, Integral) or ranks < 1:
        raise UserError(f"ranks is {ranks!r}. Give a whole number of 1 or more.")
    with _session():
        from distrain.commands.plan import forecast

        return json.loads(json.dumps(forecast(checked, ranks=int(ranks), gpu=gpu and str(gpu))))
