"""The objective that a recipe names."""

import importlib

from distrain.models.language_model import LanguageModel
from distrain.objectives.base import Objective, Teacher
from distrain.objectives.moe_balance import Balancing
from distrain.recipe import Recipe


def create_objective(recipe: Recipe, model: LanguageModel, balancing: Balancing, teacher: Teacher | None) -> Objective:
    module, _, name = recipe.objective.traits.implementation.partition(":")
    kind = getattr(importlib.import_module(f"distrain.objectives.{module}"), name)
    return kind(model, balancing, recipe.objective, teacher, recipe.rollout)
