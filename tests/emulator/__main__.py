"""Runs a command with emulated H100s in each Python process that it starts.

python -m tests.emulator --gpus 2 distrain train recipes/moe_pretrain.py train.steps=40
"""

import argparse
import os
import sys

from tests import emulator

parser = argparse.ArgumentParser(
    "python -m tests.emulator", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--gpus", type=int, default=1, help="default: 1")
parser.add_argument("--gib", type=float, help="the memory of each; default: an H100's")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if problem := emulator.why_unavailable() or (None if args.command else "name a command"):
    parser.error(problem)
os.environ.update(emulator.environment(args.gpus) | ({emulator.GIB: str(args.gib)} if args.gib else {}))
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
os.execvp(args.command[0], args.command)
