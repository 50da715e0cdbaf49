"""Stands in for training rows that are not known beforehand, so that the planner has lengths to go by."""

from collections import Counter
from dataclasses import dataclass

USUAL_LENGTH = 512  # of an example, where nothing tells


@dataclass(frozen=True)
class AssumedRows:
    """Takes the place of `TrainRows`, with only the lengths known."""

    mean_length: float
    longest: int
    rows_per_epoch: int = 1 << 30  # unknown, so the run is taken to be long

    def size_counts(self, padded: bool) -> Counter[int]:
        """Most are of the mean length, and the rest up to the longest."""
        doubled = [1 << bits for bits in range(self.longest.bit_length()) if 1 << bits > self.mean_length]
        return Counter({round(self.mean_length): self.rows_per_epoch}) + Counter({*doubled, self.longest})

    def epochs(self, _: int) -> dict[str, float]:
        return {}

    def tokens(self, _: int) -> dict[str, int]:
        return {}
