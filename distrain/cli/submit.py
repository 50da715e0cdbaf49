"""`distrain submit`: train as a Slurm job that saves and requeues itself until the run is finished."""

import argparse
import logging
import shlex

from distrain.cli.arguments import add_recipe, positive_int
from distrain.recipe import Recipe, SlurmConfig, load_recipe
from distrain.recipe.saved import changes, refuse_changes, saved_form
from distrain.slurm.sbatch import submit
from distrain.slurm.script import job_script, log_folder

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--nodes", type=positive_int, default=1, metavar="N", help="nodes to ask for (default: 1)")
    parser.add_argument("--dry-run", action="store_true", help="print the batch script, and submit nothing")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    from distrain.data import store_datasets

    recipe = store_datasets(recipe)
    _refuse_another_run(recipe)
    if args.dry_run:
        _show(recipe, args.nodes)
        return
    job = submit(job_script(recipe, args.nodes), log_folder(recipe))
    print(f"Submitted batch job {job}")
    log.info("Follow it:       tail -F %s", shlex.quote(str(log_folder(recipe) / f"{job}.log")))
    log.info("Save and stop:   scancel --signal=USR1 %s", job)


def _refuse_another_run(recipe: Recipe) -> None:
    """The job would refuse it too, but only after its wait in the queue."""
    folder = log_folder(recipe).parent
    if not (folder / "recipe.json").is_file() or not any(folder.glob("checkpoints/step-*")):
        return
    refuse_changes(changes(saved_form(load_recipe(folder / "recipe.json")), saved_form(recipe)), folder)


def _show(recipe: Recipe, nodes: int) -> None:
    without_secrets = SlurmConfig(**saved_form(recipe)["slurm"])
    print(job_script(recipe.model_copy(update={"slurm": without_secrets}), nodes), end="")
    if without_secrets != recipe.slurm:
        log.warning("Secrets in the slurm keys are hidden here. A submitted job gets them as they are.")
    if not log_folder(recipe).is_dir():
        log.info("To pass this to sbatch yourself, first: mkdir -p %s", shlex.quote(str(log_folder(recipe))))
