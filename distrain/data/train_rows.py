"""The rows to train on, in their order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distrain.data.order import Mixture, PartOrder, Stream
from distrain.data.positions import FileIndex, PartState
from distrain.data.ranges import joined
from distrain.data.row import Row
from distrain.data.selections import SelectedRows, TrainingSource
from distrain.data.windows import Windows


class _Part:
    """The rows of a part's slots, and their order. A slot's row has the id `first_id + slot`."""

    def __init__(
        self, state: PartState, first_id: int, sources: list[TrainingSource], files: FileIndex, seed: int | None
    ) -> None:
        self.state, self.first_id = state, first_id
        self.segments: list[tuple[int, SelectedRows | Windows]] = []  # each with its first id
        self.sizes: Counter[int] = Counter()  # the rows of each source
        holes, slot = [], 0
        for segment in state.segments:
            if located := files.located(segment):
                source, ranges = located
                rows = sources[source].placed(ranges)
                self.segments.append((first_id + slot, rows))
                holes.append(slot + rows.holes())
                self.sizes[source] += segment.slots - len(holes[-1])
            else:
                holes.append(np.arange(slot, slot + segment.slots))
            slot += segment.slots
        self.holes = joined(holes)
        self.order = PartOrder(slot, self.holes, state.number, state.start, seed)


class TrainRows:
    """The training rows of all sources, and their endless order: a pure function of the starting positions."""

    def __init__(self, sources: list[TrainingSource], seed: int | None, positions: Mapping[str, Any]) -> None:
        """Without a seed the rows come in file order."""
        self._sources, self._shuffle, self._since = sources, seed is not None, positions.get("since", 0)
        # Sources without weights are one stream; with weights each is its own, and starts again when it runs out.
        streams = [0 if each.source.weight is None else at for at, each in enumerate(sources)]
        self._parts: list[_Part] = []
        self._unused: list[dict[str, Any]] = []  # a later branch may have their files again
        self._lay_out(FileIndex([source.files for source in sources], streams), positions, seed)
        self._segments = [segment for part in self._parts for segment in part.segments]
        self._first_ids = np.array([first for first, _ in self._segments])
        holes = joined([part.first_id + part.holes for part in self._parts])
        self._rows_before_holes = holes - np.arange(len(holes))
        self._sizes = sum((part.sizes for part in self._parts), Counter[int]())
        self.rows_per_epoch = self._sizes.total()
        self.longest = max(sources[at].source.rows.longest for at in self._sizes)
        weights = [sources[at].source.weight or size for at, size in self._sizes.items()]
        means = [sources[at].tokens / size for at, size in self._sizes.items()]
        self.mean_length = float(np.average(means, weights=weights))
        self._mix(streams)

    def _lay_out(self, files: FileIndex, positions: Mapping[str, Any], seed: int | None) -> None:
        next_id = 0
        for state in files.parts(positions):
            is_present = any(map(files.located, state.segments))
            if is_present and (part := _Part(state, next_id, self._sources, files, seed)).order.rows:
                self._parts.append(part)
                next_id += state.slots
            else:
                self._unused.append(state.as_json(state.start))

    def _mix(self, streams: list[int]) -> None:
        by_stream = defaultdict(list)
        for part in self._parts:
            by_stream[streams[next(iter(part.sizes))]].append(part)
        numbers = sorted(by_stream)
        self._stream_parts = [by_stream[number] for number in numbers]
        self._streams = [Stream([part.order for part in parts], self._shuffle) for parts in self._stream_parts]
        self._mixture = Mixture([self._sources[number].source.weight or 1.0 for number in numbers])
        self._counts_at_start = self._mixture.counts(self._since)

    def pick(self, cursor: int, count: int) -> np.ndarray:
        """The ids of `count` rows of the endless order, from `cursor` on, or from a branch's start if that is later."""
        streams, before = self._mixture.assign(max(cursor, self._since), count)
        ids = np.empty(count, np.int64)
        for stream, places in _places_by_value(streams):
            first = int(before[places[0]]) - self._counts_at_start[stream]
            parts, taken = self._streams[stream].assign(first, len(places))
            for at, own in _places_by_value(parts):
                part = self._stream_parts[stream][at]
                ids[places[own]] = part.first_id + part.order.slots_at(taken[own])
        return ids

    def positions(self, cursor: int) -> dict[str, Any]:
        """Where each part is at that cursor, as JSON."""
        taken = dict(self._taken(cursor))
        parts = [part.state.as_json(part.order.position(taken[part])) for part in self._parts]
        return {"since": self._since, "parts": parts + self._unused}

    def _taken(self, cursor: int) -> Iterator[tuple[_Part, int]]:
        """The rows that each part has given since the run started."""
        for stream, count in self._mixture.counts(max(cursor, self._since)).items():
            counts = self._streams[stream].counts(count - self._counts_at_start[stream])
            yield from zip(self._stream_parts[stream], counts.tolist(), strict=True)

    def in_file_order(self, places: np.ndarray) -> np.ndarray:
        """The ids of the training rows at these places, of `rows_per_epoch`."""
        return places + np.searchsorted(self._rows_before_holes, places, side="right")

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids, dtype=np.int64)
        lengths = np.empty(len(ids), dtype=np.int64)
        for at, places in _places_by_value(np.searchsorted(self._first_ids, ids, side="right") - 1):
            first_id, rows = self._segments[at]
            lengths[places] = rows.lengths(ids[places] - first_id)
        return lengths

    def row(self, id: int) -> Row:
        first_id, rows = self._segments[int(np.searchsorted(self._first_ids, id, side="right")) - 1]
        return rows.row(int(id - first_id))

    def size_counts(self, padded: bool) -> Counter[int]:
        """How many rows have each size, held-out examples included.

        That is a row's length; or, if `padded`, the number of its documents times the longest.
        """
        windows = [rows for _, rows in self._segments if isinstance(rows, Windows)]
        others = [self._sources[at].source.rows for at in self._sizes if self._sources[at].files.width == 1]
        return sum((rows.size_counts(padded) for rows in (*windows, *others)), Counter[int]())

    def epochs(self, rows: int) -> dict[str, float]:
        """The number of epochs of each source once the cursor is at `rows`."""
        read: dict[int, float] = dict.fromkeys(sorted(self._sizes), 0)
        for part, taken in self._taken(rows):
            epochs, rest = divmod(part.order.done + taken, part.order.rows)
            before = 0
            for at, size in part.sizes.items():
                share = rest * size / part.order.rows if self._shuffle else min(max(rest - before, 0), size)
                read[at] += epochs * size + share
                before += size
        return {self._sources[at].source.label: count / self._sizes[at] for at, count in read.items()}


def _places_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for value in np.flatnonzero(np.bincount(values)).tolist():
        yield value, np.flatnonzero(values == value)
