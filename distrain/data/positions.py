"""Where a run is in each source, as the JSON that a checkpoint holds, and how a later start finds its files in it.

A *part* is the rows that are shuffled together: those of the files that joined a run at the same time. Its slots never
change. A file that is gone leaves holes in them, and one that is new goes into a new part.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from distrain.data.order import Mixture, Position
from distrain.data.ranges import Ranges
from distrain.data.windows import window_count


class SourceFiles(NamedTuple):
    """What one source has for training. Sizes count examples, or tokens of running text."""

    names: tuple[str, str]  # for the source as a whole: a hash of all its files, and its path
    width: int  # the tokens of a window; 1 for examples
    sizes: list[tuple[str, int]]  # each file's hash and size


class FileRange(NamedTuple):
    """`length` examples or tokens of a file, from `start` on, which lie at `place` in a segment."""

    file: str
    start: int
    length: int
    place: int


class Segment(NamedTuple):
    """The files that one source gave to a part, end to end."""

    width: int
    size: int
    files: list[FileRange]

    @property
    def slots(self) -> int:
        return self.size if self.width == 1 else window_count(self.size, self.width)


@dataclass(frozen=True)
class PartState:
    """A part's files, and where it was when the run started."""

    number: int  # with the seed, it decides the shuffle
    segments: list[Segment]
    start: Position

    @property
    def slots(self) -> int:
        return sum(segment.slots for segment in self.segments)

    def as_json(self, now: Position) -> dict[str, Any]:
        return {"number": self.number, "segments": self.segments, "start": self.start, "now": now}


def positions_of_a_branch(saved: Mapping[str, Any], cursor: int, step: int = 0) -> dict[str, Any]:
    """The positions that a branch starts with. `cursor` and `step` are its own counts of rows and steps by then."""
    start = {"since": cursor, "since_step": step}
    if "from_start" in saved:
        return start | {"parts": [], "whole_sources": list(_whole_sources(**saved["from_start"]))}
    return start | {"parts": [part | {"start": part["now"]} for part in saved.get("parts", [])]}


def _whole_sources(
    sources: list[str], weights: list[float] | None, seed: int, shuffle: bool, rows: int
) -> Iterator[tuple[int, list[str], Position]]:
    """Positions in short: `rows` were taken from the start of sources that are named by hash or by path."""
    shuffles = [(0, seed)] if shuffle else []
    for stream, taken in sorted(Mixture(weights or [1.0]).counts(rows).items()):
        yield stream, [sources[stream]] if weights else sources, Position(taken, shuffles)


class _File(NamedTuple):
    source: int
    start: int  # within the source
    size: int


class FileIndex:
    """The files of a run's sources, by their hashes. `streams` says which sources are mixed as one."""

    def __init__(self, sources: Sequence[SourceFiles], streams: Sequence[int]) -> None:
        self._sources, self._streams = sources, streams
        self._files: dict[str, _File] = {}
        self._names: list[list[str]] = [[] for _ in sources]
        seen: Counter[str] = Counter()
        for at, source in enumerate(sources):
            starts = itertools.accumulate((size for _, size in source.sizes), initial=0)
            for (digest, size), start in zip(source.sizes, starts, strict=False):
                name = f"{digest}#{seen[digest]}" if seen[digest] else digest  # each copy has its own position
                seen[digest] += 1
                self._files[name] = _File(at, start, size)
                self._names[at].append(name)

    def parts(self, saved: Mapping[str, Any]) -> list[PartState]:
        """The saved parts, split so that each lies in one stream or in none, and then those of the new files."""
        earlier = [*map(_parsed, saved.get("parts", [])), *self._of_whole_sources(saved.get("whole_sources", []))]
        parts = [self._rescaled(piece) for part in earlier for piece in self._split(part)]
        return parts + list(self._new_parts(parts))

    def located(self, segment: Segment) -> tuple[int, Ranges] | None:
        """The source that has the segment's files, and their ranges in it."""
        found = [(self._files[each.file], each) for each in segment.files if each.file in self._files]
        ranges = [
            (file.start + each.start, min(each.length, file.size - each.start), each.place)
            for file, each in found
            if file.size > each.start
        ]
        if not ranges:
            return None
        starts, lengths, places = zip(*ranges, strict=True)
        return found[0][0].source, Ranges(starts, lengths, places, segment.size)

    def _source_of(self, each: FileRange) -> int | None:
        return self._files[each.file].source if each.file in self._files else None

    def _split(self, part: PartState) -> Iterator[PartState]:
        """Each piece keeps the slots and the position, and has holes for the others' files."""
        is_divided = any(len({*map(self._source_of, segment.files)} - {None}) > 1 for segment in part.segments)
        pieces: dict[int | None, list[Segment]] = defaultdict(lambda: [s._replace(files=[]) for s in part.segments])
        for at, segment in enumerate(part.segments):
            for each in segment.files:
                source = self._source_of(each)
                pieces[source if is_divided or source is None else self._streams[source]][at].files.append(each)
        return (replace(part, segments=segments) for segments in pieces.values())

    def _rescaled(self, part: PartState) -> PartState:
        """Windows of another width are other rows, so only the share that was taken can be kept."""
        segments = []
        for segment in part.segments:
            source = self._source_of(segment.files[0]) if segment.files else None
            segments.append(segment if source is None else segment._replace(width=self._sources[source].width))
        new = replace(part, segments=segments)
        old_slots, slots = max(1, part.slots), new.slots
        shuffles = [(start * slots // old_slots, seed) for start, seed in part.start.shuffles]
        return replace(new, start=Position(part.start.taken * slots // old_slots, shuffles))

    def _new_parts(self, earlier: list[PartState]) -> Iterator[PartState]:
        known: Counter[str] = Counter()
        for each in (each for part in earlier for segment in part.segments for each in segment.files):
            known[each.file] = max(known[each.file], each.start + each.length)
        first_number = max((part.number + 1 for part in earlier), default=0)
        by_stream = defaultdict(list)
        for source, stream in enumerate(self._streams):
            if (segment := self._segment(source, known)).files:
                by_stream[stream].append(segment)
        return (PartState(first_number + stream, segments, Position(0, [])) for stream, segments in by_stream.items())

    def _segment(self, source: int, known: Counter[str]) -> Segment:
        """All that the source's files have beyond what is `known` of each, as when a `limit` has been raised."""
        files, size = [], 0
        for name in self._names[source]:
            if (length := self._files[name].size - known[name]) > 0:
                files.append(FileRange(name, known[name], length, size))
                size += length
        return Segment(self._sources[source].width, size, files)

    def _of_whole_sources(self, saved: Sequence[Any]) -> Iterator[PartState]:
        unclaimed = dict(enumerate(self._sources))
        for number, names, start in saved:
            segments = []
            for name in names:
                for at in [at for at, source in unclaimed.items() if name in source.names][:1]:
                    del unclaimed[at]
                    segments.append(self._segment(at, Counter()))
            if len(segments) == len(names):  # without one of them, the slots of the others are unknown
                yield PartState(number, segments, Position(*start))


def _parsed(part: Mapping[str, Any]) -> PartState:
    segments = [Segment(width, size, [FileRange(*each) for each in files]) for width, size, files in part["segments"]]
    return PartState(part["number"], segments, Position(*part["start"]))
