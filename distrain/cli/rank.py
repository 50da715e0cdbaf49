"""`python -m distrain RECIPE`: train in this process, as one of the ranks that a launcher has started or alone."""

import argparse
import logging
import os
import threading

from distrain.cli import launcher
from distrain.cli.arguments import add_recipe
from distrain.cli.failure import end_when_a_peer_fails
from distrain.recipe import Recipe, load_recipe
from distrain.runtime.environment import prepare_environment

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--overwrite", action="store_true", help="remove what an earlier run wrote to output_dir")


def run(args: argparse.Namespace) -> int:
    recipe = load_recipe(args.recipe, args.overrides)
    recipe.data.require_train()
    ranks = launcher.ranks_that_accelerate_dropped()
    if ranks > 1:
        log.info(
            "accelerate was asked for %d processes but started one, as it does on CPUs; starting the %d.", ranks, ranks
        )
        words = [args.recipe, *args.overrides, *["--overwrite"] * args.overwrite]
        return launcher.supervise(words, ranks, recipe.output_dir)
    return train_here(recipe, args.overwrite)


def train_here(recipe: Recipe, overwrite: bool) -> int:
    prepare_environment()
    from distrain.training.trainer import train

    done = threading.Event()
    if "WORLD_SIZE" in os.environ or "SLURM_PROCID" in os.environ:
        end_when_a_peer_fails(done)
    train(recipe, overwrite=overwrite, raises_interrupt=False)
    done.set()
    return 0
