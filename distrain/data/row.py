"""A row: what the data layer hands to training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

IGNORE_INDEX = -100
LOSS_WEIGHT = "loss_weight"  # the field that multiplies a row's loss; 1 where it is absent

Fields = Mapping[str, float | np.ndarray]


@dataclass(frozen=True)
class Row:
    """One example, one window of running text, or a preference pair: two documents, the chosen answer's first."""

    input_ids: np.ndarray
    # Aligned to input_ids. A document's first token has nothing before it, so it is always IGNORE_INDEX.
    labels: np.ndarray
    # Where each document in the row begins; the first is 0. Documents do not see each other.
    starts: np.ndarray = field(default_factory=lambda: np.zeros(1, dtype=np.int64))
    # Numbers by name, for the loss: one for the whole row, or an array that is aligned as `labels` are.
    fields: Fields = field(default_factory=dict)
    source: str | None = None  # the name of its source in `data.train`, if that has one

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def learned(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    def learned_values(self, name: str, default: float) -> np.ndarray:
        """A field's value at each learned token."""
        return np.broadcast_to(self.fields.get(name, default), len(self))[self.labels != IGNORE_INDEX]
