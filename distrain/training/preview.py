"""What a start would take over from earlier work, for commands that show a run without starting it."""

from pathlib import Path

from distrain.checkpoint import MANIFEST, store
from distrain.data import ModelLimits
from distrain.models.spec import model_limits
from distrain.recipe import Recipe
from distrain.recipe.saved import as_started, changes, saved_form
from distrain.runtime.run_folder import RunFolder
from distrain.training.setup.preparing import limits_after


def as_it_would_start(recipe: Recipe) -> tuple[Recipe, ModelLimits]:
    """The recipe and the model's limits, with what a resume keeps or a branch inherits. No weights are read."""
    newest = RunFolder(recipe.output_dir).newest_checkpoint()
    if newest and (own := store.try_to_open(newest)):
        resumed = as_started(recipe, own.recipe, own.identity.unset)
        if not changes(own.recipe, saved_form(resumed)):  # else it can only start again
            return resumed, limits_after(own, model_limits(resumed.model), resumed, is_branch=False)
    origin = None
    if recipe.checkpoint.resume_from:
        place = Path(recipe.checkpoint.resume_from).expanduser()
        path = place if (place / MANIFEST).is_file() else RunFolder(place).newest_checkpoint()
        origin = store.try_to_open(path) if path else None
    return recipe, limits_after(origin, model_limits(recipe.model), recipe, is_branch=True)
