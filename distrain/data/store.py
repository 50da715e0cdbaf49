"""A part's tokens on disk. Nothing in them depends on `max_length`.

tokens.bin    every id, as uint16 or uint32
ends.bin      running text: where each document ends
labels.bin    examples: a label for each id
examples.bin  examples: an `EXAMPLE` for each
summary.json  a `Summary`
"""

import dataclasses
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from distrain.data.encode.encoder import Encoded, TokenizedExample
from distrain.data.parts import Part
from distrain.data.row import IGNORE_INDEX
from distrain.errors import UserError
from distrain.runtime.files import read_json, write_json

EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("first_learned", "<i4"), ("file", "<i4"), ("line", "<i8")])


@dataclass
class Summary:
    kind: str | None = None  # "text" or "examples"; None for a part without rows
    dtype: str = "uint32"
    records: int = 0
    tokens: int = 0
    rows: int = 0  # documents or examples
    largest_id: int = -1
    largest_id_at: tuple[int, int] = (0, 0)  # file and line
    counts: dict[str, int] = field(default_factory=dict)
    styles: dict[str, int] = field(default_factory=dict)
    stops: dict[str, int] = field(default_factory=dict)


@lru_cache(maxsize=256)  # each map holds a file open
def mapped(path: Path, dtype: Any, offset: int = 0, version: str = "") -> np.ndarray:
    """`version` tells apart the contents that one path has had."""
    return np.asarray(np.memmap(path, dtype=dtype, mode="r", offset=offset))


class StoredPart:
    def __init__(self, part: Part, folder: Path, digests: list[str]) -> None:
        self.part, self.folder, self.digests = part, folder, digests
        try:
            self.summary = Summary(**read_json(folder / "summary.json"))
            size = (folder / "tokens.bin").stat().st_size
        except (OSError, ValueError):
            size = -1
        if size < 0 or size != self.summary.tokens * np.dtype(self.summary.dtype).itemsize:
            raise UserError(f"The cached tokens of {part.paths[0]} are damaged. Delete {folder} and start again.")
        self._paths = {name: folder / f"{name}.bin" for name in ("tokens", "ends", "labels", "examples")}

    def array(self, name: str) -> np.ndarray:
        dtypes = {"tokens": self.summary.dtype, "ends": "<i8", "labels": "<i4", "examples": EXAMPLE}
        return mapped(self._paths[name], dtypes[name])

    def place(self, file_index: int, line: int) -> str:
        return self.part.files[file_index].place(line)


class PartWriter(ExitStack):
    def __init__(self, part: Part, folder: Path, narrow: bool) -> None:
        super().__init__()
        self.part, self.folder = part, folder
        self.summary = Summary(dtype="uint16" if narrow else "uint32")
        self._files: dict[str, IO[bytes]] = {}
        self._append("tokens", np.empty(0))

    def add(self, encoded: Encoded) -> None:
        summary = self.summary
        for name in ("counts", "styles", "stops"):
            setattr(summary, name, dict(Counter(getattr(summary, name)) + getattr(encoded, name)))
        if not encoded.pieces:
            return
        pieces = [piece for _, _, piece in encoded.pieces]
        self._check_kind(encoded)
        lengths = np.array([len(piece.ids) for piece in pieces])
        starts = np.cumsum(lengths) - lengths
        ids = np.concatenate([piece.ids for piece in pieces])
        self._note_largest(ids, starts, encoded)
        if summary.kind == "text":
            self._add_documents(pieces, starts)
        else:
            self._add_examples(encoded, starts, lengths)
        if summary.dtype == "uint16" and summary.largest_id >= 1 << 16:
            self._widen()
        self._append("tokens", ids.astype(summary.dtype))
        summary.tokens += len(ids)

    def finish(self, records: int) -> None:
        self.summary.records = records
        write_json(self.folder / "summary.json", dataclasses.asdict(self.summary))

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

    def _add_documents(self, pieces: list[TokenizedExample], starts: np.ndarray) -> None:
        ends = [
            start + end for start, piece in zip(starts.tolist(), pieces, strict=True) for end in piece.document_ends
        ]
        self._append("ends", np.array(ends, dtype="<i8") + self.summary.tokens)
        self.summary.rows += len(ends)

    def _add_examples(self, encoded: Encoded, starts: np.ndarray, lengths: np.ndarray) -> None:
        labels = np.concatenate([piece.labels for _, _, piece in encoded.pieces if piece.labels is not None])
        self._note_largest(labels, starts, encoded)
        learned_at = np.flatnonzero(labels != IGNORE_INDEX)
        examples = np.empty(len(starts), dtype=EXAMPLE)
        examples["start"], examples["length"] = starts + self.summary.tokens, lengths
        examples["first_learned"] = learned_at[np.searchsorted(learned_at, starts)] - starts
        examples["file"], examples["line"], _ = zip(*encoded.pieces, strict=True)
        self._append("labels", labels.astype("<i4"))
        self._append("examples", examples)
        self.summary.rows += len(examples)

    def _widen(self) -> None:
        """Ready-made ids may go past the tokenizer's, as a model's embedding can."""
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
