"""Our names for a record's fields, and the shape that they make."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from distrain.data.read.records import RowError
from distrain.errors import UserError

CHAT_FIELDS = ("messages", "conversations", "conversation")
# The first that fits is taken: Alpaca rows also have a `text`, and many chats a `prompt`.
_SHAPES = (
    ("ids", ("input_ids",)),
    *(("chat", (name,)) for name in CHAT_FIELDS),
    ("completion", ("prompt", "completion")),
    ("instruction", ("instruction", "output")),
    ("instruction", ("input", "output")),
    ("formatted", ("output",)),
    ("formatted", ("completion",)),
    ("text", ("text",)),
)
_OPTIONAL_FIELDS = ("labels", "attention_mask", "tools", "system", "history")
OUR_FIELDS = frozenset(name for _, needed in _SHAPES for name in needed) | frozenset(_OPTIONAL_FIELDS)


def fold(name: str) -> str:
    return name.strip().lstrip("\ufeff").casefold()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


class FieldNames:
    def __init__(self, columns: Mapping[str, str], format_fields: Collection[str] = ()) -> None:
        self.columns = {fold(ours): theirs for ours, theirs in columns.items()}
        self._format_fields = {fold(name) for name in format_fields}
        self._known = OUR_FIELDS | self._format_fields
        self._renamings: dict[tuple[str, ...], dict[str, str]] = {}
        for ours in self.columns.keys() - self._known:
            raise UserError(
                f"columns has the key {ours!r}. Its keys are our names ({', '.join(sorted(self._known))}) and its "
                'values are the file\'s: {"prompt": "question", "completion": "answer"}.'
            )
        self._shapes = self._possible_shapes()
        self._needs = [(shape, frozenset(needed)) for shape, needed in self._shapes]

    def _possible_shapes(self) -> list[tuple[str, tuple[str, ...]]]:
        """A mapping says which shape the user means, whatever other fields the rows have."""
        meant = {shape for shape, needed in _SHAPES if self.columns.keys() & needed}
        if meant & {"completion", "instruction"}:
            meant.add("formatted")
        shapes = [pair for pair in _SHAPES if pair[0] in meant or not meant]
        shapes = [pair for pair in shapes if self._format_fields or pair[0] != "formatted"]
        return sorted(shapes, key=lambda pair: -len(self.columns.keys() & pair[1]))

    def uses(self, name: str) -> bool:
        return fold(name) in self._known or fold(name) in map(fold, self.columns.values())

    def renaming(self, names: Sequence[str]) -> dict[str, str]:
        """Our name to the record's own, for each field that is used."""
        names = tuple(names)
        if names not in self._renamings:
            if len(self._renamings) > 1000:
                self._renamings.clear()
            self._renamings[names] = self._rename(names)
        return self._renamings[names]

    def _rename(self, names: tuple[str, ...]) -> dict[str, str]:
        taken = {fold(theirs) for theirs in self.columns.values()} - self._format_fields
        wanted = {name: name for name in self._known - taken} | self.columns
        renaming = {}
        for ours, theirs in wanted.items():
            matches = [name for name in names if fold(name) == fold(theirs)]
            if ours in self.columns and theirs in matches:
                matches = [name for name in matches if name == theirs]
            if len(matches) > 1:
                raise RowError(f"the fields {_listed(matches)} have the same name. Rename or remove one of them")
            if matches:
                renaming[ours] = matches[0]
        return renaming

    def shape(self, present: Collection[str]) -> str | None:
        """The shape that these fields, by our names, make."""
        return next((shape for shape, needed in self._needs if needed.issubset(present)), None)

    def no_shape(self, record: Mapping[str, Any]) -> RowError:
        renaming = self.renaming(list(record))
        for ours, theirs in self.columns.items():
            if ours not in renaming:
                close = difflib.get_close_matches(theirs, list(record), n=1)
                return RowError(
                    f"there is no field {theirs!r}, which columns names; the fields are {_listed(record)}. "
                    + (f"Did you mean {close[0]!r}? " if close else "")
                    + "Correct columns or the row"
                )
        for _, needed in self._shapes:
            if all(name in renaming for name in needed):
                empty = next(renaming[name] for name in needed if is_blank(record[renaming[name]]))
                return RowError(f"field {empty!r} is null or empty. Fill it in, or remove the row")
        return RowError(f"{self._what_is_missing(record, renaming)}. {_SHAPE_HELP}")

    def _what_is_missing(self, record: Mapping[str, Any], renaming: Mapping[str, str]) -> str:
        for _, needed in self._shapes:
            if missing := any(name in renaming for name in needed) and [n for n in needed if n not in renaming]:
                return f"field {missing[0]!r} is missing; the fields are {_listed(record)}"
        for name, value in record.items():
            if isinstance(value, list) and value and isinstance(value[0], dict) and any(map(self.uses, value[0])):
                return f"the rows are wrapped in the field {name!r}; save that list as the whole file"
        return f"the fields ({_listed(record)}) make no known row"


_SHAPE_HELP = (
    "A row has text; prompt and completion; instruction (or input) and output; messages; or input_ids. Map other "
    'names in the source: {"path": ..., "columns": {"prompt": "question", "completion": "answer"}}'
)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
