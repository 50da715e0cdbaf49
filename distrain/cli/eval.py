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
    is_run = Path(args.recipe).is_dir()
    recipe = None if is_run else load_recipe(args.recipe, args.overrides)
    from distrain.commands.evaluate import evaluate_model, evaluate_run
    from distrain.training.reporting import evaluation_words

    line = evaluate_model(recipe, args.base) if recipe else evaluate_run(Path(args.recipe), args.overrides, args.base)
    if line:
        print(json.dumps(line) if args.json else evaluation_words(line))
