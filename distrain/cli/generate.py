"""`distrain generate`: try a result, with the prompt format that it was trained on."""

import argparse

from distrain.cli.arguments import add_base, positive_int
from distrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_FOLDER", help="a run, a checkpoint, a model folder or a hub name")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    add_base(parser)


def run(args: argparse.Namespace) -> None:
    if not args.temperature >= 0:
        raise UserError("--temperature must be 0 or more.")
    from distrain.commands.generate import answer

    print(answer(args.source, args.prompt, args.max_new_tokens, args.temperature, args.base))
