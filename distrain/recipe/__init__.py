"""Recipes: their keys, files and overrides. Nothing here imports torch, so a typo is caught at once."""

from distrain.recipe.load import load_recipe
from distrain.recipe.schema import (
    CheckpointConfig,
    DataConfig,
    LayoutConfig,
    LogConfig,
    LoraConfig,
    ModelConfig,
    MoeConfig,
    OptimConfig,
    Recipe,
    SlurmConfig,
    Source,
    SpecialTokens,
    TrainConfig,
    TrainedTokenizer,
)

__all__ = [
    "CheckpointConfig",
    "DataConfig",
    "LayoutConfig",
    "LogConfig",
    "LoraConfig",
    "ModelConfig",
    "MoeConfig",
    "OptimConfig",
    "Recipe",
    "SlurmConfig",
    "Source",
    "SpecialTokens",
    "TrainConfig",
    "TrainedTokenizer",
    "load_recipe",
]
