"""Files of nothing but token ids, read in place."""

from pathlib import Path

import numpy as np
import xxhash

from distrain.data.limits import past_the_vocabulary
from distrain.data.read.megatron import MegatronIndex, has_index
from distrain.errors import UserError

_SAMPLE_BLOCKS, _BLOCK_TOKENS = 32, 2048
_LLM_C_MAGIC = {20240520: "uint16", 20240801: "uint32"}  # llm.c and modded-nanogpt begin with 256 int32 values


class FlatFile:
    """A file of raw token ids, with an optional NumPy or llm.c header, or with Megatron's index beside it."""

    def __init__(self, path: Path, dtype: str, vocabulary: int | None, label: str | None = None) -> None:
        self.path, self.vocabulary, self.label = path, vocabulary, label or str(path)
        self.is_column_major, self.largest_id = False, 0
        try:
            self.index = MegatronIndex(path) if has_index(path) else None
            self.dtype = np.dtype(self.index.dtype if self.index else dtype)
            self.offset = 0 if self.index else self._header_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
        self.tokens, spare = divmod(path.stat().st_size - self.offset, self.dtype.itemsize)
        if spare:
            raise UserError(
                f"{self.label}: its size is no whole number of {dtype} ids. Correct dtype, or copy it again."
            )
        self.digest = self._sample()

    def check(self, ids: np.ndarray, start: int) -> None:
        if self.vocabulary is not None and len(ids) and ids.max() >= self.vocabulary:
            at = int(np.argmax(ids >= self.vocabulary))
            place = f"{self.label} (read as {self.dtype}; is that its dtype?), token {start + at}"
            raise past_the_vocabulary(place, int(ids[at]), self.vocabulary)

    def _header_bytes(self) -> int:
        with self.path.open("rb") as file:
            head = file.read(8)
        if head.startswith(b"\x93NUMPY"):
            try:
                array = np.load(self.path, mmap_mode="r")
            except ValueError as error:
                raise UserError(f"{self.label} is not a whole array of ids: {error}. Copy or save it again.") from None
            self.is_column_major = not array.flags.c_contiguous
            stated, size = str(array.dtype), array.offset
        elif stated := _LLM_C_MAGIC.get(int.from_bytes(head[:4], "little"), ""):
            size = 1024
        else:
            return 0
        if stated.lstrip("u") != str(self.dtype).lstrip("u"):
            raise UserError(f"{self.label}: its header says {stated}, not {self.dtype}. Correct dtype, or convert it.")
        return size

    def _sample(self) -> str:
        """Checks blocks spread over the file, and returns a hash of them and the size."""
        digest = xxhash.xxh3_128(f"{self.dtype} {self.tokens}".encode())
        blocks = -(-self.tokens // _BLOCK_TOKENS)
        starts = np.unique(np.linspace(0, max(0, blocks - 1), _SAMPLE_BLOCKS).astype(np.int64)) * _BLOCK_TOKENS
        with self.path.open("rb") as file:
            for start in starts.tolist():
                file.seek(self.offset + start * self.dtype.itemsize)
                ids = np.frombuffer(file.read(_BLOCK_TOKENS * self.dtype.itemsize), self.dtype)
                self.check(ids, start)
                self._check_width(ids)
                self.largest_id = max(self.largest_id, int(ids.max(initial=0)))
                digest.update(ids.tobytes())
        return digest.hexdigest()

    def _check_width(self, ids: np.ndarray) -> None:
        """Wide ids read as narrow ones are all in range, but every second one is a high half: next to zero."""
        if not self.index and len(ids) >= 64 and ids[1::2].max() <= 3 and len(np.unique(ids[::2])) > 16:
            raise UserError(
                f"{self.label}: read as {self.dtype}, every second id is about 0, so its ids are wider. "
                'Set "dtype": "uint32", or convert 64-bit ids to that.'
            )
