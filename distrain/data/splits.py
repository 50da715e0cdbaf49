"""The rows to train on, in their order, and the rows to evaluate on."""

import numpy as np

from distrain.data.order import Mixture, permute, shuffle_keys
from distrain.data.row import Row
from distrain.data.source_rows import SourceRows
from distrain.errors import UserError
from distrain.recipe import DataConfig

_HELD_OUT_EPOCH = np.array([-1])  # gives a key that no epoch of training has


class EvalSet:
    """The rows to evaluate on from one source: all of them, or the held-out ones."""

    def __init__(self, source: SourceRows, chosen: np.ndarray | None = None) -> None:
        self.name = source.name
        self._rows, self._chosen = source.rows, chosen

    def __len__(self) -> int:
        return len(self._rows if self._chosen is None else self._chosen)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        indices = np.asarray(indices, dtype=np.int64)
        return self._rows.lengths(indices if self._chosen is None else self._chosen[indices])

    def row(self, index: int) -> Row:
        return self._rows.row(int(index if self._chosen is None else self._chosen[index]))


def held_out(sources: list[SourceRows], data: DataConfig, seed: int) -> list[np.ndarray]:
    """Each source's held-out rows, ascending."""
    sizes = [len(source.rows) for source in sources]
    count = max(1, round(data.eval_fraction * sum(sizes))) if data.eval_fraction else data.eval_rows or 0
    if count > sum(sizes) - len(sizes):
        raise UserError(
            f"Holding out {count:,} of the {sum(sizes):,} rows of data.train would leave a source nothing to train on. "
            f"Lower data.{'eval_fraction' if data.eval_fraction else 'eval_rows'}, or add data."
        )
    return [
        np.sort(permute(np.arange(share), np.array(size), shuffle_keys(seed, np.array([at]), _HELD_OUT_EPOCH)))
        for at, (size, share) in enumerate(zip(sizes, _apportion(count, sizes), strict=True))
    ]


def _apportion(count: int, sizes: list[int]) -> list[int]:
    """In proportion to size, but so that each source gives one row if there are enough, and keeps one."""
    least = [int(size > 1 and count >= len(sizes)) for size in sizes]
    room = [size - 1 - given for size, given in zip(sizes, least, strict=True)]
    rest, total = count - sum(least), max(1, sum(room))
    shares = [given + rest * space // total for given, space in zip(least, room, strict=True)]
    for at in sorted(range(len(sizes)), key=lambda at: -(rest * room[at] % total))[: count - sum(shares)]:
        shares[at] += 1
    return shares


class TrainRows:
    """The training rows of all sources, and their endless order.

    A row's id is its place among all the sources' rows, the held-out ones included.
    """

    def __init__(self, sources: list[SourceRows], held: list[np.ndarray], seed: int, shuffle: bool) -> None:
        self._sources, self._seed, self._shuffle = sources, seed, shuffle
        self._first_ids = np.cumsum([0, *(len(source.rows) for source in sources)])
        held_ids = np.concatenate([rows + first for rows, first in zip(held, self._first_ids, strict=False)])
        self._kept_before_held = held_ids - np.arange(len(held_ids))
        self._sizes = np.diff(self._first_ids) - [len(rows) for rows in held]
        self.rows_per_epoch = int(self._sizes.sum())
        self.longest = max(source.rows.longest for source in sources)

        weights = [source.weight for source in sources if source.weight is not None]
        # Sources without weights are one stream; with weights each is its own, and starts again when it runs out.
        self._mixture = Mixture(weights or [1.0])
        self._stream_sizes = self._sizes if weights else np.array([self.rows_per_epoch])
        self._stream_starts = np.cumsum(self._stream_sizes) - self._stream_sizes
        tokens = [s.rows.tokens - s.rows.lengths(rows).sum() for s, rows in zip(sources, held, strict=True)]
        self.mean_length = float(np.average(np.array(tokens) / self._sizes, weights=weights or self._sizes))

    def pick(self, cursor: int, count: int) -> np.ndarray:
        """The ids of the rows at `count` positions of the endless order, from `cursor` on."""
        stream, before = self._mixture.assign(cursor, count)
        sizes = self._stream_sizes[stream]
        epoch, index = np.divmod(before, sizes)
        if self._shuffle:
            index = permute(index, sizes, shuffle_keys(self._seed, stream, epoch))
        return self.in_file_order(self._stream_starts[stream] + index)

    def in_file_order(self, places: np.ndarray) -> np.ndarray:
        """The ids of the training rows at these places, of `rows_per_epoch`."""
        return places + np.searchsorted(self._kept_before_held, places, side="right")

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids, dtype=np.int64)
        which = np.searchsorted(self._first_ids, ids, side="right") - 1
        lengths = np.empty(len(ids), dtype=np.int64)
        for at in np.flatnonzero(np.bincount(which)):
            here = which == at
            lengths[here] = self._sources[at].rows.lengths(ids[here] - self._first_ids[at])
        return lengths

    def row(self, id: int) -> Row:
        at = int(np.searchsorted(self._first_ids, id, side="right")) - 1
        return self._sources[at].rows.row(int(id - self._first_ids[at]))

    def epochs(self, rows: int) -> dict[str, float]:
        """The number of epochs of each source after that many rows."""
        labels = [source.label for source in self._sources]
        if self._sources[0].weight is not None:
            taken = np.array([count for _, count in sorted(self._mixture.counts(rows).items())])
        elif self._shuffle:
            taken = self._sizes * (rows / self.rows_per_epoch)
        else:
            epochs, rest = divmod(rows, self.rows_per_epoch)
            taken = epochs * self._sizes + np.clip(rest - (np.cumsum(self._sizes) - self._sizes), 0, self._sizes)
        return dict(zip(labels, (taken / self._sizes).tolist(), strict=True))
