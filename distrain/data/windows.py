"""Running text as rows: a source's documents are joined, and cut into windows of `max_length`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from distrain.data.read.flat import FlatFile
from distrain.data.row import IGNORE_INDEX, Row
from distrain.data.store import StoredPart, mapped


class TokenStream(Protocol):
    """The tokens of one file or part. Its first token begins a document."""

    tokens: int

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where documents begin after the first id, counted from `start`."""


class CachedText:
    """The running text of one part of the token cache."""

    def __init__(self, part: StoredPart) -> None:
        self.part, self.tokens = part, part.summary.tokens

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        ends = self.part.array("ends")
        first, last = np.searchsorted(ends, [start + 1, stop])
        return self.part.array("tokens")[start:stop], ends[first:last] - start


class FlatText:
    """The running text of one flat token file, whose documents end in EOS."""

    def __init__(self, file: FlatFile, eos: int) -> None:
        self.file, self.eos, self.tokens = file, eos, file.tokens

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = mapped(self.file.path, self.file.dtype, self.file.offset, self.file.digest)
        ids = tokens[start:stop]
        self.file.check(ids, start)
        # An EOS right after another, or at the file's start, is the next document's BOS or padding.
        is_eos = np.concatenate([[start == 0 or tokens[start - 1] == self.eos], ids[:-1] == self.eos])
        return ids, np.flatnonzero(is_eos[1:] & ~is_eos[:-1]) + 1


class Windows:
    """A source's rows under sequence packing: consecutive windows over its documents."""

    def __init__(self, streams: Sequence[TokenStream], max_length: int) -> None:
        self._streams = [stream for stream in streams if stream.tokens]
        self._bounds = np.cumsum([0, *(stream.tokens for stream in self._streams)])
        self._width = max_length
        total = int(self._bounds[-1])
        self.tokens = total - (total % max_length == 1)  # a last window of one token has nothing to learn
        self.longest = min(max_length, self.tokens)

    def __len__(self) -> int:
        return -(-self.tokens // self._width)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.minimum(self._width, self.tokens - indices * self._width)

    def row(self, index: int) -> Row:
        start = at = index * self._width
        stop = min(start + self._width, self.tokens)
        ids, starts = [], []
        which = int(np.searchsorted(self._bounds, start, side="right")) - 1
        while at < stop:
            base, end = int(self._bounds[which]), min(stop, int(self._bounds[which + 1]))
            tokens, inner_starts = self._streams[which].read(at - base, end - base)
            ids.append(tokens)
            starts += [np.array([at - start]), inner_starts + (at - start)]
            at, which = end, which + 1
        input_ids, document_starts = np.concatenate(ids, dtype=np.int64), np.concatenate(starts, dtype=np.int64)
        labels = input_ids.copy()
        labels[document_starts] = IGNORE_INDEX
        return Row(input_ids, labels, document_starts)
