"""A row: what the data layer hands to training."""

from dataclasses import dataclass, field

import numpy as np

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Row:
    """One example, one window of running text, or a preference pair: two documents, the chosen answer's first."""

    input_ids: np.ndarray
    # Aligned to input_ids. A document's first token has nothing before it, so it is always IGNORE_INDEX.
    labels: np.ndarray
    # Where each document in the row begins; the first is 0. Documents do not see each other.
    starts: np.ndarray = field(default_factory=lambda: np.zeros(1, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def learned(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))
