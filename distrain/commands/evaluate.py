"""Evaluates a model outside a run, on one rank or on those of a launcher. Only rank 0 gets the figures."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrain.commands.saved_runs import newest_weights, own_code, saved_recipe
from distrain.data import prepare_eval
from distrain.data.corpus import Corpus
from distrain.engines.base import EngineContext
from distrain.engines.create import create_engine
from distrain.engines.layout import for_evaluation
from distrain.errors import UserError
from distrain.kernels.device_checks import choose_kernels
from distrain.models import loading
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec
from distrain.models.stats import ModelStats
from distrain.objectives.causal_lm import Objective
from distrain.objectives.moe_balance import Balancing
from distrain.recipe import Recipe, load_recipe
from distrain.runtime import console, hardware
from distrain.runtime.world import World, join
from distrain.training.batch_loader import BatchLoader
from distrain.training.loop import evaluate
from distrain.training.setup import agreed, machine_of, precision_of, try_paths

log = logging.getLogger(__name__)


def evaluate_model(recipe: Recipe) -> dict[str, Any] | None:
    """`model.path` as a run of this recipe would start from it, so quantized if the recipe says so."""
    if not recipe.model.path:
        raise UserError(
            "This recipe starts from scratch, so there is nothing to evaluate. "
            f"Name its run: distrain eval {recipe.output_dir}"
        )
    world, spec, corpus = _prepare(recipe)
    spec.fit_to(corpus.tokenizer)
    if spec.source and spec.source.base():
        return _evaluate(recipe, world, loading.reopen(spec.source, spec), corpus)
    lazy_model = loading.draft(spec, recipe.seed)
    loading.attach_base(lazy_model, spec)
    return _evaluate(recipe, world, lazy_model, corpus)


def evaluate_run(path: Path, overrides: Sequence[str]) -> dict[str, Any] | None:
    """The newest checkpoint of a run, on its own evaluation rows unless the overrides name others."""
    keys = saved_recipe(path)
    if keys is None:
        raise UserError(
            f"{path} is not a run or a checkpoint. To evaluate any model: distrain eval RECIPE model.path={path}"
        )
    # The saved tokenizer and config already hold all that the other keys asked for.
    model = own_code(keys) | {"path": newest_weights(str(path)), "special_tokens": keys["model"]["special_tokens"]}
    return evaluate_model(load_recipe(keys | {"model": model}, overrides))


def _prepare(recipe: Recipe) -> tuple[World, ModelSpec, Corpus]:
    world = join(recipe.layout.timeout_minutes)
    console.log_to(sys.stderr, silent=world.rank > 0)
    spec = ModelSpec(recipe.model)
    spec.source = spec.source and spec.source.verified(world)
    return world, spec, prepare_eval(recipe, spec.limits(), rank=world.rank, ranks=world.size)


def _evaluate(recipe: Recipe, world: World, lazy_model: LazyModel, corpus: Corpus) -> dict[str, Any] | None:
    precision = precision_of(recipe, world)
    dtype = hardware.DTYPES[precision]
    lazy_model.model.requires_grad_(False)
    stats = ModelStats(lazy_model)
    fits_whole = stats.all.stored_bytes(dtype.itemsize, dtype.itemsize) < 0.7 * machine_of(world).memory
    layout = for_evaluation(recipe, sharded=world.size > 1 and not fits_whole)
    probe = try_paths(lazy_model, corpus.max_length, world.device)
    choose_kernels(probe, dtype, compile=False)
    paths = agreed(probe.paths, world)
    del probe
    for note in paths.notes:
        log.info(note)
    objective = Objective(lazy_model.model, paths, Balancing(), dtype, corpus.max_length)
    engine = create_engine(EngineContext(recipe, layout, precision, lazy_model, stats, objective, world))
    line = evaluate(engine, BatchLoader(world, paths, layout.micro_tokens, stats), corpus.eval)
    return line if world.rank == 0 else None
