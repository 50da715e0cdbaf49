"""Evaluates a model outside a run, on one rank or on those of a launcher. Only rank 0 gets the figures."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrain.commands.saved_runs import check_moved_base, newest_weights, own_code
from distrain.errors import UserError
from distrain.models.source import saved_recipe
from distrain.recipe import Recipe, load_recipe
from distrain.runtime import console
from distrain.runtime.world import join
from distrain.training.loop import evaluate
from distrain.training.setup import build, plan, prepare_evaluation

log = logging.getLogger(__name__)


def evaluate_model(recipe: Recipe, base: str | None = None) -> dict[str, Any] | None:
    """`model.path` as a run of this recipe would start from it, so quantized if the recipe says so."""
    if not recipe.model.path:
        raise UserError(
            "This recipe starts from scratch, so there is nothing to evaluate. "
            f"Name its run: distrain eval {recipe.output_dir}"
        )
    world = join(recipe.layout.timeout_minutes)
    console.log_to(sys.stderr, silent=world.rank > 0)
    job = prepare_evaluation(recipe, world, base)
    assert job.spec.source
    check_moved_base(job.spec.source)
    planned = plan(job, world)
    for note in planned.kernels.notes:
        log.info(note)
    line = evaluate(*build(job, planned, world), job.corpus.eval)
    return line if world.rank == 0 else None


def evaluate_run(path: Path, overrides: Sequence[str], base: str | None = None) -> dict[str, Any] | None:
    """The newest checkpoint of a run, on its own evaluation rows unless the overrides name others."""
    keys = saved_recipe(path)
    if keys is None:
        raise UserError(
            f"{path} is not a run or a checkpoint. To evaluate any model: distrain eval RECIPE model.path={path}"
        )
    # The saved tokenizer and config already hold all that the other keys asked for.
    model = own_code(keys) | {"path": newest_weights(str(path)), "special_tokens": keys["model"]["special_tokens"]}
    return evaluate_model(load_recipe(keys | {"model": model}, overrides), base)
