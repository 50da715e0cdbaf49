"""Chooses whole groups of one source to hold out, in the order of a hash of the seed and their keys."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from distrain.data.history import WHOLE, HeldGroups
from distrain.data.order import ranks_of
from distrain.data.ranges import CHUNK_ROWS, joined
from distrain.data.source_rows import SourceRows
from distrain.data.windows import Windows

# `start` and `size` are those of the group's first member; `total` is the size of all its `copies`.
_GROUP = np.dtype([("rank", "<u8"), ("key", "<u8"), *((name, "<i8") for name in ("start", "size", "total", "copies"))])
_SPARE_GROUPS = 256  # past those that reach the target, to find some that fill what is left of it
_MOST_BLOCKS, _FEWEST_BLOCK_ROWS = 16, 16
_FARTHEST_BOUNDARY = 1 << 20  # tokens


def choose_groups(
    source: SourceRows, wanted: int, room: int, is_free: Callable[[np.ndarray], np.ndarray], seed: int
) -> HeldGroups:
    """Groups of about `wanted` examples or tokens in all, and less than `room`. `is_free` says which keys may be."""

    def candidates(*, are_large: bool) -> Iterator[np.ndarray]:
        for members in source.members():
            yield members[((members["size"] > wanted) == are_large) & is_free(members["key"])]

    groups = _first_groups(candidates(are_large=False), seed, 3 * wanted, wanted)
    if isinstance(source.rows, Windows) and groups["total"].sum() < 2 * wanted:
        large = _first_groups(candidates(are_large=True), seed, 0, wanted)
        if len(large):
            return _blocks(source.rows, large, wanted)
    keys = groups["key"][_nearest_total(groups["total"], wanted, room)]
    return HeldGroups(keys, np.full(len(keys), WHOLE))


def _first_groups(chunks: Iterable[np.ndarray], seed: int, enough: int, largest: int) -> np.ndarray:
    """The groups of the lowest ranks, until those of at most `largest` have `enough`. No others are kept in memory."""
    kept, last_rank = np.empty(0, _GROUP), np.iinfo(np.uint64).max
    waiting: list[np.ndarray] = []
    for members in chunks:
        groups = np.empty(len(members), _GROUP)
        groups["key"], groups["start"], groups["size"] = members["key"], members["start"], members["size"]
        groups["rank"], groups["total"], groups["copies"] = ranks_of(members["key"], seed), members["size"], 1
        waiting.append(groups[groups["rank"] <= last_rank])
        if sum(map(len, waiting)) > max(len(kept), CHUNK_ROWS):
            kept, waiting = _merged([kept, *waiting]), []
            filled = np.cumsum(kept["total"] * (kept["total"] <= largest))
            if (count := np.searchsorted(filled, enough) + _SPARE_GROUPS) < len(kept):
                kept, last_rank = kept[:count], kept["rank"][count - 1]
    return _merged([kept, *waiting])


def _merged(arrays: list[np.ndarray]) -> np.ndarray:
    groups = joined(arrays, _GROUP)
    _, firsts, which = np.unique(groups["rank"], return_index=True, return_inverse=True)
    merged = groups[firsts]
    for name in ("total", "copies"):
        merged[name] = np.bincount(which, groups[name], len(merged))
    return merged


def _nearest_total(sizes: np.ndarray, wanted: int, room: int) -> np.ndarray:
    """The indices of the first sizes that fit into `wanted`, and of one more if that comes nearer to it."""
    limit = min(wanted, room - 1)
    fitting = np.flatnonzero(sizes <= limit)
    count = int(np.searchsorted(np.cumsum(sizes[fitting]), limit, side="right"))
    taken, total = np.zeros(len(sizes), bool), int(sizes[fitting[:count]].sum())
    taken[fitting[:count]] = True
    for at in fitting[count : count + _SPARE_GROUPS].tolist():
        if total + sizes[at] <= limit:
            taken[at], total = True, total + int(sizes[at])
    if len(others := np.flatnonzero(~taken)):
        smallest = others[np.argmin(sizes[others])]
        size = int(sizes[smallest])
        taken[smallest] = total + size < room and (not total or size < 2 * (wanted - total))
    return np.flatnonzero(taken)


def _blocks(rows: Windows, large: np.ndarray, wanted: int) -> HeldGroups:
    """The starts of documents that are larger than all that is wanted. A start stays what it is as a corpus grows."""
    large = large[: np.clip(wanted // (_FEWEST_BLOCK_ROWS * rows.width), 1, _MOST_BLOCKS)]
    each = max(rows.width, wanted // int(large["copies"].sum()))
    reach = min(wanted, _FARTHEST_BOUNDARY)
    sizes = [_block_size(rows, int(group["start"]), int(group["size"]), each, reach) for group in large]
    return HeldGroups(large["key"], sizes)


def _block_size(rows: Windows, start: int, size: int, wanted: int, reach: int) -> int:
    """In a flat token file, a block ends with a document if one ends within `reach` tokens."""
    low = max(1, wanted - reach)
    _, inner_starts = rows.text.read(start + low, start + min(size - 1, wanted + reach + 1))
    return int(low + inner_starts[np.argmin(np.abs(low + inner_starts - wanted))]) if len(inner_starts) else wanted
