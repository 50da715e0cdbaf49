"""The objective that a recipe names."""

import importlib

from distrain.models.language_model import LanguageModel
from distrain.objectives.base import Objective, Teacher
from distrain.objectives.moe_balance import Balancing
from distrain.recipe import ObjectiveConfig


def create_objective(
    settings: ObjectiveConfig, model: LanguageModel, balancing: Balancing, teacher: Teacher | None
) -> Objective:
    module, _, name = settings.traits.implementation.partition(":")
    return getattr(importlib.import_module(f"distrain.objectives.{module}"), name)(model, balancing, settings, teacher)
