"""Arguments that several commands take."""

import argparse


def add_recipe(parser: argparse.ArgumentParser, metavar: str = "RECIPE") -> None:
    """Gives `args.recipe` and `args.overrides`, for `load_recipe`."""
    parser.add_argument("recipe", metavar=metavar, help="a .py, .json, .yaml or .toml recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="change a key, such as optim.lr=2e-4")


def add_base(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", metavar="PATH", help="where the run's base model is now, if it has moved")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)
