"""`distrain train`: start the local ranks."""

import argparse
import os

from distrain.cli import launcher
from distrain.cli.arguments import positive_int
from distrain.cli.rank import train_here
from distrain.errors import UserError
from distrain.recipe import load_recipe
from distrain.runtime.environment import prepare_environment
from distrain.runtime.rendezvous import rank_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="[RECIPE] key=value", help="a recipe file, overrides, or both")
    parser.add_argument("--ranks", type=positive_int, metavar="N", help="default: one per GPU, or one on a CPU")
    parser.add_argument(
        "--share-gpus", action="store_true", help="allow more --ranks than GPUs, with real NCCL, for debugging"
    )
    parser.add_argument("--overwrite", action="store_true", help="remove what an earlier run wrote to output_dir")


def run(args: argparse.Namespace) -> int:
    if not args.words:
        raise UserError("Name a recipe, or give its keys: distrain train model.path=NAME data.train=FILE")
    has_file = "=" not in args.words[0] or os.path.isfile(args.words[0])  # noqa: PTH113  # Path raises on long text
    recipe = load_recipe(args.words[0], args.words[1:]) if has_file else load_recipe({}, args.words)
    recipe.data.require_train()
    if started := {**os.environ, **rank_environment(os.environ)}.get("WORLD_SIZE"):
        if args.ranks not in (None, int(started)):
            raise UserError(
                f"--ranks is {args.ranks}, but a launcher has already started {started}. Leave --ranks out."
            )
        if args.share_gpus:
            raise UserError("--share-gpus starts its own ranks, but a launcher has already started them. Use only one.")
        return train_here(recipe, args.overwrite)
    shared_gpus = _gpus_to_share(args.ranks) if args.share_gpus else 0
    ranks = args.ranks or max(launcher.ranks_that_accelerate_dropped(), _gpus())
    if ranks == 1:
        return train_here(recipe, args.overwrite)
    words = ["train", *["--overwrite"] * args.overwrite, *args.words]
    return launcher.supervise(words, ranks, recipe.output_dir, shared_gpus)


def _gpus_to_share(ranks: int | None) -> int:
    if not ranks:
        raise UserError("--share-gpus needs the number of ranks to start. Add --ranks N.")
    if not (gpus := _gpus()):
        raise UserError("--share-gpus found no GPU. Leave it out to run the ranks on CPUs.")
    return gpus


def _gpus() -> int:
    prepare_environment()
    import torch

    from distrain.runtime.hardware import default_device

    return torch.cuda.device_count() if default_device().type == "cuda" else 0
