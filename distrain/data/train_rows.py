"""The rows to train on, in their order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distrain.data.order import PartOrder, StagedMixture, Stream
from distrain.data.positions import FileIndex, PartState
from distrain.data.ranges import joined
from distrain.data.row import Row
from distrain.data.selections import SelectedRows, TrainingSource
from distrain.data.source_rows import SourceRows
from distrain.data.windows import Stretch, Windows
from distrain.errors import UserError
from distrain.recipe.stages import at_step, combined, stages_of, total_over


class _Segment(NamedTuple):
    first_id: int
    rows: SelectedRows | Windows
    source: SourceRows


class _Part:
    """The rows of a part's slots, and their order. A slot's row has the id `first_id + slot`."""

    def __init__(
        self, state: PartState, first_id: int, sources: list[TrainingSource], files: FileIndex, seed: int | None
    ) -> None:
        self.state, self.first_id = state, first_id
        self.segments: list[_Segment] = []
        self.sizes: Counter[int] = Counter()  # the rows of each source
        holes, slot = [], 0
        for segment in state.segments:
            if located := files.located(segment):
                source, ranges = located
                rows = sources[source].placed(ranges)
                self.segments.append(_Segment(first_id + slot, rows, sources[source].source))
                holes.append(slot + rows.holes())
                self.sizes[source] += segment.slots - len(holes[-1])
            else:
                holes.append(np.arange(slot, slot + segment.slots))
            slot += segment.slots
        self.holes = joined(holes)
        self.order = PartOrder(slot, self.holes, state.number, state.start, seed)


class TrainRows:
    """The training rows of all sources, and their endless order: a pure function of the starting positions."""

    def __init__(
        self,
        sources: list[TrainingSource],
        seed: int | None,
        positions: Mapping[str, Any],
        batch_size: int | dict[int, int] = 1,
    ) -> None:
        """Without a seed the rows come in file order. The batch size tells at which row a stage begins."""
        self._sources, self._shuffle, self._batch_size = sources, seed is not None, batch_size
        self._since, self.since_step = positions.get("since", 0), positions.get("since_step", 0)  # a branch's start
        # Sources without weights are one stream; with weights each is its own, and starts again when it runs out.
        streams = [0 if each.source.weight is None else at for at, each in enumerate(sources)]
        self._parts: list[_Part] = []
        self._unused: list[dict[str, Any]] = []  # a later branch may have their files again
        self._lay_out(FileIndex([source.files for source in sources], streams), positions, seed)
        self._segments = [segment for part in self._parts for segment in part.segments]
        self._first_ids = np.array([segment.first_id for segment in self._segments])
        holes = joined([part.first_id + part.holes for part in self._parts])
        self._rows_before_holes = holes - np.arange(len(holes))
        if not self._parts:
            raise _no_rows(1)
        self._sizes = sum((part.sizes for part in self._parts), Counter[int]())
        self.rows_per_epoch = self._sizes.total()
        self.longest = max(sources[at].source.rows.longest for at in self._sizes)
        self._mix(streams)

    def _lay_out(self, files: FileIndex, positions: Mapping[str, Any], seed: int | None) -> None:
        next_id = 0
        for state in files.parts(positions):
            is_present = any(map(files.located, state.segments))
            part = _Part(state, next_id, self._sources, files, seed) if is_present else None
            if part and part.order.rows and any(map(self._is_ever_read, part.sizes)):
                self._parts.append(part)
                next_id += state.slots
            else:
                self._unused.append(state.as_json(state.start))

    def _is_ever_read(self, source: int) -> bool:
        weight = self._sources[source].source.weight
        return weight is None or any(stages_of(weight).values())

    def _mix(self, streams: list[int]) -> None:
        by_stream = defaultdict(list)
        for part in self._parts:
            by_stream[streams[next(iter(part.sizes))]].append(part)
        numbers = sorted(by_stream)
        self._stream_parts = [by_stream[number] for number in numbers]
        self._streams = [Stream([part.order for part in parts], self._shuffle) for parts in self._stream_parts]
        given = [self._sources[number].source.weight for number in numbers]
        weights: dict[int, Sequence[float]]
        weights = combined(lambda *each: [1.0 if weight is None else weight for weight in each], *given)
        for step in (step for step, each in weights.items() if not any(each)):
            raise _no_rows(step)
        first = self.since_step + 1
        steps = [first, *(step for step in weights if step > first)]
        self._mixture = StagedMixture([(self.cursor_before(step), at_step(weights, step)) for step in steps])
        means = [sum(self._sources[at].tokens for at in sizes) / sizes.total() for sizes in self._stream_sizes()]
        by_stage = {step: float(np.average(means, weights=each)) for step, each in weights.items()}
        self.mean_length = by_stage if len(by_stage) > 1 else by_stage[1]

    def _stream_sizes(self) -> Iterator[Counter[int]]:
        return (sum((part.sizes for part in parts), Counter[int]()) for parts in self._stream_parts)

    @property
    def has_stages(self) -> bool:
        """Whether the weights change after the run's first step."""
        return len(self._mixture.starts) > 1

    def cursor_before(self, step: int) -> int:
        """The rows that are taken before a step, if all steps since the run's start have taken theirs from here."""
        return self._since + total_over(self._batch_size, self.since_step, step - 1)

    def pick(self, cursor: int, count: int) -> np.ndarray:
        """The ids of `count` rows of the endless order, from `cursor` on, or from a branch's start if that is later."""
        streams, before = self._mixture.assign(max(cursor, self._since), count)
        ids = np.empty(count, np.int64)
        for stream, places in _places_by_value(streams):
            parts, taken = self._streams[stream].assign(int(before[places[0]]), len(places))
            for at, own in _places_by_value(parts):
                part = self._stream_parts[stream][at]
                ids[places[own]] = part.first_id + part.order.slots_at(taken[own])
        return ids

    def positions(self, cursor: int) -> dict[str, Any]:
        """Where each part is at that cursor, as JSON."""
        taken = dict(self._taken(cursor))
        parts = [part.state.as_json(part.order.position(taken[part])) for part in self._parts]
        return {"since": self._since, "since_step": self.since_step, "parts": parts + self._unused}

    def _taken(self, cursor: int) -> Iterator[tuple[_Part, int]]:
        """The rows that each part has given since the run started."""
        for stream, count in enumerate(self._mixture.counts(max(cursor, self._since)).tolist()):
            counts = self._streams[stream].counts(count)
            yield from zip(self._stream_parts[stream], counts.tolist(), strict=True)

    def in_file_order(self, places: np.ndarray) -> np.ndarray:
        """The ids of the training rows at these places, of `rows_per_epoch`."""
        return places + np.searchsorted(self._rows_before_holes, places, side="right")

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids, dtype=np.int64)
        lengths = np.empty(len(ids), dtype=np.int64)
        for at, places in _places_by_value(np.searchsorted(self._first_ids, ids, side="right") - 1):
            first_id, rows, _ = self._segments[at]
            lengths[places] = rows.lengths(ids[places] - first_id)
        return lengths

    def row(self, id: int) -> Row:
        first_id, rows, source = self._segment_of(id)
        row = rows.row(int(id - first_id))
        return replace(row, source=source.name) if source.name else row

    def origin(self, id: int) -> tuple[str, Iterator[Stretch]]:
        """A row's source, by its name or else its path, and where its tokens are stored."""
        first_id, rows, source = self._segment_of(id)
        return source.label, rows.stretches(int(id - first_id))

    def _segment_of(self, id: int) -> _Segment:
        return self._segments[int(np.searchsorted(self._first_ids, id, side="right")) - 1]

    def size_counts(self, padded: bool) -> Counter[int]:
        """How many rows have each size, held-out examples included.

        That is a row's length; or, if `padded`, the number of its documents times the longest.
        """
        windows = [rows for _, rows, _ in self._segments if isinstance(rows, Windows)]
        others = [self._sources[at].source.rows for at in self._sizes if self._sources[at].files.width == 1]
        return sum((rows.size_counts(padded) for rows in (*windows, *others)), Counter[int]())

    def epochs(self, rows: int) -> dict[str, float]:
        """The number of epochs of each source once the cursor is at `rows`."""
        read: dict[int, float] = defaultdict(float)
        for part, taken in self._taken(rows):
            epochs, rest = divmod(part.order.done + taken, part.order.rows)
            before = 0
            for at, size in part.sizes.items():
                share = rest * size / part.order.rows if self._shuffle else min(max(rest - before, 0), size)
                read[at] += epochs * size + share
                before += size
        return {each.source.label: read[at] / (self._sizes[at] or 1) for at, each in enumerate(self._sources)}

    def tokens(self, rows: int) -> dict[str, int]:
        """About how many tokens each source has given by then."""
        epochs = self.epochs(rows)
        return {each.source.label: round(epochs[each.source.label] * each.tokens) for each in self._sources}


def _no_rows(step: int) -> UserError:
    return UserError(f"All rows of the sources that have a weight at step {step} are held out. Give another a weight.")


def _places_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for value in np.flatnonzero(np.bincount(values)).tolist():
        yield value, np.flatnonzero(values == value)
