"""What a source gives to training and to evaluation, once its held-out rows are known."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from distrain.data.cache import key_of
from distrain.data.examples import Examples
from distrain.data.positions import SourceFiles
from distrain.data.ranges import Ranges, chunks, joined, size_counts
from distrain.data.row import Row
from distrain.data.source_rows import SourceRows
from distrain.data.windows import SplicedText, Stretch, Windows


class SelectedRows:
    """Ranges of a source's rows, less those that are `left_out`."""

    def __init__(self, rows: "Examples | Windows | SelectedRows", ranges: Ranges, left_out: np.ndarray | None = None):
        self._rows, self._ranges = rows, ranges
        self._left_out = joined([]) if left_out is None else left_out

    def __len__(self) -> int:
        return self._ranges.size

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._rows.lengths(self._ranges.items_at(indices))

    def row(self, index: int) -> Row:
        return self._rows.row(int(self._ranges.items_at(np.array(index))))

    def stretches(self, index: int) -> Iterator[Stretch]:
        return self._rows.stretches(int(self._ranges.items_at(np.array(index))))

    def holes(self) -> np.ndarray:
        """The indices that have no row."""
        gaps = Ranges.around(self._ranges.places, self._ranges.lengths, len(self))
        return np.sort(joined([gaps.items_at(np.arange(gaps.size)), self._ranges.places_of(self._left_out)]))


class EvalSet:
    """The rows to evaluate on from one source: all of them, or the held-out ones."""

    def __init__(self, name: str | None, rows: Examples | Windows | SelectedRows) -> None:
        self.name, self._rows = name, rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def longest(self) -> int:
        return max(self.size_counts(padded=False))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._rows.lengths(np.asarray(indices, dtype=np.int64))

    def row(self, index: int) -> Row:
        return self._rows.row(int(index))

    def size_counts(self, padded: bool) -> Counter[int]:
        """As `TrainRows.size_counts`."""
        if not isinstance(self._rows, SelectedRows):
            return self._rows.size_counts(padded)
        if padded:
            documents = (np.diff(row.starts, append=len(row)) for row in map(self.row, range(len(self))))
            return Counter(len(lengths) * int(lengths.max()) for lengths in documents)
        return size_counts(map(self.lengths, chunks(len(self))))


class TrainingExamples:
    """A source's examples for training. Those left out keep their numbers, so a branch may leave out others."""

    def __init__(self, source: SourceRows, left_out: np.ndarray) -> None:
        self.source, self._left_out = source, left_out
        self.files = SourceFiles(_names(source), 1, source.file_sizes)
        self.tokens = source.rows.tokens - int(source.rows.lengths(left_out).sum())

    def placed(self, ranges: Ranges) -> SelectedRows:
        return SelectedRows(self.source.rows, ranges, self._left_out)


class TrainingText:
    """A source's running text for training. What is left out is taken away first, so that the windows stay full."""

    def __init__(self, source: SourceRows, rows: Windows, left_out: Ranges) -> None:
        self.source, self._width = source, rows.width
        self._text = SplicedText.of(rows.text, Ranges.around(left_out.starts, left_out.lengths, rows.text.tokens))
        self.tokens = Windows(self._text, rows.width).tokens
        names, sizes = zip(*source.file_sizes, strict=True)
        bounds = np.cumsum([0, *sizes])
        kept = np.diff(bounds - Ranges(left_out.starts, left_out.lengths, left_out.starts).filled_before(bounds))
        self.files = SourceFiles(_names(source), rows.width, list(zip(names, kept.tolist(), strict=True)))

    def placed(self, ranges: Ranges) -> Windows:
        layout = [array.tolist() for each in (self._text.ranges, ranges) for array in (each.starts, each.lengths)]
        key = key_of(self.source.identity, layout, ranges.places.tolist())
        return Windows(SplicedText.of(self._text, ranges), self._width, (self.source.cache, key))


class TrainingRemainder:
    """The rows of a source that `data.hold_out=position` leaves. They are numbered anew, as if they were one file."""

    def __init__(self, source: SourceRows, held: np.ndarray) -> None:
        self.source, self._rows = source, SelectedRows(source.rows, Ranges.around(held, 1, len(source.rows)))
        self.files = SourceFiles(_names(source), 1, [(source.content, len(self._rows))])
        self.tokens = source.rows.tokens - int(source.rows.lengths(held).sum())

    def placed(self, ranges: Ranges) -> SelectedRows:
        return SelectedRows(self._rows, ranges)


TrainingSource = TrainingExamples | TrainingText | TrainingRemainder


def _names(source: SourceRows) -> tuple[str, str]:
    return source.content, source.source.spec.path


def training_source(source: SourceRows, left_out: np.ndarray) -> TrainingSource:
    """`left_out` has a `MEMBER` for each example, or each range of text."""
    if isinstance(source.rows, Windows):
        return TrainingText(source, source.rows, Ranges(left_out["start"], left_out["size"]))
    return TrainingExamples(source, np.ascontiguousarray(left_out["start"]))


def eval_set(source: SourceRows, held: np.ndarray) -> EvalSet:
    """`held` has a `MEMBER` for each example, or each range of text."""
    rows, ranges = source.rows, Ranges(held["start"], held["size"])
    if isinstance(rows, Windows):
        return EvalSet(source.name, Windows(SplicedText.of(rows.text, ranges), rows.width))
    return EvalSet(source.name, SelectedRows(rows, ranges))
