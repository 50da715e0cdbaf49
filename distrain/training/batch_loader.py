"""Turns the ids of a step's rows into this rank's micro-batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from distrain.data.images.decoding import Decoded, ImageDecoder
from distrain.data.micro_batch import MicroBatch, collate, collate_share, document_lengths
from distrain.data.packing import balance_across_ranks, group_padded, pack_in_order, pack_sequences, split_in_order
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig
from distrain.models.stats import ModelStats
from distrain.runtime.parallel import ContextGroup, ParallelDims
from distrain.runtime.world import World


class RowSource(Protocol):
    """Training or evaluation rows, by id."""

    def lengths(self, ids: np.ndarray, /) -> np.ndarray: ...

    def row(self, id: int, /) -> Row: ...


@dataclass(frozen=True)
class RowList:
    """Rows in memory, as a row source or an evaluation set."""

    rows: Sequence[Row]
    name: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self, ids: np.ndarray, /) -> np.ndarray:
        return np.array([len(self.rows[id]) for id in ids], dtype=np.int64)

    def row(self, id: int, /) -> Row:
        return self.rows[id]


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of a global batch as it has read it, before the ranks exchange their counts."""

    groups: list[list[Row]]
    tokens: int  # of all ranks
    targets: int
    squared_lengths: int
    counts: dict[str, int]  # the objective's
    images: Iterable[Decoded] = ()  # of each group; they are being decoded
    pixels: int = 0  # of all ranks


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a global batch, with the counts of the whole."""

    groups: list[list[Row]]  # one for each micro-batch, as many on every rank; an empty one runs as a dummy batch
    counts: dict[str, int]  # `tokens`, and the objective's
    flops: float
    images: Iterable[Decoded] = ()


def distinct_pixels(row: Row) -> int:
    """The tower's work on a row. A pair has its images twice, and the tower sees them once."""
    return sum({image.file: image.pixels for image in row.images}.values())


@dataclass(frozen=True)
class BatchLoader:
    """The data loader. It balances a global batch across the ranks, and splits this rank's rows into micro-batches."""

    world: World
    dims: ParallelDims
    kernels: KernelConfig
    micro_tokens: int
    stats: ModelStats
    count: Callable[[Sequence[Row]], dict[str, int]]  # the objective's
    context: ContextGroup | None = None
    # Each puts numbers on the rows that no source has, such as a reference model's scores.
    annotators: list[Callable[[Sequence[Row]], list[Row]]] = field(default_factory=list)
    images: ImageDecoder | None = None  # None in a run without images

    def load(self, source: RowSource, ids: np.ndarray) -> RankBatch:
        return self.exchange(self.read(source, ids))

    def read(self, source: RowSource, ids: np.ndarray) -> LocalBatch:
        """Every rank works out the same assignment from the lengths and the images' sizes, on its own."""
        lengths = source.lengths(ids)
        pixels = np.array([distinct_pixels(source.row(id)) for id in ids.tolist()]) if self.images else np.zeros(1)
        costs = self.stats.relative_attention_cost, self.stats.relative_pixel_cost * pixels
        assign = split_in_order if self._keeps_order else balance_across_ranks
        assignment = assign(lengths, self.dims.row_groups, *costs)
        rows = [source.row(int(ids[position])) for position in assignment[self.dims.row_group]]
        for annotate in self.annotators:
            rows = annotate(rows)
        documents = [document_lengths(row) for row in rows]
        busiest = max(lengths[assigned].clip(max=self._limit).sum() for assigned in assignment)
        groups = [[rows[position] for position in group] for group in self._group(documents, busiest)]
        targets, squares = sum(row.learned for row in rows), sum(length**2 for row in documents for length in row)
        images = self.images.ahead(groups) if self.images else ()
        return LocalBatch(groups, int(lengths.sum()), targets, squares, self.count(rows), images, int(pixels.sum()))

    def exchange(self, own: LocalBatch) -> RankBatch:
        """A collective, which adds the other ranks' counts."""
        table = self.world.exchange([len(own.groups), own.targets, own.squared_lengths, *own.counts.values()])
        _, targets, squared_lengths, *totals = table[:: self.dims.context].sum(0).tolist()  # a group's rows count once
        return RankBatch(
            groups=own.groups + [[] for _ in range(max(table[:, 0].max(), 1) - len(own.groups))],
            counts={"tokens": own.tokens, **dict(zip(own.counts, totals, strict=True))},
            flops=self.stats.flops(own.tokens, targets, squared_lengths, own.pixels),
            images=own.images,
        )

    @property
    def _keeps_order(self) -> bool:
        """Whether neighbouring rows share their prompt, which a micro-batch that has them computes once."""
        return bool(self.kernels.setting("prefixes")) and not self.context

    @property
    def _limit(self) -> int:
        """The tokens of a micro-batch of several rows. A longer row has one to itself."""
        if self.kernels.one_row_per_micro_batch:
            return min(self.kernels.several_rows_up_to, self.micro_tokens)
        return self.micro_tokens * self.dims.context

    def _group(self, documents: list[list[int]], tokens_of_busiest_rank: int) -> list[list[int]]:
        limit = self._limit
        if self._keeps_order:
            return pack_in_order([sum(row) for row in documents], limit)
        if self.kernels.packed:
            return pack_sequences([sum(row) for row in documents], limit, math.ceil(tokens_of_busiest_rank / limit))
        return group_padded([(len(row), max(row)) for row in documents], limit)

    def micro_batches(self, batch: RankBatch) -> Iterator[MicroBatch]:
        """One at a time, so that the host collates the next while a GPU works on this one."""
        return map(self.collate, batch.groups, itertools.chain(batch.images, itertools.repeat(None)))

    def collate(self, rows: Sequence[Row], decoded: Decoded | None = None) -> MicroBatch:
        if self.images:
            rows = self.images.decoded(rows, decoded or {})
        if self.context:
            return collate_share(rows, self.context, self.world.device)
        shares_prefixes = self.kernels.has("prefixes")
        return collate(rows, packed=self.kernels.packed, device=self.world.device, shares_prefixes=shares_prefixes)
