"""The `distrain` command. Each sub-command is a module with `add_arguments(parser)` and `run(args)`.

They import torch inside `run`, once the recipe has been checked.
"""

import argparse
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from distrain.cli.failure import report
from distrain.runtime import console

COMMANDS = {
    "train": "train on local ranks, on GPUs or CPUs",
    "submit": "train as a Slurm job",
    "data": "tokenize, and show what will be learned",
    "plan": "say whether a run fits, and on which layout",
    "inspect": "show parameters by dtype, what trains and what gets a gradient",
    "verify": "prove the promises on this model and machine",
    "eval": "print the loss and perplexity of a model or run",
    "export": "write a folder that stock libraries load",
    "generate": "try a result, with the prompt format it was trained on",
    "plot": "draw a run's curves and expert load",
    "init": "list or copy bundled recipes; convert TrainingArguments",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A recipe in place of a command trains it in this process."""
    console.write_utf8()
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help", "--version"):
        _overview().parse_args(words or ["--help"])
    name = words.pop(0) if words[0] in COMMANDS else None
    command = importlib.import_module(f"distrain.cli.{name or 'rank'}")
    parser = argparse.ArgumentParser(
        f"distrain {name or ''}".strip(), description=COMMANDS.get(name or ""), allow_abbrev=False
    )
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(words)
    console.log_to(sys.stderr)
    try:
        return command.run(args) or 0
    except BrokenPipeError as error:  # as in `distrain data --json | head`
        if name in (None, "train"):
            return report(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distrain",
        usage="distrain COMMAND [--help] ...\n       accelerate launch -m distrain RECIPE [key=value ...]",
        epilog="commands:\n" + "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("distrain"))
    return parser
