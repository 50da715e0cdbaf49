"""`distrain export`: a folder that stock libraries load."""

import argparse
import logging
from pathlib import Path

from distrain.cli.arguments import add_base
from distrain.errors import UserError
from distrain.runtime.files import is_vacant
from distrain.runtime.local_paths import refuse_url

log = logging.getLogger(__name__)

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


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
    parser.add_argument("--dtype", choices=[*_PRECISIONS.values(), *_PRECISIONS], help="default: the run's precision")
    add_base(parser)


def run(args: argparse.Namespace) -> None:
    refuse_url(args.out)
    if not Path(args.source).is_dir():
        raise UserError(f"There is no folder {args.source}. Name a run's output_dir or one of its checkpoints.")
    if not is_vacant(args.out):
        raise UserError(f"{args.out} is not an empty folder, and export replaces nothing. Name a new folder.")
    from distrain.commands.saved_runs import open_result
    from distrain.results.export import export

    source, spec = open_result(args.source, args.base)
    if args.merge and not source.is_adapter:
        log.info("%s has no adapter, so there is nothing to merge; it is exported as it is.", args.source)
    if args.adapter_only and not source.is_adapter:
        raise UserError(f"{args.source} has no adapter. Name a LoRA run or its checkpoint, or remove --adapter-only.")
    out = args.out.resolve()
    precision = _PRECISIONS.get(args.dtype, args.dtype)
    export(source, spec, out, merge=args.merge, adapter_only=args.adapter_only, precision=precision)
    log.info("Wrote %s from %s", args.out, source.path)
