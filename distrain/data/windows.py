"""Running text as rows: a source's documents are joined, and cut into windows of `max_length`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from distrain.data.cache import Cache
from distrain.data.groups import HEAD_TOKENS, group_of_ids, members
from distrain.data.ranges import CHUNK_ROWS, Ranges, chunks, joined, size_counts
from distrain.data.read.flat import FlatFile
from distrain.data.row import IGNORE_INDEX, Fields, Row
from distrain.data.store import StoredPart, mapped
from distrain.data.stored_fields import FieldSpan, fields_of
from distrain.runtime.files import read_json, write_json

_CHUNK_TOKENS, _MOST_TOKENS_UNCACHED = 1 << 21, 1 << 26

Stretch = tuple[StoredPart | FlatFile, int, int]  # where some tokens are stored, with their start and stop there


class TokenStream(Protocol):
    """Running text as token ids. Its first token begins a document."""

    tokens: int
    has_fields: bool

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where documents begin after the first id, counted from `start`."""

    def stretches(self, start: int, stop: int) -> Iterator["Stretch"]:
        """Where those ids are stored, in their order."""


class CachedText:
    """The running text of one part of the token cache."""

    def __init__(self, part: StoredPart) -> None:
        self.part, self.tokens, self.has_fields = part, part.summary.tokens, bool(part.summary.fields)

    def stretches(self, start: int, stop: int) -> Iterator["Stretch"]:
        yield self.part, start, stop

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        ends = self.part.array("ends")
        first, last = np.searchsorted(ends, [start + 1, stop])
        return self.part.array("tokens")[start:stop], ends[first:last] - start

    def documents(self) -> Iterator[np.ndarray]:
        """Each document as a `MEMBER` of its group."""
        ends, groups = self.part.array("ends"), self.part.array("groups")
        for first in range(0, len(ends), CHUNK_ROWS):
            bounds = np.concatenate([[ends[first - 1] if first else 0], ends[first : first + CHUNK_ROWS]])
            yield members(groups[first : first + CHUNK_ROWS], bounds[:-1], np.diff(bounds))


class FlatText:
    """The running text of one flat token file. Its index gives the documents; without one, they end in EOS."""

    def __init__(self, file: FlatFile, eos: int | None) -> None:
        self.file, self.eos, self.tokens, self.has_fields = file, eos, file.tokens, False

    def stretches(self, start: int, stop: int) -> Iterator["Stretch"]:
        yield self.file, start, stop

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._mapped()
        ids = tokens[start:stop]
        self.file.check(ids, start)
        if self.file.index:
            return ids, self.file.index.document_starts(start + 1, stop) - start
        # An EOS right after another, or at the file's start, is the next document's BOS or padding.
        is_eos = np.concatenate([[start == 0 or tokens[start - 1] == self.eos], ids[:-1] == self.eos])
        return ids, np.flatnonzero(is_eos[1:] & ~is_eos[:-1]) + 1

    def documents(self) -> Iterator[np.ndarray]:
        """The whole file as one `MEMBER`, since finding the copies in it would mean reading all of it."""
        yield members([group_of_ids(self._mapped()[:HEAD_TOKENS])], [0], [self.tokens])

    def _mapped(self) -> np.ndarray:
        return mapped(self.file.path, self.file.dtype, self.file.offset, self.file.digest)


class SplicedText:
    """Ranges of running text as one text, in which each begins a document. A gap between them reads as nothing."""

    def __init__(self, streams: Sequence[TokenStream], ranges: Ranges) -> None:
        """There is a stream for each range."""
        self._streams, self.ranges, self.tokens = streams, ranges, ranges.size
        self.has_fields = any(stream.has_fields for stream in streams)

    @classmethod
    def of(cls, text: TokenStream, ranges: Ranges) -> "SplicedText":
        return cls([text] * len(ranges.starts), ranges)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        pieces = [self._streams[at].read(low, high) for at, low, high in self.ranges.between(start, stop)]
        if len(pieces) == 1:
            return pieces[0]
        starts, done = [], 0
        for ids, inner_starts in pieces:
            starts += [np.array([done]), inner_starts + done]
            done += len(ids)
        return joined([ids for ids, _ in pieces]), joined(starts)[1:]

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        for at, low, high in self.ranges.between(start, stop):
            yield from self._streams[at].stretches(low, high)


def window_count(tokens: int, width: int) -> int:
    """A last window of one token is not counted, as it has nothing to learn."""
    return (tokens + width - 2) // width


class Windows:
    """Rows under sequence packing: consecutive windows over running text."""

    def __init__(self, text: SplicedText, width: int, cached_as: tuple[Cache, str] | None = None) -> None:
        self.text, self.width, self._cached_as = text, width, cached_as
        self.tokens = int(text.ranges.filled_before(np.array(len(self) * width)))
        self.longest = self.longest_sequence = min(width, self.tokens)

    def __len__(self) -> int:
        return window_count(self.text.tokens, self.width)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        filled_before = self.text.ranges.filled_before
        return filled_before((indices + 1) * self.width) - filled_before(indices * self.width)

    def row(self, index: int) -> Row:
        ids, inner_starts = self.text.read(index * self.width, (index + 1) * self.width)
        input_ids, starts = ids.astype(np.int64), np.concatenate([[0], inner_starts], dtype=np.int64)
        labels = input_ids.copy()
        labels[starts] = IGNORE_INDEX
        return Row(input_ids, labels, starts, self._fields(index) if self.text.has_fields else {})

    def stretches(self, index: int) -> Iterator[Stretch]:
        return self.text.stretches(index * self.width, (index + 1) * self.width)

    def _fields(self, index: int) -> Fields:
        spans: list[FieldSpan] = []
        length = 0
        for stored, start, stop in self.stretches(index):
            if isinstance(stored, StoredPart):
                spans += stored.field_spans(start, stop, length)
            length += stop - start
        return fields_of(spans, length)

    def holes(self) -> np.ndarray:
        """The windows that gaps leave with nothing to learn."""
        if not self._has_gaps:
            return joined([])
        return joined(indices[self.lengths(indices) < 2] for indices in chunks(len(self)))

    def size_counts(self, padded: bool) -> Counter[int]:
        """Under `padded` this reads all of the text, so for a large one the result is kept in the cache."""
        if not padded and not self._has_gaps:
            full, rest = divmod(self.tokens, self.width)
            return +Counter({self.width: full, rest: int(rest > 0)})
        if not (padded and self._cached_as and self.tokens > _MOST_TOKENS_UNCACHED):
            return self._counted(self._padded_sizes if padded else self.lengths)
        cache, key = self._cached_as

        def count_into(folder: Path) -> None:
            write_json(folder / "padded.json", self._counted(self._padded_sizes))

        folder = cache.made_once("sizes", key, count_into)
        return Counter({int(size): count for size, count in read_json(folder / "padded.json").items()})

    def _counted(self, measure: Callable[[np.ndarray], np.ndarray]) -> Counter[int]:
        return size_counts(map(measure, chunks(len(self), max(1, _CHUNK_TOKENS // self.width))))

    @property
    def _has_gaps(self) -> bool:
        return self.text.ranges.total < self.text.tokens

    def _padded_sizes(self, indices: np.ndarray) -> np.ndarray:
        """For consecutive windows: the number of documents times the longest."""
        ids, starts = self.text.read(int(indices[0]) * self.width, int(indices[-1] + 1) * self.width)
        bounds = np.unique(np.concatenate([[0], np.cumsum(self.lengths(indices))]))
        cuts = np.union1d(starts, bounds)
        firsts = np.searchsorted(cuts, bounds)
        return np.diff(firsts) * np.maximum.reduceat(np.diff(cuts), firsts[:-1]) if len(ids) else joined([])
