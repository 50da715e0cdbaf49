"""Shuffling and mixing as pure functions of a position, so that a resume replays nothing."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_ROUNDS = 4  # each changes both halves


def shuffle_keys(seed: int, stream: np.ndarray, epoch: np.ndarray) -> np.ndarray:
    """A key for each pair of stream and epoch."""
    seeded = _scramble(np.full(1, seed, dtype=np.uint64))
    return _scramble(_scramble(seeded + stream.astype(np.uint64)) + epoch.astype(np.uint64))


def permute(index: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Where each index goes in the permutation of `range(size)` that its key stands for.

    A Feistel network permutes a grid just large enough; what lands past `size` goes through it again.
    """
    size, key = (np.broadcast_to(array, index.shape).astype(np.uint64) for array in (size, key))
    moved = _permute_grid(index.astype(np.uint64), size, key)
    while len(outside := np.flatnonzero(moved >= size)):
        moved[outside] = _permute_grid(moved[outside], size[outside], key[outside])
    return moved.astype(np.int64)


def _permute_grid(index: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    width = np.ceil(np.sqrt(size)).astype(np.uint64)
    height = (size + width - 1) // width
    row, column = np.divmod(index, width)
    for step in range(0, 2 * _ROUNDS, 2):
        row = (row + (_scramble(key + (column << 8) + step) >> 1)) % height
        column = (column + (_scramble(key + (row << 8) + step + 1) >> 1)) % width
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
