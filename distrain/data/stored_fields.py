"""The numbers on rows, as the token cache holds them: each field is a sorted list of ranges of a part's tokens."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from distrain.data.row import Fields

# One example's or document's value: a number, or else where its list starts among the part's listed numbers.
FIELD_ENTRY = np.dtype([("start", "<i8"), ("stop", "<i8"), ("value", "<f8"), ("listed_at", "<i8")])
NOT_LISTED = -1


class FieldSpan(NamedTuple):
    """A field's value for some of a row's tokens."""

    name: str
    start: int
    stop: int
    value: float | np.ndarray


def entries_between(entries: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, float, int]]:
    """The entries that hold any of these tokens, cut to them. `searchsorted` would copy the whole column."""
    first, last = bisect.bisect_right(entries["stop"], start), bisect.bisect_left(entries["start"], stop)
    for low, high, value, listed_at in entries[first:last].tolist():
        skipped = max(start - low, 0)
        yield low + skipped, min(high, stop), value, listed_at if listed_at == NOT_LISTED else listed_at + skipped


def fields_of(spans: Iterable[FieldSpan], length: int) -> Fields:
    """The fields of a row of that length. Tokens that no span covers get 1, as `loss_weight` has by default."""
    whole: dict[str, float | np.ndarray] = {}
    pieced: dict[str, np.ndarray] = {}
    for name, start, stop, value in spans:
        if stop - start == length:
            whole[name] = value
        else:
            if name not in pieced:
                pieced[name] = np.ones(length, np.float32)
            pieced[name][start:stop] = value
    return whole | pieced
