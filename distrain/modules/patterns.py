"""Patterns that name parameters in a recipe, such as `embed_tokens`, `layers.[0-3]` or `layers.1?.mlp`."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from distrain.errors import UserError


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches a run of whole dotted parts of the name, with the shell's `*`, `?` and `[0-9]`."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(all(map(fnmatchcase, parts[at:], wanted)) for at in range(len(parts) - len(wanted) + 1))


def select(patterns: Sequence[str], names: Collection[str], key: str, kind: str = "weight") -> set[str]:
    """The names that any pattern matches. A pattern that matches none is refused, as the recipe's `key`."""
    found = {pattern: {name for name in names if matches(pattern, name)} for pattern in patterns}
    if unmatched := [pattern for pattern in patterns if not found[pattern]]:
        parts = sorted({part for name in names for part in name.split(".") if not part.isdecimal()})
        nearest = difflib.get_close_matches(unmatched[0], parts, n=1)
        raise UserError(
            f"{key}: {unmatched[0]!r} matches no {kind} that it applies to. Their names are like "
            f"{next(iter(names), 'none')}, with these parts: {', '.join(parts)}."
            + "".join(f" Did you mean {part}?" for part in nearest)
        )
    return set().union(*found.values())


def select_tensors(patterns: Sequence[str], aliases: Mapping[str, Sequence[str]], key: str) -> set[str]:
    """`select` for tensors, each listed with all of its names: a tied head is matched as the embedding that it is."""
    first = {alias: name for name, names in aliases.items() for alias in names}
    return {first[alias] for alias in select(patterns, first, key)}
