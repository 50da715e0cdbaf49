"""Megatron's indexed data sets: `NAME.bin` holds token ids, and `NAME.idx` their type and the documents."""

import bisect
import glob
import struct
from functools import lru_cache
from pathlib import Path

import numpy as np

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
    if spec.dtype:
        return spec
    pattern = f"{glob.escape(str(path))}/**/*.bin" if path.is_dir() else str(path)
    files = [path] if path.is_file() else [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    token_files = [file for file in files if file.suffix == ".bin"]
    if token_files and all(map(has_index, token_files)):
        return spec.model_copy(update={"dtype": MegatronIndex(token_files[0]).dtype})
    return spec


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
