"""Evaluates a model outside a run, on one rank or on those of a launcher. Every rank gets the figures."""

import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import MANIFEST, store
from distrain.checkpoint.format import Checkpoint
from distrain.commands.saved_runs import check_moved_base, newest_weights, own_code
from distrain.data import store_datasets
from distrain.errors import UserError
from distrain.recipe import LogConfig, Recipe, load_recipe
from distrain.recipe.load import with_keys
from distrain.results.export import round_as_exported
from distrain.results.metadata import ModelMetadata
from distrain.runtime import console, hardware
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World, join
from distrain.training.eval_tasks import EvalTasks
from distrain.training.evaluation import Evaluation
from distrain.training.live_generation import LiveGenerator
from distrain.training.reference import ReferencePass
from distrain.training.rollout_source import source_of
from distrain.training.setup import Job, build, plan
from distrain.training.setup.preparing import prepare_evaluation
from distrain.training.train_module import TrainModule

log = logging.getLogger(__name__)


def evaluate_model(
    recipe: Recipe, base: str | None = None, of_run: tuple[Recipe, Path] | None = None
) -> dict[str, Any]:
    """`model.path` as a run of this recipe would start from it, so quantized if the recipe says so.

    `of_run` is the recipe that trained it and its path, which tell its reference model.
    """
    if not recipe.model.path and not recipe.model.adapter:
        raise UserError(
            "This recipe starts from scratch, so there is nothing to evaluate. "
            f"Name its run: distrain eval {recipe.output_dir}"
        )
    world = join(recipe.layout.timeout_minutes)
    console.log_to(sys.stderr, silent=world.rank > 0)
    job = prepare_evaluation(store_datasets(recipe), world, base, is_same_run=of_run is not None)
    assert job.spec.source
    check_moved_base(job.spec.source)
    if of_run:
        round_as_exported(job.lazy_model, job.spec.source, hardware.DTYPES[job.machine.precision])
    tasks = EvalTasks(job, world) if recipe.train.eval_tasks else None
    planned = plan(job, world)
    for note in planned.kernels.notes:
        log.info(note)
    reference = _reference_pass(job, world, of_run or _run_of(recipe)) if recipe.objective.has_reference else None
    if reference:
        reference.before_building()
    module = build(job, planned, world)
    if reference:
        reference.give_to(module)
    line = _evaluation_of(job, module, tasks).of_the_recipe(step=0)
    module.engine.close()
    return line


def _evaluation_of(job: Job, module: TrainModule, tasks: EvalTasks | None) -> Evaluation:
    job = replace(job, recipe=job.recipe.model_copy(update={"log": LogConfig()}))  # no `log.samples` are read
    generator = LiveGenerator(job, ModelMetadata(job.spec, job.lazy_model, job.corpus, job.machine.precision))
    return Evaluation(job, module, source_of(job, module, generator), generator, tasks)


def with_other_rows(recipe: Recipe, rows: Any) -> Recipe:
    """For an evaluation of only these rows."""
    return with_keys(recipe, {"data.eval": rows, "train.eval_tasks": []})


def with_other_tasks(recipe: Recipe, tasks: Any, limit: int | None) -> Recipe:
    """For an evaluation of only these tasks, which needs neither the run's data nor its objective."""
    data = {key: value for key, value in recipe.data if key in ("chat_template", "cache_dir")}
    keys = {"data": data, "objective": {}, "rollout": {}, "train.eval_tasks": tasks, "train.eval_task_limit": limit}
    return with_keys(recipe, keys | {"train.best": None})


def _run_of(recipe: Recipe) -> tuple[Recipe, Path] | None:
    """The run that made the recipe's model, if one did."""
    path = Path(recipe.model.adapter or recipe.model.path or "").expanduser()
    keys = store.saved_recipe(path)
    return (load_recipe(keys), path) if keys else None


def _reference_pass(job: Job, world: World, of_run: tuple[Recipe, Path] | None) -> ReferencePass:
    objective = job.recipe.objective
    if of_run and of_run[0].objective.has_reference:
        recipe, path = of_run
        run = RunFolder.around(path) or RunFolder(path)
        trained = path if (path / MANIFEST).is_file() else run.newest_checkpoint()
        if trained and recipe.objective.reference == objective.reference:
            return ReferencePass(job, world, recipe, run.reference_file, Checkpoint(trained), is_own=True)
    if objective.reference:
        return ReferencePass(job, world, job.recipe)
    raise UserError(
        "The model would be its own reference here, and every reward 0. Evaluate a run that was trained on "
        "preferences, or set objective.reference to the model to compare with."
    )


def recipe_of_run(path: Path) -> tuple[Recipe, tuple[Recipe, Path]]:
    """The recipe that evaluates a run's newest or best checkpoint, and the `of_run` to go with it."""
    keys = store.saved_recipe(path)
    if keys is None:
        raise UserError(
            f"{path} is not a run or a checkpoint. To evaluate any model: distrain eval RECIPE model.path={path}"
        )
    # The saved tokenizer and config already hold all that the other keys asked for.
    model = own_code(keys) | {"path": newest_weights(str(path)), "special_tokens": keys["model"]["special_tokens"]}
    return load_recipe(keys | {"model": model}), (load_recipe(keys), path)
