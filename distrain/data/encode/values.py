"""A record's values, checked for type as they are taken."""

import json
import re
from functools import cached_property
from typing import Any

import numpy as np

from distrain.data.encode.findings import CONTEXT, LEARNED, SELECTS, Findings
from distrain.data.read.fields import (
    CHAT_FIELDS,
    MASKS,
    PAIR_FIELDS,
    PANDAS_CALL,
    REASONING_FIELDS,
    is_missing,
)
from distrain.data.read.records import TOO_DEEP, RowError, is_too_deep
from distrain.data.read.suspect_fields import is_setting

_LIST_FIELDS = frozenset((*CHAT_FIELDS, *MASKS, "input_ids", "labels", "attention_mask", "tools", "functions"))
_LIST_FIELDS |= {"history", "chat_template_kwargs"}
_ROLES = dict.fromkeys(("text", "completion", "output", "history", *REASONING_FIELDS, "input_ids", "labels"), LEARNED)
_ROLES |= dict.fromkeys((*MASKS, "attention_mask"), SELECTS)
_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number", str: "text"}
_KINDS[np.ndarray] = "a list of numbers"
_PYTHON_LIST = re.compile(r"\[\s*(\{?'|\[\s*'|array\(|-?\d+\s+[-\d.]|True|False)")


class Values:
    """A record's fields by our names. Null and NaN count as absent, as does an empty cell where a list belongs."""

    def __init__(self, record: dict[str, Any], findings: Findings) -> None:
        self.record, self.findings, self.names = record, findings, findings.names
        self.theirs = dict(self.names.renaming(tuple(record)))
        self.values = {
            ours: value
            for ours, theirs in self.theirs.items()
            if not is_missing(value := record[theirs])
            and not (ours in _LIST_FIELDS and isinstance(value, str) and not value)
        }
        self.taken: set[str] = set()  # by the record's names
        self.has_messages = False  # whether a list of messages was taken
        self.is_formatted = False  # whether data.prompt_format made the prompt
        self._added: dict[str, str] = {}  # the record's name of a field that is part of another, by ours for that

    @cached_property
    def shape(self) -> str:
        shape = self.names.shape(self.values)
        if shape is None:
            raise self.names.no_shape(self.record)
        return shape

    def take(self, name: str, absent: Any = None) -> Any:
        """A field's value. `unused.py` judges the fields that nothing took."""
        if name not in self.values:
            return absent
        self.taken.add(self.theirs[name])
        if name in self._added:
            self.taken.add(self._added[name])
        return self.values[name]

    def rename(self, name: str, new_name: str, new_value: Any = None) -> None:
        value = self.values.pop(name)
        self.values[new_name], self.theirs[new_name] = value if new_value is None else new_value, self.theirs.pop(name)

    def add_to(self, name: str, other: str) -> None:
        """Makes the text of `other` the last paragraph of the field `name`, which may be absent."""
        before, more = self.text(name, take=False), self.text(other, take=False)
        self.values[name] = f"{before}\n\n{more}" if before.strip() and before != more else more
        self.theirs.setdefault(name, self.theirs[other])
        self._added[name] = self.theirs[other]

    def note_roles(self) -> None:
        roles = dict.fromkeys(PAIR_FIELDS, LEARNED) if self.names.takes_pairs else _ROLES
        for ours, theirs in self.theirs.items():
            if theirs in self.taken:
                self.findings.add(roles.get(ours, CONTEXT), theirs)

    def reasoning(self) -> str:
        """The reasoning that a row has beside its answer. `reasoning: "on"` is a setting, and a list is no text."""
        for name in REASONING_FIELDS:
            if isinstance(text := self.values.get(name), str) and text.strip() and not is_setting(text):
                return self.text(name)
        return ""

    def text(self, name: str, *, take: bool = True) -> str:
        return as_text(self.take(name, "") if take else self.values.get(name, ""), self.theirs.get(name, name))

    def items(self, name: str) -> list[Any]:
        return as_list(self.take(name, []), self.theirs.get(name, name))

    def integers(self, name: str) -> np.ndarray:
        array = self.take(name) if isinstance(self.values[name], np.ndarray) else self._listed_integers(name)
        if len(array) and not -(2**31) <= array.min() <= array.max() < 2**31:
            raise RowError(f"field {self.theirs[name]!r} has a number that is past any vocabulary. Correct it")
        return array.astype(np.int32)

    def _listed_integers(self, name: str) -> np.ndarray:
        items = self.items(name)
        allowed = {int, bool} if "mask" in name else {int}
        if not set(map(type, items)) <= allowed:
            at = next(at for at, item in enumerate(items) if type(item) not in allowed)
            raise wrong_type(f"{self.theirs[name]}[{at}]", items[at], "a whole number")
        return np.array(items)


def as_text(value: Any, field: str) -> str:
    if type(value) is int:  # it has one spelling, unlike 1.10 or true
        return str(value)
    if not isinstance(value, str):
        raise wrong_type(field, value, "text in quotes")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"field {field!r} has half of a character ({value[error.start]!a}), as when an emoji is cut. Remove it"
            ) from None
    return value


def as_list(value: Any, field: str) -> list[Any]:
    """CSV cells, and many data sets, hold a list as JSON text."""
    if isinstance(parsed := from_json_text(value), list):
        return parsed
    if isinstance(value, str) and _PYTHON_LIST.match(value):
        raise RowError(f"field {field!r} is a list as Python prints it (as to_csv does), not JSON. {PANDAS_CALL}")
    raise wrong_type(field, value, "a list (or a list as JSON text)")


def from_json_text(value: Any) -> Any:
    """The list or object that `value` spells, else `value` itself."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else None
    except ValueError:
        return value
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if not isinstance(parsed, dict | list):
        return value
    if is_too_deep(parsed):
        raise RowError(TOO_DEEP)
    return parsed


def wrong_type(field: str, value: Any, needed: str) -> RowError:
    kind = "null or missing" if value is None else _KINDS.get(type(value), f"of type {type(value).__name__}")
    shown = f" ({value})" if isinstance(value, int | float) else ""
    return RowError(f"field {field!r} is {kind}{shown}, but must be {needed}. Correct it, or remove the row")
