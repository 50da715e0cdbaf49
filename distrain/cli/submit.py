"""`distrain submit`: train as a Slurm job that saves and requeues itself until the run is finished."""

import argparse
import logging
import shlex

from distrain.cli.arguments import add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import Recipe, SlurmConfig, load_recipe
from distrain.recipe.saved import SHELL_KEYS, changes, refuse_changes, saved_form
from distrain.runtime.secrets import HIDDEN
from distrain.slurm.sbatch import submit
from distrain.slurm.script import job_folder, job_script

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--nodes", type=positive_int, default=1, metavar="N", help="nodes to ask for (default: 1)")
    parser.add_argument("--dry-run", action="store_true", help="print the batch script, and submit nothing")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    _refuse_hidden_secrets(recipe.slurm)
    from distrain.data import store_datasets

    recipe = store_datasets(recipe)
    _refuse_another_run(recipe)
    if args.dry_run:
        _show(recipe, args.nodes)
        return
    logs = job_folder(recipe).slurm
    job = submit(job_script(recipe, args.nodes), logs)
    print(f"Submitted batch job {job}")
    log.info("Follow it:       tail -F %s", shlex.quote(str(logs / f"{job}.log")))
    log.info("Save and stop:   scancel --signal=USR1 %s", job)


def _refuse_hidden_secrets(slurm: SlurmConfig) -> None:
    for key in SHELL_KEYS:
        if redacted := [line for line in getattr(slurm, key) if HIDDEN in line]:
            raise UserError(
                f"slurm.{key} is from a saved recipe, which leaves secrets out: {redacted[0]}\n"
                f"Submit the original recipe, or replace {HIDDEN} by a $VARIABLE from your environment."
            )


def _refuse_another_run(recipe: Recipe) -> None:
    """The job would refuse it too, but only after its wait in the queue."""
    folder = job_folder(recipe)
    if folder.recipe_file.is_file() and folder.saved_steps():
        refuse_changes(changes(saved_form(load_recipe(folder.recipe_file)), saved_form(recipe)), folder.path)


def _show(recipe: Recipe, nodes: int) -> None:
    without_secrets = SlurmConfig(**saved_form(recipe)["slurm"])
    print(job_script(recipe.model_copy(update={"slurm": without_secrets}), nodes), end="")
    if without_secrets != recipe.slurm:
        log.warning("Secrets in the slurm keys are hidden here. A submitted job gets them as they are.")
    if not (logs := job_folder(recipe).slurm).is_dir():
        log.info("To pass this to sbatch yourself, first: mkdir -p %s", shlex.quote(str(logs)))
