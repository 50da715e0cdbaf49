"""`distrain generate`: try or score a result, with the prompt format that it was trained on."""

import argparse
import json
import logging
import os
from pathlib import Path

from distrain.cli.arguments import add_base, positive_int
from distrain.errors import UserError
from distrain.runtime.files import remove_partials, write_atomically
from distrain.runtime.local_paths import refuse_url

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_FOLDER", help="a run, a checkpoint, a model folder or a hub name")
    parser.add_argument("prompt", metavar="PROMPT", type=_text, nargs="?")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="a prompt on each line, or rows as for training, whose last answer is left out",
    )
    parser.add_argument("--system", metavar="TEXT", type=_text, help="the system prompt, for prompts that have none")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.jsonl", help="default: JSON lines on standard output")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    add_base(parser)


def _text(argument: str) -> str:
    """Python keeps the bytes that the locale cannot decode as surrogates, which no tokenizer takes."""
    return argument.encode(errors="surrogateescape").decode()


def run(args: argparse.Namespace) -> None:
    if not args.temperature >= 0:
        raise UserError("--temperature must be 0 or more.")
    if (args.prompt is None) == (args.prompts is None):
        raise UserError("Give either a PROMPT or --prompts FILE.")
    if args.output:
        _refuse_unwritable(args.output)
    from distrain.commands.generate import answer

    options = {name: getattr(args, name) for name in ("system", "max_new_tokens", "temperature", "base")}
    answers = answer(args.source, args.prompt, file=args.prompts, **options)
    lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in answers)
    if args.output:
        remove_partials(args.output)
        write_atomically(args.output, lines)
        log.info("Wrote %d answer(s) to %s", len(answers), args.output)
    else:
        print(lines if args.prompts else answers[0]["generated"] + "\n", end="")


def _refuse_unwritable(output: Path) -> None:
    """Before generating, which may take long. Only the answers of an earlier call are replaced."""
    refuse_url(output)
    if not os.access(output.parent, os.W_OK) or output.is_dir():
        raise UserError(f"Cannot write {output}. Name a file in a folder that exists and may be written to.")
    if output.is_file():
        with output.open("rb") as file:
            first = file.readline()
        if first and not (first.startswith(b'{"prompt": ') and b', "generated": ' in first):
            raise UserError(f"{output} exists, and generate did not write it. Name another file with -o.")
