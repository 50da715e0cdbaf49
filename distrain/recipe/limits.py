"""How deep and how large settings may be. Past that, the code that copies, checks and saves them would not return."""

from collections.abc import Iterable
from typing import Any

import yaml
from pydantic import BaseModel

from distrain.errors import UserError

MAX_DEPTH = 32
MAX_FILE_BYTES = 1 << 20
MAX_RECIPE_BYTES = 16 << 20  # of one that Python builds, which may list many files


def nested_too_deeply(source: object) -> UserError:
    return UserError(f"{source} is nested too deeply: the limit for settings is {MAX_DEPTH} levels. Flatten it.")


def check_limits(settings: Any, source: object, most_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuses plain values, sections or YAML nodes that are too deep, hold themselves, or are too large written out.

    A value that is in several places, as by a YAML alias, counts each time and is visited once.
    """
    known: dict[int, tuple[int, int]] = {}  # by id
    enclosing: list[int] = []

    def size_and_depth(value: Any) -> tuple[int, int]:
        if (items := _items(value)) is None:
            text = value.value if isinstance(value, yaml.ScalarNode) else value
            return 1 + (len(text) if isinstance(text, str) else 1), 0
        if id(value) in enclosing:
            raise UserError(f"{source} has a value that holds itself, as a YAML alias within its anchor. Remove it.")
        if id(value) not in known and len(enclosing) < MAX_DEPTH:
            enclosing.append(id(value))
            inner = [(1, 0), *map(size_and_depth, items)]
            known[enclosing.pop()] = sum(size for size, _ in inner), 1 + max(depth for _, depth in inner)
        if id(value) not in known or len(enclosing) + known[id(value)][1] > MAX_DEPTH:
            raise nested_too_deeply(source)
        return known[id(value)]

    if size_and_depth(settings)[0] > most_bytes:
        raise UserError(
            f"{source} is larger than {most_bytes >> 20} MiB, the limit for settings, with its aliases and repeated "
            "values written out. Remove some."
        )


def _items(value: Any) -> Iterable[Any] | None:
    """What a container holds, with a mapping's keys. None for a single value."""
    if isinstance(value, BaseModel):
        return vars(value).values()
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return value.value
    return value if isinstance(value, list | tuple) else None
