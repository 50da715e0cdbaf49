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
    """The names that any pattern matches, less those that a pattern with a `!` before it does.

    A pattern that matches none is refused, as the recipe's `key`.
    """
    return select_tensors(patterns, {name: [name] for name in names}, key, kind)


def select_tensors(
    patterns: Sequence[str], aliases: Mapping[str, Sequence[str]], key: str, kind: str = "weight"
) -> set[str]:
    """`select` for tensors, each listed with all of its names: a tied head is matched as the embedding that it is."""
    first = {alias: name for name, names in aliases.items() for alias in names}
    chosen: set[str] = set()
    excepted: set[str] = set()
    for pattern in patterns:
        found = {name for alias, name in first.items() if matches(pattern.removeprefix("!"), alias)}
        if not found:
            raise _unmatched(pattern, first, key, kind)
        (excepted if pattern.startswith("!") else chosen).update(found)
    if excepted and not chosen:
        raise UserError(f'{key} has only exceptions. For all but those, put "*" before them.')
    return chosen - excepted


def _unmatched(pattern: str, names: Collection[str], key: str, kind: str) -> UserError:
    parts = sorted({part for name in names for part in name.split(".") if not part.isdecimal()})
    return UserError(
        f"{key}: {pattern!r} matches no {kind} that it applies to. Their names are like "
        f"{next(iter(names), 'none')}, with these parts: {', '.join(parts)}."
        + "".join(f" Did you mean {part}?" for part in difflib.get_close_matches(pattern, parts, n=1))
    )
