"""A record's values, checked for type as they are taken."""

import json
from typing import Any

import numpy as np

from distrain.data.read.fields import CHAT_FIELDS, FieldNames, is_blank
from distrain.data.read.records import TOO_DEEP, RowError, is_too_deep

_LIST_FIELDS = (*CHAT_FIELDS, "input_ids", "labels", "attention_mask", "tools", "history")
_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number", str: "text"}
_KINDS[np.ndarray] = "a list of numbers"


class Values:
    """A record's fields by our names. Null counts as absent, as does a CSV's empty cell where a list belongs."""

    def __init__(self, record: dict[str, Any], names: FieldNames) -> None:
        self.theirs = names.renaming(list(record))
        self.values = {
            ours: value
            for ours, theirs in self.theirs.items()
            if (value := record[theirs]) is not None and not (ours in _LIST_FIELDS and is_blank(value))
        }
        shape = names.shape(self.values)
        if shape is None:
            raise names.no_shape(record)
        self.shape = shape

    def text(self, name: str) -> str:
        return as_text(self.values.get(name, ""), self.theirs.get(name, name))

    def items(self, name: str) -> list[Any]:
        return as_list(self.values.get(name, []), self.theirs.get(name, name))

    def integers(self, name: str) -> np.ndarray:
        array = self.values[name] if isinstance(self.values[name], np.ndarray) else self._listed_integers(name)
        if len(array) and not -(2**31) <= array.min() <= array.max() < 2**31:
            raise RowError(f"field {self.theirs[name]!r} has a number that is past any vocabulary. Correct it")
        return array.astype(np.int32)

    def _listed_integers(self, name: str) -> np.ndarray:
        items = self.items(name)
        allowed = {int, bool} if name == "attention_mask" else {int}
        if not set(map(type, items)) <= allowed:
            at = next(at for at, item in enumerate(items) if type(item) not in allowed)
            raise wrong_type(f"{self.theirs[name]}[{at}]", items[at], "a whole number")
        return np.array(items)


def as_text(value: Any, field: str) -> str:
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
    if not isinstance(parsed := from_json_text(value), list):
        raise wrong_type(field, value, "a list (or a list as JSON text)")
    return parsed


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
