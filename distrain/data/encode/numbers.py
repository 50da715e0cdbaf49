"""The numbers on a record: its `loss_weight`, and the fields that `data.fields` or the objective names."""

from decimal import Decimal
from typing import Any

import numpy as np

from distrain.data.encode.findings import NUMBERS
from distrain.data.encode.token_ids import TokenIds
from distrain.data.encode.values import Values, as_list, wrong_type
from distrain.data.read.records import RowError
from distrain.data.row import IGNORE_INDEX, Fields

_LARGEST = float(np.finfo(np.float32).max)


def numbers_on(values: Values, tokens: TokenIds | None = None) -> Fields:
    """A number for the whole row, or for a row of `tokens` also an array that is aligned with their labels."""
    found: dict[str, float | np.ndarray] = {}
    for key, name in values.names.numbers.items():
        field = values.theirs.get(key)
        value = values.record[field] if field else None  # not `values.values`, in which NaN counts as absent
        if field and value is not None and not (isinstance(value, str) and not value.strip()):
            found[name] = _per_token(value, field, tokens) if _is_listed(value) else _scalar(value, field)
            values.findings.add(NUMBERS, field)
        elif key in values.names.required_numbers:
            field = field or values.names.columns.get(key, name)
            raise RowError(
                f"field {field!r} is null or missing, but the loss needs that number on every row. Fill it in, "
                f'or map another name in the source: "columns": {{"{name}": ...}}'
            )
    return found


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) or (isinstance(value, str) and value.lstrip().startswith("["))


def _scalar(value: Any, field: str) -> float:
    """A CSV cell holds it as text."""
    try:
        number = float(value) if isinstance(value, int | float | str | Decimal) else None
    except ValueError:
        number = {"true": 1.0, "false": 0.0}.get(value.strip().lower())
    except OverflowError:
        number = np.inf
    if number is None:
        raise wrong_type(field, value, "a number")
    if not abs(number) <= _LARGEST:
        raise _not_finite(field, number)
    return number


def _per_token(value: Any, field: str, tokens: TokenIds | None) -> np.ndarray:
    """The entries of tokens that are not learned are never used, so they may be null."""
    if tokens is None:
        raise RowError(f"field {field!r} is a list, which needs input_ids to be aligned with. Give one number")
    items = value.tolist() if isinstance(value, np.ndarray) else as_list(value, field)
    if len(items) != tokens.given_length:
        raise RowError(
            f"field {field!r} has {len(items)} values, but the row has {tokens.given_length} ids. Give one for each "
            "id, aligned as labels are, also for those that are not learned"
        )
    if wrong := set(map(type, items)) - {int, float, bool, type(None)}:
        at = next(at for at, item in enumerate(items) if type(item) in wrong)
        raise wrong_type(f"{field}[{at}]", items[at], "a number")
    try:
        numbers = np.where(tokens.labels == IGNORE_INDEX, 0, np.array(items, np.float64)[tokens.label_places])
    except OverflowError:
        raise _not_finite(field, np.inf) from None
    if len(unusable := np.flatnonzero(~(np.abs(numbers) <= _LARGEST))):
        raise _not_finite(f"{field}[{tokens.label_places[unusable[0]]}]", numbers[unusable[0]])
    return numbers.astype(np.float32)


def _not_finite(field: str, number: float) -> RowError:
    return RowError(
        f"field {field!r} is {number:g}, but must be a finite number in fp32. Correct it, or remove the row"
    )
