"""`distrain eval`: the loss and perplexity of `model.path`, or of a run's model."""

import argparse
import json
from pathlib import Path

from distrain.cli.arguments import add_base, add_recipe
from distrain.recipe import load_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, metavar="RECIPE_OR_RUN")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_base(parser)


def run(args: argparse.Namespace) -> None:
    recipe = None if Path(args.recipe).is_dir() else load_recipe(args.recipe, args.overrides)
    import torch.distributed as dist

    from distrain.commands.evaluate import evaluate_model, recipe_of_run
    from distrain.training.reporting import evaluation_words

    of_run = None
    if recipe is None:
        recipe, of_run = recipe_of_run(Path(args.recipe))
        recipe = load_recipe(recipe, args.overrides)
    line = evaluate_model(recipe, args.base, of_run)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(line) if args.json else evaluation_words(line))
