"""A record's values, checked for type as they are taken."""

import json
import re
from typing import Any

import numpy as np

from distrain.data.encode.findings import CONTEXT, LEARNED, SELECTS, UNUSED, Findings
from distrain.data.read.fields import (
    CHAT_FIELDS,
    HELD_OUT_SPLITS,
    MASKS,
    PAIR_FIELDS,
    PANDAS_CALL,
    fold,
    is_blank,
    is_missing,
)
from distrain.data.read.records import TOO_DEEP, RowError, is_too_deep

_LIST_FIELDS = frozenset((*CHAT_FIELDS, *MASKS, "input_ids", "labels", "attention_mask", "tools", "functions"))
_LIST_FIELDS |= {"history", "chat_template_kwargs"}
_ROLES = dict.fromkeys(("text", "completion", "output", "history", "reasoning_content", "input_ids", "labels"), LEARNED)
_ROLES |= dict.fromkeys((*MASKS, "attention_mask"), SELECTS)
_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number", str: "text"}
_KINDS[np.ndarray] = "a list of numbers"
_PYTHON_LIST = re.compile(r"\[\s*(\{?'|\[\s*'|array\(|-?\d+\s+[-\d.]|True|False)")


class Values:
    """A record's fields by our names. Null and NaN count as absent, as does an empty cell where a list belongs."""

    def __init__(self, record: dict[str, Any], findings: Findings) -> None:
        self.record, self.findings, self.names = record, findings, findings.names
        self.theirs = self.names.renaming(list(record))
        self.values = {
            ours: value
            for ours, theirs in self.theirs.items()
            if not is_missing(value := record[theirs])
            and not (ours in _LIST_FIELDS and isinstance(value, str) and not value)
        }
        shape = self.names.shape(self.values)
        if shape is None:
            raise self.names.no_shape(record)
        self.shape = shape
        self._taken: set[str] = set()

    def take(self, name: str, absent: Any = None) -> Any:
        """A field's value. `account` reports the fields that nothing took."""
        if name not in self.values:
            return absent
        self._taken.add(self.theirs[name])
        return self.values[name]

    def account(self) -> None:
        roles = dict.fromkeys(PAIR_FIELDS, LEARNED) if self.names.takes_pairs else _ROLES
        for ours, theirs in self.theirs.items():
            if theirs in self._taken:
                self.findings.add(roles.get(ours, CONTEXT), theirs)
        for name, value in self.record.items():
            if name in self._taken or is_blank(value):
                continue
            if self.shape != "text" or fold(name) not in ("label", "labels"):  # a document's label is its class
                self.findings.check(name, value)
            is_held_out = fold(name) == "split" and str(value).lower() in HELD_OUT_SPLITS
            self.findings.add(UNUSED, name, "it names a held-out split, but all of a source is used" * is_held_out)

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
