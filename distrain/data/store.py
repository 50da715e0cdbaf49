"""A part's tokens on disk. They depend on `max_length` only where a long chat was cut short.

tokens.bin    every id, as uint16 or uint32
ends.bin      running text: where each document ends
places.bin    running text: each document's file and line
groups.bin    running text: each document's group
labels.bin    examples: a label for each id
examples.bin  examples: an `EXAMPLE` for each
field-N.bin   for the Nth of the summary's fields, a `FIELD_ENTRY` for each example or document that has it
listed.bin    the numbers of the fields that are lists
records.bin   prompts: each one's record, and in record-ends.bin where it ends
image*.bin    see images/stored.py
summary.json  a `Summary`
"""

import bisect
import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from distrain.data.cache import version_of
from distrain.data.encode.findings import Tally
from distrain.data.encode.shapes import Encoded, TokenizedExample
from distrain.data.groups import HEAD_TOKENS, group_of_ids
from distrain.data.images.stored import IMAGE_ARRAYS, ImageTotals, ImageWriter, StoredImages
from distrain.data.parts import Part
from distrain.data.row import IGNORE_INDEX
from distrain.data.stored_fields import FIELD_ENTRY, NOT_LISTED, FieldSpan, entries_between
from distrain.errors import UserError
from distrain.runtime.files import read_json

_PLACE = np.dtype([("file", "<i4"), ("line", "<i8")])
EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("first_learned", "<i4"), ("group", "<u8"), *_PLACE.descr])


@dataclass
class Summary:
    """What a part holds, and what was noticed while it was tokenized."""

    kind: str | None = None  # "text" or "examples"; None for a part without rows
    dtype: str = "uint32"
    records: int = 0
    tokens: int = 0
    rows: int = 0  # documents or examples
    file_tokens: list[int] = field(default_factory=list)  # of running text
    largest_id: int = -1
    largest_id_at: tuple[int, int] = (0, 0)  # file and line
    counts: dict[str, int] = field(default_factory=dict)
    styles: dict[str, int] = field(default_factory=dict)
    stops: dict[str, int] = field(default_factory=dict)
    findings: list[list[Any]] = field(default_factory=list)  # a `Finding`, its count, and its first file and line
    fields: list[str] = field(default_factory=list)  # the numbers that any row has
    images: dict[str, Any] = field(default_factory=dict)  # an `ImageTotals`


@lru_cache(maxsize=256)  # each map holds a file open
def mapped(path: Path, dtype: Any, offset: int = 0, version: str = "") -> np.ndarray:
    """`version` tells apart the contents that one path has had."""
    return np.asarray(np.memmap(path, dtype=dtype, mode="r", offset=offset))


class StoredPart:
    """A part whose tokens are in the cache."""

    def __init__(self, part: Part, folder: Path, digests: list[str], image_files: str | None = None) -> None:
        """`image_files` is the digest of its `ImageFileList`, if it has one."""
        self.part, self.folder, self.digests, self.image_files = part, folder, digests, image_files
        self.summary = Summary(**read_json(folder / "summary.json"))
        self._version = version_of(folder)
        dtypes = {"tokens": self.summary.dtype, "labels": "<i4", "examples": EXAMPLE}
        dtypes |= {"ends": "<i8", "places": _PLACE, "groups": "<u8", "listed": "<f4"}
        dtypes |= {"records": "u1", "record-ends": "<i8"}
        dtypes |= {f"field-{number}": FIELD_ENTRY for number in range(len(self.summary.fields))}
        self._files = {name: (folder / f"{name}.bin", dtype) for name, dtype in (dtypes | IMAGE_ARRAYS).items()}
        self.image_totals = ImageTotals(**self.summary.images)
        self.images = StoredImages(self.array, folder, part.files) if self.image_totals.images else None

    def array(self, name: str) -> np.ndarray:
        return mapped(*self._files[name], 0, self._version)

    def field_spans(self, start: int, stop: int, place: int = 0) -> Iterator[FieldSpan]:
        """The fields of these tokens, which lie at `place` in their row."""
        for number, name in enumerate(self.summary.fields):
            for low, high, scalar, at in entries_between(self.array(f"field-{number}"), start, stop):
                value = scalar if at == NOT_LISTED else self.array("listed")[at : at + high - low].copy()
                yield FieldSpan(name, low - start + place, high - start + place, value)

    def record_at(self, start: int) -> tuple[bytes, str]:
        """The record of the prompt whose tokens start there, and its file and line."""
        examples, ends = self.array("examples"), self.array("record-ends")
        index = bisect.bisect_left(examples["start"], start)  # numpy would copy the whole column
        record = self.array("records")[ends[index - 1] if index else 0 : ends[index]].tobytes()
        return record, self.place(int(examples["file"][index]), int(examples["line"][index]))

    def place(self, file_index: int, line: int) -> str:
        return self.part.files[file_index].place(line)


class PartWriter(ExitStack):
    """Appends encoded batches to a part's files."""

    def __init__(self, part: Part, folder: Path, narrow: bool) -> None:
        super().__init__()
        self.part, self.folder = part, folder
        self.summary = Summary(dtype="uint16" if narrow else "uint32", file_tokens=[0] * len(part.files))
        self._tally = Tally()
        self._head = np.empty(0, np.int32)  # the start of a document that goes on in the next piece
        self._files: dict[str, IO[bytes]] = {}
        self._listed = 0  # numbers in listed.bin
        self._record_bytes = 0
        self.images = ImageWriter(self._append)
        self._append("tokens", np.empty(0))

    def add(self, encoded: Encoded) -> None:
        summary = self.summary
        for name in ("counts", "styles", "stops"):
            setattr(summary, name, dict(Counter(getattr(summary, name)) + getattr(encoded, name)))
        for finding, entry in encoded.tally.entries.items():
            self._tally.add(finding, *entry)
        self.images.add_files(encoded.image_files)
        if not encoded.pieces:
            return
        pieces = [piece for _, _, piece in encoded.pieces]
        self._check_kind(encoded)
        lengths = np.array([len(piece.ids) for piece in pieces])
        starts = np.cumsum(lengths) - lengths
        ids = np.concatenate([piece.ids for piece in pieces])
        self._note_largest(ids, starts, encoded)
        if summary.kind == "text":
            self._add_documents(encoded, starts)
        else:
            self._add_examples(encoded, starts, lengths)
        self._add_fields(pieces, starts)
        for start, (file_index, _, piece) in zip(starts.tolist(), encoded.pieces, strict=True):
            if piece.images:
                self.images.add(piece.images, summary.tokens + start, file_index)
        if pieces[0].record:
            self._add_records([piece.record for piece in pieces])
        if summary.dtype == "uint16" and summary.largest_id >= 1 << 16:
            self._widen()
        self._append("tokens", ids.astype(summary.dtype))
        summary.tokens += len(ids)

    def finish(self, records: int) -> None:
        self.summary.records, self.summary.images = records, dataclasses.asdict(self.images.totals)
        self.summary.findings = [[*finding, *entry] for finding, entry in self._tally.entries.items()]
        (self.folder / "summary.json").write_text(json.dumps(dataclasses.asdict(self.summary)))

    def _check_kind(self, encoded: Encoded) -> None:
        for file_index, line, piece in encoded.pieces:
            kind = "text" if piece.labels is None else "examples"
            self.summary.kind = self.summary.kind or kind
            if kind != self.summary.kind:
                raise mixed_kinds(self.part.files[file_index].place(line), kind)

    def _note_largest(self, values: np.ndarray, starts: np.ndarray, encoded: Encoded) -> None:
        if len(values) and values.max() > self.summary.largest_id:
            file_index, line, _ = encoded.pieces[np.searchsorted(starts, values.argmax(), side="right") - 1]
            self.summary.largest_id, self.summary.largest_id_at = int(values.max()), (file_index, line)

    def _add_documents(self, encoded: Encoded, starts: np.ndarray) -> None:
        ends, places, groups = [], [], []
        for start, (file_index, line, piece) in zip(starts.tolist(), encoded.pieces, strict=True):
            ends += [start + end for end in piece.document_ends]
            places += [(file_index, line)] * len(piece.document_ends)
            groups += self._document_groups(piece.ids, piece.document_ends)
            self.summary.file_tokens[file_index] += len(piece.ids)
        self._append("groups", np.array(groups, dtype="<u8"))
        self._append("places", np.array(places, dtype=_PLACE))
        self._append("ends", np.array(ends, dtype="<i8") + self.summary.tokens)
        self.summary.rows += len(ends)

    def _document_groups(self, ids: np.ndarray, ends: list[int]) -> list[int]:
        groups = []
        for start, end in itertools.pairwise([0, *ends]):
            groups.append(group_of_ids(self._with_head(ids[start:end])))
            self._head = ids[:0]
        self._head = self._with_head(ids[ends[-1] if ends else 0 :])
        return groups

    def _with_head(self, ids: np.ndarray) -> np.ndarray:
        ids = ids[: HEAD_TOKENS - len(self._head)]
        return np.concatenate([self._head, ids]) if len(self._head) else ids

    def _add_examples(self, encoded: Encoded, starts: np.ndarray, lengths: np.ndarray) -> None:
        labels = np.concatenate([piece.labels for _, _, piece in encoded.pieces if piece.labels is not None])
        self._note_largest(labels, starts, encoded)
        learned_at = np.append(np.flatnonzero(labels != IGNORE_INDEX), len(labels))  # a prompt learns nothing
        examples = np.empty(len(starts), dtype=EXAMPLE)
        examples["start"], examples["length"] = starts + self.summary.tokens, lengths
        examples["first_learned"] = learned_at[np.searchsorted(learned_at, starts)] - starts
        examples["file"], examples["line"], pieces = zip(*encoded.pieces, strict=True)
        groups = (group_of_ids(piece.ids) if piece.group is None else piece.group for piece in pieces)
        examples["group"] = np.fromiter(groups, np.uint64)
        self._append("labels", labels.astype("<i4"))
        self._append("examples", examples)
        self.summary.rows += len(examples)

    def _add_fields(self, pieces: list[TokenizedExample], starts: np.ndarray) -> None:
        entries = defaultdict(list)
        for start, piece in zip((starts + self.summary.tokens).tolist(), pieces, strict=True):
            for name, value in piece.fields.items():
                if isinstance(value, np.ndarray):
                    entries[name].append((start, start + len(value), 0.0, self._listed))
                    self._append("listed", value.astype("<f4"))
                    self._listed += len(value)
                else:
                    entries[name].append((start, start + len(piece.ids), value, NOT_LISTED))
        self.summary.fields += [name for name in entries if name not in self.summary.fields]
        for name, listed in entries.items():
            self._append(f"field-{self.summary.fields.index(name)}", np.array(listed, FIELD_ENTRY))

    def _add_records(self, records: list[bytes]) -> None:
        ends = self._record_bytes + np.cumsum(list(map(len, records)), dtype="<i8")
        self._append("records", np.frombuffer(b"".join(records), "u1"))
        self._append("record-ends", ends)
        self._record_bytes = int(ends[-1])

    def _widen(self) -> None:
        """Pre-tokenized ids may go past the tokenizer's, as a model's embedding can."""
        self._files.pop("tokens").close()
        narrow = (self.folder / "tokens.bin").rename(self.folder / "narrow.bin")
        self.summary.dtype = "uint32"
        with narrow.open("rb") as file:
            while block := file.read(1 << 20):
                self._append("tokens", np.frombuffer(block, np.uint16).astype(np.uint32))
        narrow.unlink()

    def _append(self, name: str, array: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = self.enter_context((self.folder / f"{name}.bin").open("wb"))
        self._files[name].write(array.tobytes())


def mixed_kinds(place: str, kind: str) -> UserError:
    this, others = ("running text", "examples") if kind == "text" else ("an example", "running text")
    return UserError(
        f"{place}: this is {this}, but what came before it in the source is {others}. "
        "Fill in the fields that a row lacks, or make each kind a source of its own."
    )
