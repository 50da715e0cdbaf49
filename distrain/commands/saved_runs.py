"""Opens a run, a checkpoint or any model folder, for `export`, `generate` and `eval`."""

import logging
from pathlib import Path
from typing import Any

from distrain.checkpoint import store
from distrain.models.source import ModelSource, locate, other_base
from distrain.models.spec import ModelSpec
from distrain.recipe import ModelConfig
from distrain.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)


def newest_weights(path: str) -> str:
    """For a run, its newest or best checkpoint, which unlike `final/` has fp32 masters and a quantized run's form."""
    run = RunFolder(path)
    return str(store.current_checkpoint(run, "the model")) if run.saved_steps() else path


def own_code(recipe: dict[str, Any] | None) -> dict[str, Any]:
    """A run's own class, or its remote code, runs again if its saved recipe allowed that."""
    return {key: recipe["model"][key] for key in ("model_class", "trust_remote_code")} if recipe else {}


def open_result(path: str, base: str | None = None) -> tuple[ModelSource, ModelSpec]:
    """`base` is where its base model has moved to."""
    weights = newest_weights(path)
    locate(weights, key="the model")
    recipe = store.saved_recipe(Path(path))
    spec = ModelSpec(ModelConfig(path=weights, **own_code(recipe)), moved_base=base)
    if not recipe:
        spec.require_as_named()
    assert spec.source
    check_moved_base(spec.source)
    return spec.source, spec


def check_moved_base(source: ModelSource) -> None:
    """`--base` is never ignored in silence."""
    if not source.moved_base:
        return
    named, bases = locate(source.moved_base, key="--base"), source.lineage()[1:]
    if bases and named.path not in [base.path for base in bases]:
        raise other_base(source.moved_base, source)
    if not bases:
        log.info("%s holds all of its weights, so --base is not needed.", source.path)
