"""Shuffling and mixing as pure functions of a position, so that a resume replays nothing."""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_ROUNDS = 4  # each changes both halves


def shuffle_keys(seed: int, stream: np.ndarray, epoch: np.ndarray) -> np.ndarray:
    """A key for each pair of stream and epoch."""
    seeded = _scramble(np.full(1, seed, dtype=np.uint64))
    return _scramble(_scramble(seeded + stream.astype(np.uint64)) + epoch.astype(np.uint64))


def ranks_of(keys: np.ndarray, seed: int) -> np.ndarray:
    """Numbers that put 64-bit keys in a random order, whichever other keys there are."""
    return _scramble(keys ^ _scramble(np.full(1, seed, dtype=np.uint64)))


def permute(index: np.ndarray, size: np.ndarray, key: np.ndarray, *, inverse: bool = False) -> np.ndarray:
    """Where each index goes in the permutation of `range(size)` that its key stands for, or where it comes from.

    A Feistel network permutes a grid just large enough; what lands past `size` goes through it again.
    """
    size, key = (np.broadcast_to(array, index.shape).astype(np.uint64) for array in (size, key))
    moved = _permute_grid(index.astype(np.uint64), size, key, inverse)
    while len(outside := np.flatnonzero(moved >= size)):
        moved[outside] = _permute_grid(moved[outside], size[outside], key[outside], inverse)
    return moved.astype(np.int64)


def _permute_grid(index: np.ndarray, size: np.ndarray, key: np.ndarray, inverse: bool) -> np.ndarray:
    width = np.ceil(np.sqrt(size)).astype(np.uint64)
    height = (size + width - 1) // width
    row, column = np.divmod(index, width)

    def moved(half: np.ndarray, by: np.ndarray, step: int, length: np.ndarray) -> np.ndarray:
        shift = _scramble(key + (by << 8) + step) >> 1
        return (half + (length - shift % length if inverse else shift)) % length

    for step in range(2 * _ROUNDS)[:: -1 if inverse else 1]:
        if step % 2:
            column = moved(column, row, step, width)
        else:
            row = moved(row, column, step, height)
    return row * width + column


def _scramble(value: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. NumPy's own generators may change between releases; this cannot."""
    value = value + np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> 27)) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> 31)


@dataclass(frozen=True)
class _Fork:
    """A node of the tree that splits positions between two groups of streams."""

    light_share: float
    light: "_Fork | int"
    heavy: "_Fork | int"


class Mixture:
    """Interleaves weighted streams, by assigning each position of the data order to one.

    Each fork of a Huffman tree rounds to the nearest row. The errors shrink towards the root, so that every
    stream is within about one row of its share after any number of positions.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        heap: list[tuple[float, int, _Fork | int]] = [(weight, at, at) for at, weight in enumerate(weights)]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, tiebreak, light_node), (heavy, _, heavy_node) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, tiebreak, _Fork(light / (light + heavy), light_node, heavy_node)))
        self._root = heap[0][2]

    def assign(self, cursor: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position: its stream, and how many positions that stream has had before."""
        stream, before = np.empty(count, dtype=np.int64), np.empty(count, dtype=np.int64)
        for leaf, first, slots in _descend(self._root, cursor, np.arange(count)):
            stream[slots], before[slots] = leaf, np.arange(first, first + len(slots))
        return stream, before

    def counts(self, positions: int) -> dict[int, int]:
        """How many of the first `positions` each stream gets."""
        return {leaf: first for leaf, first, _ in _descend(self._root, positions, np.arange(0))}


def _descend(node: _Fork | int, first: int, slots: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    if isinstance(node, int):
        yield node, first, slots
        return
    light_so_far = (np.arange(first, first + len(slots) + 1) * node.light_share + 0.5).astype(np.int64)
    goes_light = light_so_far[1:] > light_so_far[:-1]
    yield from _descend(node.light, int(light_so_far[0]), slots[goes_light])
    yield from _descend(node.heavy, first - int(light_so_far[0]), slots[~goes_light])


class StagedMixture:
    """Mixtures that follow each other. Each stream goes on where it was, and a weight of 0 leaves it out."""

    def __init__(self, stages: Sequence[tuple[int, Sequence[float]]]) -> None:
        """A stage is its first position and each stream's weight. The first stage's position is where counts begin."""
        self.starts = [start for start, _ in stages]
        self._stages: list[tuple[np.ndarray, Mixture, np.ndarray]] = []  # each with its streams and their offsets
        had = np.zeros(len(stages[0][1]), np.int64)
        for (start, weights), end in zip(stages, [*self.starts[1:], self.starts[-1]], strict=True):
            streams = np.flatnonzero(weights)
            mixture, offsets = Mixture([weights[stream] for stream in streams.tolist()]), had.copy()
            for at, count in mixture.counts(start).items():
                offsets[streams[at]] -= count
            self._stages.append((streams, mixture, offsets))
            had = self._counts_in(len(self._stages) - 1, end)

    def assign(self, cursor: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position: its stream, and how many positions that stream has had before."""
        stage = bisect.bisect_right(self.starts, cursor) - 1
        streams, mixture, offsets = self._stages[stage]
        here = min([count, *(start - cursor for start in self.starts[stage + 1 :])])
        at, before = mixture.assign(cursor, here)
        found = streams[at], before + offsets[streams[at]]
        if here == count:
            return found
        later = self.assign(cursor + here, count - here)
        return np.append(found[0], later[0]), np.append(found[1], later[1])

    def counts(self, positions: int) -> np.ndarray:
        """How many positions each stream has had before that one."""
        return self._counts_in(bisect.bisect_right(self.starts, positions) - 1, positions)

    def _counts_in(self, stage: int, positions: int) -> np.ndarray:
        streams, mixture, offsets = self._stages[stage]
        counts = offsets.copy()
        for at, count in mixture.counts(positions).items():
            counts[streams[at]] += count
        return counts


class Position(NamedTuple):
    """How far the reading of a part's slots has come."""

    taken: int  # slots, over all epochs
    shuffles: Sequence[tuple[int, int]]  # of the current epoch: each seed shuffled the slots from some place on


class PartOrder:
    """The endless order of a part's slots from a position on. `holes` have no row, and are passed over."""

    def __init__(self, slots: int, holes: np.ndarray, number: int, start: Position, seed: int | None) -> None:
        self._slots, self._holes, self._number = slots, holes, np.array([number])
        self.rows = slots - len(holes)
        self._epoch, index = divmod(start.taken, max(1, slots))
        self._usual_shuffles = [] if seed is None else [(0, seed)]
        self._shuffles = list(start.shuffles) if index else []
        if seed is not None and seed not in [last for _, last in self._shuffles[-1:]]:
            self._shuffles.append((index, seed))  # a new seed reorders what is left of the epoch
        self._cached: tuple[range, np.ndarray] = range(0), holes
        holes_passed = np.count_nonzero(self._moved(holes, np.full(len(holes), self._epoch), inverse=True) < index)
        self.done = self._epoch * self.rows + index - int(holes_passed)  # rows before the start

    def slots_at(self, taken: np.ndarray) -> np.ndarray:
        """The slots that come after so many rows since the start."""
        epochs, indices = np.divmod(self._passed(self.done + taken), self._slots)
        return self._moved(indices, epochs, inverse=False)

    def position(self, taken: int) -> Position:
        epoch, rest = divmod(self.done + taken, self.rows)
        passed = int(self._passed(np.array([self.done + taken - 1]))[0]) + 1 if rest else epoch * self._slots
        return Position(passed, self._shuffles if epoch == self._epoch else self._usual_shuffles)

    def _passed(self, rows: np.ndarray) -> np.ndarray:
        """How many slots lie before each of these rows of the endless order."""
        if not len(self._holes):
            return rows
        epochs = range(int(rows.min()) // self.rows, int(rows.max()) // self.rows + 1)
        if self._cached[0] != epochs:
            of_holes = np.repeat(epochs, len(self._holes))
            places = self._moved(np.tile(self._holes, len(epochs)), of_holes, inverse=True) + of_holes * self._slots
            self._cached = epochs, np.sort(places) - np.arange(len(places)) - epochs[0] * len(self._holes)
        return rows + epochs[0] * len(self._holes) + np.searchsorted(self._cached[1], rows, side="right")

    def _moved(self, indices: np.ndarray, epochs: np.ndarray, *, inverse: bool) -> np.ndarray:
        """From places in an epoch's order to slots, or back."""
        indices, is_first = indices.copy(), epochs == self._epoch
        for shuffles, applies in ((self._shuffles, is_first), (self._usual_shuffles, ~is_first)):
            for start, seed in shuffles if inverse else reversed(shuffles):
                if (here := applies & (indices >= start)).any():
                    keys, size = shuffle_keys(seed, self._number, epochs[here]), np.array(self._slots - start)
                    indices[here] = start + permute(indices[here] - start, size, keys, inverse=inverse)
        return indices


class Stream:
    """Interleaves parts: first the rows never taken, then the rest of begun epochs, then whole epochs."""

    def __init__(self, parts: Sequence[PartOrder], shuffle: bool) -> None:
        done, rows = np.array([part.done for part in parts]), np.array([part.rows for part in parts])
        unseen = np.maximum(rows - done, 0)
        self._rounds = [_Round(sizes, shuffle) for sizes in (unseen, np.where(unseen, 0, -done % rows), rows)]

    def assign(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position: its part, and how many positions that part has had before."""
        if len(self._rounds[0].sizes) == 1:
            return np.zeros(count, np.int64), np.arange(first, first + count)
        parts, before = [], []
        while count:
            current, offset, earlier = self._round_at(first)
            own, own_before = current.assign(offset, min(count, current.total - offset))
            parts.append(own)
            before.append(own_before + earlier[own])
            first, count = first + len(own), count - len(own)
        return np.concatenate(parts), np.concatenate(before)

    def counts(self, positions: int) -> np.ndarray:
        """How many of the first `positions` each part gets."""
        current, offset, earlier = self._round_at(positions)
        return earlier + current.counts(offset)

    def _round_at(self, position: int) -> tuple["_Round", int, np.ndarray]:
        """Also the position within it, and what each part has had before it."""
        *opening, endless = self._rounds
        earlier = np.zeros_like(endless.sizes)
        for current in opening:
            if position < current.total:
                return current, position, earlier
            position, earlier = position - current.total, earlier + current.sizes
        return endless, position % endless.total, earlier + position // endless.total * endless.sizes


class _Round:
    """So many rows of each part, evenly mixed or one part after the other."""

    def __init__(self, sizes: np.ndarray, shuffle: bool) -> None:
        self.sizes, self.total = sizes, int(sizes.sum())
        self._parts, self._starts = np.flatnonzero(sizes), np.cumsum(sizes) - sizes
        self._mixture = Mixture(sizes[self._parts].tolist()) if shuffle and self.total else None

    def assign(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self._mixture:
            at, before = self._mixture.assign(first, count)
            return self._parts[at], before
        positions = np.arange(first, first + count)
        parts = np.searchsorted(self._starts, positions, side="right") - 1
        return parts, positions - self._starts[parts]

    def counts(self, positions: int) -> np.ndarray:
        if not self._mixture:
            return np.clip(positions - self._starts, 0, self.sizes)
        counts = np.zeros_like(self.sizes)
        for at, count in self._mixture.counts(positions).items():
            counts[self._parts[at]] = count
        return counts
