"""Opens what a run left, or any model folder, for `export`, `generate` and `eval`."""

from pathlib import Path
from typing import Any

from distrain.checkpoint.format import MANIFEST, Checkpoint
from distrain.models.source import ModelSource, locate
from distrain.models.spec import ModelSpec
from distrain.recipe import ModelConfig
from distrain.runtime.files import read_json
from distrain.runtime.run_folder import RunFolder


def saved_recipe(path: Path) -> dict[str, Any] | None:
    """The recipe of a run, of a checkpoint, or of the run that a `final/` lies in."""
    if (path / MANIFEST).is_file():
        return Checkpoint(path).recipe
    run = RunFolder(path.parent if path == RunFolder(path.parent).final else path)
    return read_json(run.recipe_file) if run.is_run else None


def newest_weights(path: str) -> str:
    """For a run, its newest checkpoint: unlike `final/`, it has the fp32 masters and a quantized run's own form."""
    return str(RunFolder(path).newest_checkpoint() or path)


def own_code(recipe: dict[str, Any] | None) -> dict[str, Any]:
    """A run's own class, or its remote code, runs again if its saved recipe allowed that."""
    return {key: recipe["model"][key] for key in ("model_class", "trust_remote_code")} if recipe else {}


def open_result(path: str) -> tuple[ModelSource, ModelSpec]:
    weights = newest_weights(path)
    source = locate(weights, key="the model")
    return source, ModelSpec(ModelConfig(path=weights, **own_code(saved_recipe(Path(path)))))
