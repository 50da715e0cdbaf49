"""Trains a recipe: starts or resumes its run, and takes the steps of its batch source until the end or a stop."""

import logging
import sys
from contextlib import closing
from typing import Any

from distrain.recipe import Recipe
from distrain.runtime import console, failures
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World, join
from distrain.training.loop import training_steps
from distrain.training.run import Run
from distrain.training.start import started

log = logging.getLogger(__name__)


def train(recipe: Recipe, *, overwrite: bool = False, raises_interrupt: bool = True) -> dict[str, Any]:
    """Returns what `status.json` then holds. Without `raises_interrupt`, Ctrl-C is a stop like any other."""
    with failures.explaining():
        world = join(recipe.layout.timeout_minutes)
        console.log_to(sys.stdout, silent=world.rank > 0)
        stop = StopRequest(world.size)
        status = train_on(world, recipe, overwrite=overwrite, stop=stop)
        if raises_interrupt and any(world.gather(stop.is_interrupt)):
            raise KeyboardInterrupt
        return status


def train_on(
    world: World, recipe: Recipe, *, overwrite: bool = False, stop: StopRequest | None = None
) -> dict[str, Any]:
    folder = RunFolder(recipe.output_dir)
    with started(recipe, world, overwrite=overwrite) as start:
        if start:
            with stop or StopRequest(world.size) as request:  # until here a signal ends the process, at no loss
                _train(Run(start, world, request))
        else:
            log.info(
                "The run in %s is already finished; its result is %s. --overwrite starts it again.",
                *(folder.path, folder.final),
            )
        return world.on_rank0(folder.status)


def _train(run: Run) -> None:
    with run.watched():
        run.begin()
        if reason := take_steps(run):
            run.stop(reason)
        else:
            run.finish()
    run.module.engine.close()


def take_steps(run: Run) -> str | None:
    """The recipe's own loop. Returns what stopped it before its end, if anything."""
    with closing(training_steps(run.module, run.source, run.job.schedule, run.progress, run.keeping_the_step)) as steps:
        while not (run.is_complete or run.reason_to_stop):
            with run.profiling():
                report = next(steps)
            run.after_step(report)
    return run.stopped_by if run.is_complete else run.reason_to_stop
