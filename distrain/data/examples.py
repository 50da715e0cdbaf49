"""Examples as rows. An index, cached for each `max_length` and overlong policy, lists those that are kept."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distrain.data.cache import Cache, key_of
from distrain.data.row import Row
from distrain.data.store import EXAMPLE, StoredPart, mapped
from distrain.errors import UserError
from distrain.runtime.files import read_json, write_json

_ENTRY = np.dtype([("start", "<i8"), ("length", "<i4"), ("part", "<i4")])
_CHUNK_ROWS = 1 << 16


class Examples:
    def __init__(self, parts: list[StoredPart], max_length: int, overlong: str, cache: Cache) -> None:
        self._parts, self._max_length, self._overlong = parts, max_length, overlong
        key = key_of([part.folder.name for part in parts], max_length, overlong)
        folder = cache.made_once("indexes", key, self._write_index)
        self.counts: Counter[str] = Counter(read_json(folder / "counts.json"))
        self.tokens, self.longest = self.counts["tokens"], self.counts["longest"]
        self._index = mapped(folder / "index.bin", _ENTRY) if self.tokens else np.empty(0, _ENTRY)

    def __len__(self) -> int:
        return len(self._index)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._index["length"][indices].astype(np.int64)

    def row(self, index: int) -> Row:
        start, length, which = self._index[index].tolist()
        ids, labels = (self._parts[which].array(name)[start : start + length] for name in ("tokens", "labels"))
        return Row(ids.astype(np.int64), labels.astype(np.int64))

    def _write_index(self, folder: Path) -> None:
        counts: Counter[str] = Counter()
        with (folder / "index.bin").open("wb") as index:
            for which, examples in self._chunks():
                kept = examples[self._keeps(examples, self._parts[which], counts)]
                entries = np.empty(len(kept), dtype=_ENTRY)
                entries["start"], entries["part"] = kept["start"], which
                entries["length"] = np.minimum(kept["length"], self._max_length)
                index.write(entries.tobytes())
                counts["tokens"] += int(entries["length"].sum())
                counts["longest"] = max(counts["longest"], int(entries["length"].max(initial=0)))
        write_json(folder / "counts.json", counts)

    def _chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        for which, part in enumerate(self._parts):
            with (part.folder / "examples.bin").open("rb") as file:
                while block := file.read(_CHUNK_ROWS * EXAMPLE.itemsize):
                    yield which, np.frombuffer(block, EXAMPLE)

    def _keeps(self, examples: np.ndarray, part: StoredPart, counts: Counter[str]) -> np.ndarray:
        too_long = examples["length"] > self._max_length
        if self._overlong == "error" and too_long.any():
            first = examples[too_long][0]
            raise UserError(
                f"{part.place(first['file'], first['line'])}: the example has {first['length']} tokens, but "
                f"data.max_length is {self._max_length}. Raise that, or set data.overlong to truncate or drop."
            )
        if self._overlong == "drop":
            counts["dropped"] += int(too_long.sum())
            return ~too_long
        has_target = examples["first_learned"] < self._max_length
        counts["cut"] += int((too_long & has_target).sum())
        counts["cut tokens"] += int((examples["length"][too_long & has_target] - self._max_length).sum())
        counts["no target left"] += int((~has_target).sum())
        return has_target
