"""From the ids of a step's rows to this rank's micro-batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distrain.data.micro_batch import MicroBatch, collate, document_lengths
from distrain.data.packing import balance_across_ranks, group_padded, pack_sequences
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig
from distrain.models.stats import ModelStats
from distrain.runtime.world import World


class Rows(Protocol):
    def lengths(self, ids: np.ndarray, /) -> np.ndarray: ...

    def row(self, id: int, /) -> Row: ...


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of some rows, and the counts over all ranks."""

    groups: list[list[Row]]  # as many on every rank; an empty one runs as a weightless batch
    tokens: int
    targets: int
    flops: float


class BatchLoader:
    def __init__(self, world: World, paths: KernelConfig, micro_tokens: int, stats: ModelStats) -> None:
        self.world, self.paths, self.stats = world, paths, stats
        self.micro_tokens = 1 if paths.one_row_a_pass else micro_tokens

    def share(self, source: Rows, ids: np.ndarray) -> RankBatch:
        """Every rank works out the same deal from the lengths, and reads only its own rows."""
        stats, lengths = self.stats, source.lengths(ids)
        assignment = balance_across_ranks(
            lengths, self.world.size, stats.flops_per_token_pair / (stats.flops_per_token + stats.flops_per_target)
        )
        rows = [source.row(int(ids[position])) for position in assignment[self.world.rank]]
        passes = math.ceil(max(lengths[assigned].sum() for assigned in assignment) / self.micro_tokens)
        documents = [document_lengths(row) for row in rows]
        groups = [[rows[position] for position in group] for group in self._pack(documents, passes)]
        pairs = sum(length * length for row in documents for length in row)
        table = self.world.exchange([len(groups), sum(row.learned for row in rows), pairs])
        tokens, (_, targets, pairs) = int(lengths.sum()), table.sum(0).tolist()
        flops = stats.flops(tokens, targets, pairs)
        return RankBatch(groups + [[] for _ in range(table[:, 0].max() - len(groups))], tokens, targets, flops)

    def _pack(self, documents: list[list[int]], passes: int) -> list[list[int]]:
        if self.paths.flat:
            return pack_sequences([sum(row) for row in documents], self.micro_tokens, passes)
        return group_padded([(len(row), max(row)) for row in documents], self.micro_tokens)

    def batches(self, share: RankBatch) -> Iterator[MicroBatch]:
        """One at a time, so that the host makes the next while a GPU works on this one."""
        return (collate(group, flat=self.paths.flat, device=self.world.device) for group in share.groups)
