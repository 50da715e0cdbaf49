"""`distrain eval`: the loss, perplexity and benchmark scores of `model.path`, or of a run's model."""

import argparse
import json
from pathlib import Path

from distrain.cli.arguments import add_base, add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import load_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, metavar="RECIPE_OR_RUN")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--tasks", metavar="A,B", help="score only these tasks of lm-evaluation-harness, by name or YAML file"
    )
    parser.add_argument("--limit", type=positive_int, metavar="N", help="the documents of each task to score")
    add_base(parser)


def run(args: argparse.Namespace) -> None:
    recipe = None if Path(args.recipe).is_dir() else load_recipe(args.recipe, args.overrides)
    import torch.distributed as dist

    from distrain.commands.evaluate import evaluate_model, recipe_of_run, with_other_tasks
    from distrain.training.reporting import evaluation_words

    of_run = None
    if recipe is None:
        recipe, of_run = recipe_of_run(Path(args.recipe))
        recipe = load_recipe(recipe, args.overrides)
    if args.tasks is not None:
        has_own_limit = any(word.startswith("train.eval_task_limit=") for word in args.overrides)
        recipe = with_other_tasks(recipe, args.tasks, recipe.train.eval_task_limit if has_own_limit else None)
    if args.limit:
        recipe = load_recipe(recipe, [f"train.eval_task_limit={args.limit}"])
    if (args.limit or args.tasks is not None) and not recipe.train.eval_tasks:
        raise UserError("There is no task to score. Name some, as in --tasks piqa,arc_easy.")
    line = evaluate_model(recipe, args.base, of_run)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(line) if args.json else evaluation_words(line))
