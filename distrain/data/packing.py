"""Balances a step's rows across ranks, and packs a rank's rows into micro-batches. Pure functions of the lengths."""

import heapq
import math
from collections.abc import Sequence

import numpy as np


def balance_across_ranks(
    lengths: np.ndarray, ranks: int, attention_cost: float, other_costs: np.ndarray | float = 0
) -> list[list[int]]:
    """Each rank's rows, as positions in `lengths`: the costliest row first, always to the rank with least work.

    `attention_cost` is what a token pays for each token in its row, relative to all else that it costs.
    `other_costs` are those of each row's images, in tokens.
    """
    costs = _costs(lengths, attention_cost, other_costs)
    assignment: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    order = np.argsort(-costs, kind="stable")
    for position, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, rank = loads[0]
        assignment[rank].append(position)
        heapq.heapreplace(loads, (load + cost, rank))
    return assignment


def pack_sequences(lengths: Sequence[int], limit: int, at_least: int = 1) -> list[list[int]]:
    """Groups of about equal size that hold `limit` tokens at most, or one row. `at_least` groups if rows allow."""
    count = min(len(lengths), max(at_least, math.ceil(sum(min(length, limit) for length in lengths) / limit)))
    groups: list[list[int]] = [[] for _ in range(count)]
    sizes = [(0, group) for group in range(count)]
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        size, group = sizes[0]
        if size and size + lengths[position] > limit:
            heapq.heappush(sizes, (lengths[position], len(groups)))
            groups.append([position])
        else:
            heapq.heapreplace(sizes, (size + lengths[position], group))
            groups[group].append(position)
    return groups


def split_in_order(
    lengths: np.ndarray, ranks: int, attention_cost: float, other_costs: np.ndarray | float = 0
) -> list[list[int]]:
    """As `balance_across_ranks`, but each rank gets a run of neighbouring rows."""
    costs = _costs(lengths, attention_cost, other_costs)
    ends = np.searchsorted(np.cumsum(costs) - costs / 2, np.arange(1, ranks) * costs.sum() / ranks)
    return [run.tolist() for run in np.split(np.arange(len(costs)), ends)]


def _costs(lengths: np.ndarray, attention_cost: float, other_costs: np.ndarray | float) -> np.ndarray:
    return lengths * (1 + attention_cost * lengths) + other_costs


def pack_in_order(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """The fewest runs of neighbouring rows that hold `limit` tokens at most, or one row."""
    groups: list[list[int]] = []
    room = 0
    for position, length in enumerate(lengths):
        if length > room:
            groups.append([])
            room = limit
        groups[-1].append(position)
        room -= length
    return groups


def group_padded(shapes: Sequence[tuple[int, int]], limit: int) -> list[list[int]]:
    """Groups that hold `limit` tokens at most once padded, or one row. A shape is (documents, the longest)."""
    groups: list[list[int]] = []
    height = width = 0
    for position in sorted(range(len(shapes)), key=lambda position: -shapes[position][1]):
        documents, longest = shapes[position]
        if not groups or (height + documents) * width > limit:
            groups.append([])
            height, width = 0, longest
        groups[-1].append(position)
        height += documents
    return groups
