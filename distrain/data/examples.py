"""Examples as rows. An index, cached for each `max_length` and overlong policy, lists those that are kept."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrain.data.cache import Cache, key_of, version_of
from distrain.data.groups import members
from distrain.data.limits import LengthLimit
from distrain.data.prompt_examples import prompt_row
from distrain.data.ranges import CHUNK_ROWS, chunks, size_counts
from distrain.data.row import IGNORE_INDEX, Row
from distrain.data.store import EXAMPLE, StoredPart, mapped
from distrain.data.stored_fields import fields_of
from distrain.data.windows import Stretch
from distrain.runtime.files import read_json, write_json

_ENTRY = np.dtype([("start", "<i8"), ("length", "<i4"), ("part", "<i4"), ("group", "<u8")])


class Examples:
    """A source's rows where each is one example, or one document under `data.pack=false`."""

    _entry, _sequences = _ENTRY, 1

    def __init__(self, parts: list[StoredPart], limit: LengthLimit, overlong: str, cache: Cache) -> None:
        self._parts, self._limit, self._max_length, self._overlong = parts, limit, limit.tokens, overlong
        key = key_of([part.folder.name for part in parts], limit.tokens, overlong)
        folder = cache.made_once("indexes", key, self._write_index)
        self.counts: Counter[str] = Counter(read_json(folder / "counts.json"))
        self.tokens, self.longest = self.counts["tokens"], self.counts["longest"]
        self.longest_sequence = self.counts["longest sequence"]
        self.file_rows: list[int] = read_json(folder / "file_rows.json")  # for each file of each part
        self._index = (
            mapped(folder / "index.bin", self._entry, 0, version_of(folder)) if self.tokens else np.empty(0, _ENTRY)
        )

    def __len__(self) -> int:
        return len(self._index)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._index["length"][indices].astype(np.int64)

    def row(self, index: int) -> Row:
        return self._stored(*self._index[index].tolist()[:3])

    def stretches(self, index: int) -> Iterator[Stretch]:
        """Where a row's first token is stored, which tells its file and line."""
        start, _, which = self._index[index].tolist()[:3]
        yield self._parts[which], start, start + 1

    def members(self) -> Iterator[np.ndarray]:
        """Each row as a `MEMBER` of its group."""
        return (members(self._index["group"][indices], indices, 1) for indices in chunks(len(self)))

    def size_counts(self, padded: bool) -> Counter[int]:
        entries = (self._index[start : start + CHUNK_ROWS] for start in range(0, len(self), CHUNK_ROWS))
        return size_counts(self._sequences * self._longest_of(some) if padded else some["length"] for some in entries)

    def _longest_of(self, entries: np.ndarray) -> np.ndarray:
        """The longest sequence of each row."""
        return entries["length"]

    def _stored(self, start: int, length: int, which: int) -> Row:
        part = self._parts[which]
        ids = part.array("tokens")[start : start + length].astype(np.int64)
        fields = fields_of(part.field_spans(start, start + length), length) if part.summary.fields else {}
        if part.summary.kind == "text":
            return Row(ids, np.concatenate([[IGNORE_INDEX], ids[1:]]), fields=fields)
        images = part.images.within(start, length) if part.images else ()
        return Row(ids, part.array("labels")[start : start + length].astype(np.int64), fields=fields, images=images)

    def _write_index(self, folder: Path) -> None:
        counts: Counter[str] = Counter()
        file_rows = [np.zeros(len(part.digests), np.int64) for part in self._parts]
        with (folder / "index.bin").open("wb") as index:
            for which, examples in self._chunks():
                entries, files = self._entries(examples, which, counts)
                file_rows[which] += np.bincount(files, minlength=len(file_rows[which]))
                index.write(entries.tobytes())
                counts["tokens"] += int(entries["length"].sum())
                counts["longest"] = max(counts["longest"], int(entries["length"].max(initial=0)))
                counts["with context"] += int((examples["first_learned"] > 1).sum())
                longest = int(self._longest_of(entries).max(initial=0))
                counts["longest sequence"] = max(counts["longest sequence"], longest)
        write_json(folder / "counts.json", counts)
        write_json(folder / "file_rows.json", np.concatenate(file_rows).tolist())

    def _entries(self, examples: np.ndarray, which: int, counts: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        """Those that are kept, and the file of each."""
        entries = np.empty(len(examples), dtype=_ENTRY)
        entries["start"], entries["part"], entries["group"] = examples["start"], which, examples["group"]
        entries["length"] = self._kept_lengths(examples, self._parts[which])
        keeps = self._keeps(examples, self._parts[which], counts)
        return entries[keeps], examples["file"][keeps]

    def _kept_lengths(self, examples: np.ndarray, part: StoredPart) -> np.ndarray:
        lengths = np.minimum(examples["length"], self._max_length)
        return part.images.between_images(examples["start"], lengths) if part.images else lengths

    def _chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        for which, part in enumerate(self._parts):
            for start in range(0, part.summary.rows, CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                yield which, _documents(part, chunk) if part.summary.kind == "text" else part.array("examples")[chunk]

    def _keeps(self, examples: np.ndarray, part: StoredPart, counts: Counter[str]) -> np.ndarray:
        too_long = examples["length"] > self._max_length
        if self._overlong == "error" and too_long.any():
            first = examples[too_long][0]
            length = f"{'at least ' if part.summary.counts.get('cut messages') else ''}{first['length']}"
            raise self._limit.refusal(part.place(first["file"], first["line"]), length)
        if self._overlong == "drop":
            counts["dropped"] += int(too_long.sum())
            return ~too_long
        has_target = examples["first_learned"] < self._max_length
        counts["cut"] += int((too_long & has_target).sum())
        counts["cut tokens"] += int(
            (examples["length"] - self._kept_lengths(examples, part))[too_long & has_target].sum()
        )
        counts["no target left"] += int((~has_target).sum())
        return has_target


class Prompts(Examples):
    """A source's prompts, which the model answers in training."""

    def _stored(self, start: int, length: int, which: int) -> Row:
        return prompt_row(super()._stored(start, length, which), *self._parts[which].record_at(start))


class Pairs(Examples):
    """A source's preference pairs. Each is stored as two examples, and `max_length` bounds each of the two."""

    _entry = np.dtype([*_ENTRY.descr, ("chosen_length", "<i4"), ("rejected_start", "<i8")])
    _sequences = 2

    def row(self, index: int) -> Row:
        start, length, which, _, split, rejected_start = self._index[index].tolist()
        chosen, rejected = self._stored(start, split, which), self._stored(rejected_start, length - split, which)
        return as_pair(chosen, rejected)

    def _longest_of(self, entries: np.ndarray) -> np.ndarray:
        return np.maximum(entries["chosen_length"], entries["length"] - entries["chosen_length"])

    def _entries(self, examples: np.ndarray, which: int, counts: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        pairs, tokens = examples.reshape(-1, 2), self._parts[which].array("tokens")
        starts, lengths = pairs["start"], self._kept_lengths(pairs, self._parts[which])
        longer = pairs[:, 0].copy()
        longer["length"], longer["first_learned"] = pairs["length"].max(1), pairs["first_learned"].max(1)
        differ = np.ones(len(pairs), dtype=bool)
        needed = longer["first_learned"] + 1 if self._overlong == "truncate" else longer["length"]
        for at in np.flatnonzero((lengths[:, 0] == lengths[:, 1]) & (needed <= self._max_length)):
            chosen, rejected = (tokens[start : start + lengths[at, 0]] for start in starts[at])
            differ[at] = (chosen != rejected).any()
        counts["same answers"] += int((~differ).sum())
        entries = np.empty(len(pairs), dtype=self._entry)
        entries["start"], entries["rejected_start"], entries["part"] = starts[:, 0], starts[:, 1], which
        entries["length"], entries["chosen_length"], entries["group"] = lengths.sum(1), lengths[:, 0], longer["group"]
        keeps = self._keeps(longer[differ], self._parts[which], counts)
        return entries[differ][keeps], longer["file"][differ][keeps]


def as_pair(chosen: Row, rejected: Row) -> Row:
    ids, labels = np.append(chosen.input_ids, rejected.input_ids), np.append(chosen.labels, rejected.labels)
    images = (*chosen.images, *(image.moved(len(chosen)) for image in rejected.images))
    return Row(ids, labels, np.array([0, len(chosen)]), chosen.fields, images=images)


def _documents(part: StoredPart, chunk: slice) -> np.ndarray:
    """Documents as examples. One of a single token has nothing to learn."""
    ends, places = part.array("ends")[chunk], part.array("places")[chunk]
    examples = np.ones(len(ends), dtype=EXAMPLE)
    examples["start"] = np.concatenate([[part.array("ends")[chunk.start - 1] if chunk.start else 0], ends[:-1]])
    examples["length"] = np.minimum(ends - examples["start"], np.iinfo(np.int32).max)
    examples["file"], examples["line"], examples["group"] = places["file"], places["line"], part.array("groups")[chunk]
    return examples[examples["length"] > 1]
