"""`distrain inspect`: parameters by dtype, what trains, and what gets a gradient."""

import argparse
import shutil
from pathlib import Path

from distrain.cli.arguments import add_recipe
from distrain.errors import UserError
from distrain.recipe import load_recipe
from distrain.runtime.local_paths import refuse_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--graph", type=Path, metavar="FILE", help="write the autograd graph to FILE.dot or FILE.svg")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    if args.graph:
        _refuse_unwritable(args.graph)
    from distrain.commands.inspect import inspect_recipe

    print("\n".join(inspect_recipe(recipe, args.graph)))


def _refuse_unwritable(graph: Path) -> None:
    refuse_url(graph)
    if graph.suffix.lower() not in (".dot", ".gv", ".svg"):
        raise UserError(f"--graph writes DOT or SVG; let {graph} end in .dot or .svg.")
    if graph.suffix.lower() == ".svg" and not shutil.which("dot"):
        raise UserError("SVG needs Graphviz's dot program (apt install graphviz). A .dot file needs nothing.")
    if not graph.parent.is_dir():
        raise UserError(f"--graph: there is no folder {graph.parent}. Make it first.")
