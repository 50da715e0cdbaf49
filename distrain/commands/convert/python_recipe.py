"""Writes a converted recipe as Python, with a report of what did not carry over."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distrain
from distrain.commands.convert.arguments import Arguments
from distrain.commands.convert.sections import recipe_keys
from distrain.errors import UserError
from distrain.recipe import Recipe, load_recipe
from distrain.recipe.section import Section
from distrain.runtime.secrets import redact

_WIDTH = 118


@dataclass(frozen=True)
class Converted:
    """A converted recipe: its Python source, and the lines that report what did not carry over."""

    source: str
    report: list[str]


def convert(path: Path, ranks: int) -> Converted:
    theirs = Arguments(path)
    keys = recipe_keys(theirs, ranks)
    if not theirs.read:
        raise UserError(f"{path} has none of Trainer's keys, such as learning_rate, at its top. Is it the right file?")
    try:
        load_recipe(keys)
    except UserError as error:
        raise UserError(f"{path} does not make a valid recipe. {error}") from None
    report = _report(theirs)
    classes: set[str] = set()
    call = _call(Recipe, keys, classes)
    trainer = "TRL" if theirs.is_trl else theirs.trainer
    parts = [
        f'"""Converted from a file of {trainer}. What did not carry over is listed at the end."""',
        f"from distrain import {', '.join(sorted(classes))}",
        f"recipe = {call}",
        "".join(f"# {line}\n" for line in report),
    ]
    return Converted("\n\n".join(parts), report)


def _report(theirs: Arguments) -> list[str]:
    """Names the file's keys but never their values, which may be secrets."""
    lines = list(theirs.notes)
    if defaults := [f"{setting} {value}" for setting, value in theirs.defaults_taken.items()]:
        lines += textwrap.wrap(f"Its trainer's defaults: {', '.join(defaults)}", _WIDTH, subsequent_indent="  ")
    if lost := theirs.lost():
        lines += ["Not carried over:", *(f"  {key}: {reason}" for key, reason in lost.items())]
    if idle := theirs.not_needed():
        lines += textwrap.wrap(f"Off, or not needed here: {', '.join(map(str, idle))}", _WIDTH, subsequent_indent="  ")
    # A line break in a key would end the comment, and the rest would run.
    return [redact("".join(char if char.isprintable() else "?" for char in line)) for line in lines]


def _call(section: type[Section], keys: dict[str, Any], classes: set[str]) -> str:
    name = section.__name__ if section.__name__ in distrain.__all__ else "dict"
    classes |= {name} - {"dict"}
    arguments = [
        f"{key}={_value(section.section_at(key), value, classes)}" for key, value in keys.items() if value != {}
    ]
    if len(one_line := f"{name}({', '.join(arguments)})") <= _WIDTH - 24:
        return one_line
    return f"{name}(\n" + "".join(textwrap.indent(f"{text},\n", "    ") for text in arguments) + ")"


def _value(section: type[Section] | None, value: Any, classes: set[str]) -> str:
    if section and isinstance(value, dict):
        return _call(section, value, classes)
    if isinstance(value, list):
        return f"[{', '.join(_value(section, item, classes) for item in value)}]"
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)  # also a Python string, in the usual double quotes
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
