"""The objective that a recipe names."""

from distrain.models.language_model import LanguageModel
from distrain.objectives.base import Objective
from distrain.objectives.causal_lm import CausalLM
from distrain.objectives.distillation import Distillation, Teacher
from distrain.objectives.moe_balance import Balancing
from distrain.objectives.preference import Preference
from distrain.objectives.user_loss import UserLoss
from distrain.recipe import ObjectiveConfig
from distrain.recipe.classes import UserFunction


def create_objective(
    config: ObjectiveConfig, model: LanguageModel, balancing: Balancing, teacher: Teacher | None
) -> Objective:
    if config.takes_pairs:
        return Preference(model, balancing, config)
    if config.kind == "own":
        return UserLoss(model, balancing, UserFunction(config.name, "objective.name"))
    return Distillation(model, balancing, config, teacher) if teacher else CausalLM(model, balancing)
