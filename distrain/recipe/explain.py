"""Turns pydantic's findings into a line for each wrong key, with the fix."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from distrain.recipe.foreign import FOREIGN_NAMES
from distrain.recipe.schema import Recipe
from distrain.recipe.section import Section

_KEYS = Recipe.dotted_keys()
_WITH_A_KEY = [theirs for theirs, ours in FOREIGN_NAMES.items() if not ours.startswith("no key")]
_MOST_LINES, _LONGEST_KEY = 20, 100
_TOO_MANY_FOR_A_RECIPE = 200  # wrong keys; another trainer's whole config has fewer


def explain(error: ValidationError) -> str:
    root = _path_of_section(error.title)
    by_key: dict[str, list[Mapping[str, Any]]] = {}
    for finding in error.errors():
        by_key.setdefault(_dotted([*root, *finding["loc"]], finding["type"]), []).append(finding)
    # A wrong item also makes its list too short, and a wrong branch of a union fails the others: the deepest tells.
    outer = {key[: dot.start()] for key in by_key for dot in re.finditer(r"\.", key)}
    wrong = [key for key in by_key if key not in outer]
    unknown = [key for key in wrong if by_key[key][0]["type"] == "extra_forbidden" and "." not in key]
    if len(unknown) > _TOO_MANY_FOR_A_RECIPE:
        return (
            f"This is not a recipe: {len(unknown):,} of its keys are unknown, such as {unknown[0]!r}. Is it a "
            "vocabulary or a data file? `distrain init` lists the bundled recipes."
        )
    lines = [_line(key, by_key[key]) for key in wrong[:_MOST_LINES]]
    if len(wrong) > len(lines):
        lines.append(f"and {len(wrong) - len(lines):,} more")
    return lines[0] if len(lines) == 1 else "The recipe has these errors:\n  " + "\n  ".join(lines)


def _path_of_section(title: str, section: type[Section] = Recipe) -> list[str]:
    """Where a section that was built on its own, such as `OptimConfig(...)`, sits in a recipe."""
    for key in section.model_fields:
        inner = section.section_at(key)
        if inner and (inner.__name__ == title or _path_of_section(title, inner)):
            return [key, *_path_of_section(title, inner)]
    return []


def _dotted(location: list[Any], kind: str) -> str:
    """The location without the labels that pydantic gives to a union's branches."""
    parts: list[str] = []
    for position, part in enumerate(location):
        is_unknown_key = kind == "extra_forbidden" and position == len(location) - 1
        if isinstance(part, int) or is_unknown_key or _without_positions(".".join([*parts, part])) in _KEYS:
            parts.append(str(part)[:_LONGEST_KEY])
    return ".".join(parts)


def _without_positions(key: str) -> str:
    return re.sub(r"\.\d+", "", key)


def _line(key: str, findings: list[Mapping[str, Any]]) -> str:
    first = findings[0]
    if first["type"] == "extra_forbidden":
        return _unknown(key, first["input"])
    if first["type"] == "missing":
        return f"{key} is required; add it to the recipe."
    if first["type"] == "value_error":
        return f"{key or 'recipe'}: {first['ctx']['error']}."
    if first["type"] == "model_type":
        inner = [known for known in _KEYS if known.startswith(f"{key}.")]
        fault = "it is empty, so fill it in or remove it" if first["input"] is None else "it is not a single value"
        return f"{key} holds keys of its own, such as {' and '.join(inner[:2])}; {fault}."
    if first["type"] == "string_type" and isinstance(first["input"], int | float):
        return f"{key} is text; put its value in quotes."
    wanted = " or ".join(dict.fromkeys(_wanted(finding["msg"]) for finding in findings)).replace(" or be ", " or ")
    return f"{key} cannot be {str(first['input'])[:60]!r}; it should {wanted}."


def _wanted(message: str) -> str:
    """From pydantic's "Input should be a valid number, unable to parse ..." or "String should have at least ..."."""
    return re.sub(r"^\w+ should |, unable to .*| after validation.*", "", message)


def _unknown(key: str, value: Any) -> str:
    if "\u00a0" in key:  # YAML takes an indent copied from a web page as part of the key
        return f"{key!r} has a no-break space; type a plain one."
    if _without_positions(key) in _KEYS:
        section, _, name = key.rpartition(".")
        return f"{key} is written with dots, as only an override is. Put {name} inside {section}."
    name = key.rpartition(".")[2].lower().lstrip("-").replace("-", "_")
    if name in FOREIGN_NAMES and FOREIGN_NAMES[name].rpartition(".")[2] != name:
        verb = "there is" if FOREIGN_NAMES[name].startswith("no key") else "it is"
        return f"{key} is another trainer's name. Here {verb} {FOREIGN_NAMES[name]}."
    if isinstance(value, dict) and len(value) == 1 and "." not in key:
        name = str(next(iter(value)))  # as in optimiser.lr=1e-4
        key = f"{key}.{name}"
    plain = _without_positions(key).lower()
    siblings = [known for known in _KEYS if known.rpartition(".")[0] == plain.rpartition(".")[0]]
    nearest = (
        [known for known in _KEYS if known.rpartition(".")[2] == name]
        or difflib.get_close_matches(plain, siblings, n=1, cutoff=0.8)
        or [FOREIGN_NAMES[theirs] for theirs in difflib.get_close_matches(name, _WITH_A_KEY, n=1, cutoff=0.85)]
        or difflib.get_close_matches(plain, _KEYS, n=1, cutoff=0.7)
    )
    if not nearest:
        return f"{key} is not a recipe key; docs/reference.md lists them all."
    return f"{key} is not a recipe key. The nearest is {nearest[0]}; docs/reference.md lists them all."
