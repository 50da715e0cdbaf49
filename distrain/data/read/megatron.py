"""Megatron's indexed data sets: `NAME.bin` holds token ids, and `NAME.idx` their type and the documents."""

import bisect
import glob
import struct
from functools import lru_cache
from pathlib import Path

import numpy as np

from distrain.data.read.formats import recognise
from distrain.errors import UserError
from distrain.recipe import Source

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, the code of a type, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {3: "uint16", 8: "uint16", 4: "uint32"}  # ids are never negative, so int16 and int32 are read as unsigned


def has_index(path: Path) -> bool:
    index = path.with_suffix(".idx")
    if path.suffix != ".bin" or not index.is_file():
        return False
    with index.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def as_indexed(spec: Source) -> Source:
    """The source with a `dtype`, if it names indexed files: by their prefix, as Megatron does, or in any usual way."""
    path = Path(spec.path).expanduser()
    if path.suffix == ".idx" or (not path.exists() and path.name):
        tokens = Path(f"{str(path).removesuffix('.idx')}.bin")
        if has_index(tokens):
            spec, path = spec.model_copy(update={"path": str(tokens)}), tokens
    indexed = None if spec.dtype else _indexed_file(path)
    return spec.model_copy(update={"dtype": MegatronIndex(indexed).dtype}) if indexed else spec


def _indexed_file(path: Path) -> Path | None:
    """One of the token files of a file, folder or glob, if each has an index and there is no other data."""
    pattern = glob.escape(str(path)) + ("/**" if path.is_dir() else "") if path.exists() else str(path)
    found = None
    for file in map(Path, glob.iglob(pattern, recursive=True)):  # noqa: PTH207 - Path.glob skips links
        if has_index(file):
            found = file
        elif file.suffix == ".bin" or (recognise(file) and file.stem.lower() != "readme"):
            return None
    return found


class MegatronIndex:
    """The index of a `.bin` file. A document is one or more sequences, and a sequence is known by its byte offset."""

    def __init__(self, tokens: Path) -> None:
        self.path = tokens.with_suffix(".idx")
        stat = self.path.stat()
        with self.path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        _, version, code, self._sequences, self._bounds = _HEADER.unpack(header)
        self._stamp = stat.st_mtime_ns
        if stat.st_size < _HEADER.size + 12 * self._sequences + 8 * self._bounds:
            raise UserError(f"{self.path} is cut short. Copy it again, or run Megatron's preprocess_data.py again.")
        if version != 1 or code not in _DTYPES:
            raise UserError(
                f"{self.path} is of version {version} with type code {code}, but only version 1 with ids of 16 or 32 "
                "bits can be read. Write it again with Megatron's preprocess_data.py."
            )
        self.dtype = _DTYPES[code]
        self._id_bytes = np.dtype(self.dtype).itemsize
        lengths, offsets, _ = self._arrays()
        described = int(offsets[-1]) + int(lengths[-1]) * self._id_bytes if self._sequences else 0
        if described != (size := tokens.stat().st_size):
            raise UserError(f"{self.path} describes {described:,} bytes, but {tokens} has {size:,}. Copy both again.")

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` to `stop` that begin a document."""
        _, offsets, bounds = self._arrays()
        # The arrays are not aligned in the file, so np.searchsorted would copy all of them.
        sequences = [bisect.bisect_left(offsets, token * self._id_bytes) for token in (start, stop)]
        first, last = (bisect.bisect_left(bounds, sequence) for sequence in sequences)
        return np.unique([offsets[sequence] for sequence in bounds[first:last]]).astype(np.int64) // self._id_bytes

    def _arrays(self) -> list[np.ndarray]:
        return _mapped_arrays(self.path, self._sequences, self._bounds, self._stamp)


@lru_cache(maxsize=256)  # each map holds a file open
def _mapped_arrays(path: Path, sequences: int, bounds: int, stamp: int) -> list[np.ndarray]:
    """Sequence lengths, sequence offsets and document bounds. `stamp` tells apart the contents of one path."""
    body = np.asarray(np.memmap(path, np.uint8, "r"))[_HEADER.size :]
    pieces = np.split(body, np.cumsum([4 * sequences, 8 * sequences, 8 * bounds]))
    return [piece.view(dtype) for piece, dtype in zip(pieces, ("<i4", "<i8", "<i8"), strict=False)]
