"""Recipes: their keys, files and overrides. Nothing here imports torch, so a typo is caught at once."""

from distrain.recipe.data_keys import DataConfig, Source
from distrain.recipe.load import load_recipe
from distrain.recipe.model_keys import LoraConfig, ModelConfig, SpecialTokens, TrainedTokenizer
from distrain.recipe.objective_keys import ObjectiveConfig
from distrain.recipe.rollout_keys import RolloutConfig
from distrain.recipe.schema import (
    BestConfig,
    CheckpointConfig,
    LayoutConfig,
    LogConfig,
    MoeConfig,
    OptimConfig,
    ParameterGroup,
    Recipe,
    TrainConfig,
)
from distrain.recipe.slurm_keys import SlurmConfig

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
    "SlurmConfig",
    "Source",
    "SpecialTokens",
    "TrainConfig",
    "TrainedTokenizer",
    "load_recipe",
]
