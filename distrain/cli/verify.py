"""`distrain verify`: run a few steps of a recipe, and say promise by promise whether it holds."""

import argparse
import textwrap

from distrain.cli.arguments import add_recipe
from distrain.recipe import load_recipe

_WORDS = {True: "holds", False: "FAILS", None: "not checked"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(args: argparse.Namespace) -> int:
    recipe = load_recipe(args.recipe, args.overrides)
    from distrain.commands.verify import verify

    findings = verify(recipe)
    for number, (promise, finding) in enumerate(findings.items(), 1):
        print(f"{number}. {promise}: {_WORDS[finding.holds]}")
        print(textwrap.fill(finding.evidence, 110, initial_indent="   ", subsequent_indent="   "))
    return 1 if any(finding.holds is False for finding in findings.values()) else 0
