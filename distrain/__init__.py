"""distrain: one recipe gives the same run on any hardware."""

from os import PathLike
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
    SlurmConfig,
    Source,
    TrainConfig,
    load_recipe,
)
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
    "RunError",
    "SlurmConfig",
    "Source",
    "Step",
    "TrainConfig",
    "UserError",
    "load_recipe",
    "train",
]


def train(recipe: Recipe | dict[str, Any] | str | PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
    """Train on this process, and on its peers under a launcher. Returns what `status.json` then holds.

    After Ctrl-C it saves the step, and then raises `KeyboardInterrupt`.
    """
    checked = load_recipe(recipe)
    prepare_environment()
    from distrain.training import trainer  # torch takes seconds to import; a typo should not wait for it

    return trainer.train(checked, overwrite=overwrite)
