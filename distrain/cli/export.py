"""`distrain export`: a folder that stock libraries load."""

import argparse
from pathlib import Path

from distrain.cli.arguments import add_base
from distrain.commands.export import DTYPE_NAMES, export_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN_OR_CHECKPOINT", help="a run (its newest or best checkpoint), a checkpoint or final/"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--merge", action="store_true", help="merge the LoRA adapter into its base model")
    form.add_argument(
        "--adapter-only", action="store_true", help="write the adapter alone, even if its base differed in training"
    )
    parser.add_argument("--dtype", choices=DTYPE_NAMES, help="default: the run's precision")
    parser.add_argument(
        "--average", metavar="N", type=int, help="write the mean of the last N checkpoints, with any adapter merged"
    )
    add_base(parser)


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("merge", "adapter_only", "dtype", "base", "average")}
    export_run(args.source, args.out, **options)
