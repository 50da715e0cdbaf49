"""Ranges of rows or tokens, each moved to a new place: the arithmetic of leaving some out and rearranging the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

CHUNK_ROWS = 1 << 16  # looked at in one go; even, so that a pair is never split


class Ranges:
    """The `lengths[i]` items from `starts[i]` on lie at `places[i]`. Places ascend, and by default leave no gap."""

    def __init__(
        self, starts: ArrayLike, lengths: ArrayLike, places: ArrayLike | None = None, size: int | None = None
    ) -> None:
        self.starts, self.lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        self._before = np.cumsum(self.lengths) - self.lengths
        self.places = self._before if places is None else np.asarray(places, np.int64)
        self.total = int(self.lengths.sum())
        self.size = self.total if size is None else size  # with the gaps

    @classmethod
    def around(cls, starts: np.ndarray, lengths: ArrayLike, size: int) -> "Ranges":
        """All of `range(size)` but the given ranges, which ascend."""
        kept_starts = np.concatenate([[0], starts + lengths])
        kept_lengths = np.concatenate([starts, [size]]) - kept_starts
        return cls(kept_starts[kept_lengths > 0], kept_lengths[kept_lengths > 0])

    def filled_before(self, places: np.ndarray) -> np.ndarray:
        """How many items lie before each place."""
        if not len(self.places):
            return np.zeros_like(places)
        at = self._range_at(places)
        return self._before[at] + np.clip(places - self.places[at], 0, self.lengths[at])

    def items_at(self, places: np.ndarray) -> np.ndarray:
        at = self._range_at(places)
        return self.starts[at] + places - self.places[at]

    def places_of(self, items: np.ndarray) -> np.ndarray:
        """Where those of the items lie that are in a range."""
        by_start = np.argsort(self.starts)
        at = by_start[np.maximum(np.searchsorted(self.starts[by_start], items, side="right") - 1, 0)]
        offsets = items - self.starts[at]
        return (self.places[at] + offsets)[(offsets >= 0) & (offsets < self.lengths[at])]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """What lies at these places: each range's number, and its items' start and stop."""
        for at in range(int(self._range_at(start)), int(np.searchsorted(self.places, stop))):
            place, first = int(self.places[at]), int(self.starts[at])
            low, high = max(start - place, 0), min(stop - place, int(self.lengths[at]))
            if low < high:
                yield at, first + low, first + high

    def _range_at(self, places: ArrayLike) -> np.ndarray:
        return np.maximum(np.searchsorted(self.places, places, side="right") - 1, 0)


def chunks(count: int, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
    """`range(count)`, as arrays of a bounded size."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def joined(arrays: Iterable[np.ndarray], dtype: np.dtype | type = np.int64) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays])


def size_counts(sizes: Iterable[np.ndarray]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for some in sizes:
        counts.update(dict(zip(*(array.tolist() for array in np.unique(some, return_counts=True)), strict=True)))
    return counts
