"""Patterns that name parameters in a recipe, such as `embed_tokens`, `layers.[0-3]` or `layers.1?.mlp`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from distrain.errors import UserError


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches a run of whole dotted parts of the name, with the shell's `*`, `?` and `[0-9]`."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(all(map(fnmatchcase, parts[at:], wanted)) for at in range(len(parts) - len(wanted) + 1))


def select(patterns: Sequence[str], names: Collection[str], key: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is refused, as the recipe's `key`."""
    found = {pattern: {name for name in names if matches(pattern, name)} for pattern in patterns}
    if unmatched := [pattern for pattern in patterns if not found[pattern]]:
        parts = sorted({part for name in names for part in name.split(".") if not part.isdecimal()})
        raise UserError(
            f"{key}: {unmatched[0]!r} matches no weight that it applies to. Their names are like "
            f"{next(iter(names), 'none')}, with these parts: {', '.join(parts)}."
        )
    return set().union(*found.values())
