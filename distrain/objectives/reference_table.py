"""The reference model's log-probabilities of each row, so that training holds no second model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from distrain.data.row import Row
from distrain.runtime.files import write_atomically


def digests_of(rows: Sequence[Row]) -> np.ndarray:
    """A row is known by its tokens, so its place in the data, the mixture and the layout do not matter."""
    contents = (np.concatenate([row.starts, row.input_ids, row.labels], dtype=np.int64) for row in rows)
    return np.array([xxhash.xxh3_64_intdigest(content.tobytes()) for content in contents], dtype=np.uint64)


class ReferenceTable:
    """The reference scores of each row, by its digest. For a pair, the log-probabilities of its two answers."""

    def __init__(self) -> None:
        self.digests, self.values = np.empty(0, np.uint64), np.empty((0, 0))

    def __len__(self) -> int:
        return len(self.digests)

    def add(self, digests: np.ndarray, values: np.ndarray) -> None:
        if len(digests):
            self.values = np.concatenate([self.values, values]) if len(self) else values
            self.digests, first = np.unique(np.concatenate([self.digests, digests]), return_index=True)
            self.values = self.values[first]

    def of(self, rows: Sequence[Row]) -> np.ndarray:
        digests = digests_of(rows)
        places = np.searchsorted(self.digests, digests)
        assert (self.digests[places] == digests).all()
        return self.values[places]

    def with_scores(self, rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
        """The rows, with their scores as fields of these names."""
        scores = (dict(zip(names, values, strict=True)) for values in self.of(rows).tolist())
        return [replace(row, fields={**row.fields, **own}) for row, own in zip(rows, scores, strict=True)]

    def write(self, file: Path, run_id: str, model: str) -> None:
        """`model` identifies the reference."""
        notes = {"run_id": run_id, "model": model, "checksum": self._checksum()}
        write_atomically(file, save({"digests": self.digests, "log_probs": self.values}, notes))

    @classmethod
    def read(cls, file: Path, model: str | None) -> "ReferenceTable":
        """Empty if the file is missing or damaged, or if the identity of its reference does not begin with `model`."""
        table = cls()
        try:
            with safe_open(file, "np") as stored:
                notes = stored.metadata() or {}
                table.digests, table.values = stored.get_tensor("digests"), stored.get_tensor("log_probs")
        except (OSError, SafetensorError):
            return cls()
        is_sound = notes.get("checksum") == table._checksum()
        return table if is_sound and notes.get("model", "").startswith(model or "") else cls()

    def _checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.digests.tobytes() + self.values.tobytes())
