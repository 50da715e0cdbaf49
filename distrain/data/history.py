"""What a run notes about its data, so that a later run holds out the same rows, and none that were trained on."""

import base64
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

WHOLE = np.iinfo(np.int64).max  # as the size of a held-out group
_FEWEST_BITS, _MOST_BITS, _BITS_PER_GROUP = 1 << 16, 1 << 22, 8
_LARGEST_KEY = (1 << 64) - 1


class HeldGroups:
    """The keys of groups that are kept out of training. Of a long document, only the first `size` tokens may be."""

    def __init__(self, keys: Any = (), sizes: Any = ()) -> None:
        keys, sizes = np.asarray(keys, np.uint64), np.asarray(sizes, np.int64)
        largest_first = np.argsort(-sizes, kind="stable")
        self.keys, firsts = np.unique(keys[largest_first], return_index=True)
        self.sizes = sizes[largest_first][firsts]

    def __or__(self, other: "HeldGroups") -> "HeldGroups":
        return HeldGroups(np.append(self.keys, other.keys), np.append(self.sizes, other.sizes))

    def sizes_of(self, keys: np.ndarray) -> np.ndarray:
        """0 for a group that is not held."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64)
        at = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[at] == keys, self.sizes[at], 0)


@dataclass(frozen=True)
class TrainedGroups:
    """A Bloom filter of groups that were in a run's training data: it may have too many, and never too few.

    So that it stays small for any corpus, it has bits only for the keys up to `bound`, and claims all others.
    """

    kind: str  # "text" or "examples"; kept apart, so that a large corpus of text claims no examples
    bound: int
    bits: np.ndarray

    @classmethod
    def of(cls, kind: str, keys: Iterable[np.ndarray], count: int) -> "TrainedGroups":
        """`count` is at least the number of keys."""
        size = min(max(1 << (_BITS_PER_GROUP * count).bit_length(), _FEWEST_BITS), _MOST_BITS)
        bound, bits = min(_LARGEST_KEY, _LARGEST_KEY * size // (2 * count)), np.zeros(size, bool)
        for some in keys:
            bits[some[some <= bound] % size] = True
        return cls(kind, bound, bits)

    def has(self, keys: np.ndarray) -> np.ndarray:
        return (keys > self.bound) | self.bits[keys % len(self.bits)]


@dataclass(frozen=True)
class DataHistory:
    """The held-out and the trained groups of a run, and of all the runs that it descends from."""

    held: HeldGroups = field(default_factory=HeldGroups)
    target: int = 0  # the most rows that any of them asked to hold out
    trained: tuple[TrainedGroups, ...] = ()
    by_position: tuple[Mapping[str, Any], ...] = ()  # the sources and settings of those with data.hold_out=position

    @classmethod
    def from_json(cls, notes: Mapping[str, Any]) -> "DataHistory":
        held = [_unpacked(text, dtype) for text, dtype in zip(notes.get("held", ()), ("<u8", "<i8"), strict=False)]
        trained = [
            TrainedGroups(kind, int(bound, 16), np.unpackbits(_unpacked(bits, "u1")).astype(bool))
            for kind, bound, bits in notes.get("trained", ())
        ]
        return cls(HeldGroups(*held), notes.get("target", 0), tuple(trained), tuple(notes.get("by_position", ())))

    def as_json(self) -> dict[str, Any]:
        return {
            "held": [_packed(self.held.keys.astype("<u8")), _packed(self.held.sizes.astype("<i8"))],
            "target": self.target,
            "trained": [[each.kind, f"{each.bound:x}", _packed(np.packbits(each.bits))] for each in self.trained],
            "by_position": list(self.by_position),
        }

    def with_nothing_held(self) -> "DataHistory":
        by_position = tuple({**each, "eval_rows": None, "eval_fraction": None} for each in self.by_position)
        return replace(self, held=HeldGroups(), target=0, by_position=by_position)

    def chance(self, kind: str) -> float:
        """The share of groups that `may_be_trained` claims although no run had them."""
        filters = (each for each in self.trained if each.kind == kind)
        return 1 - math.prod(each.bound / _LARGEST_KEY * (1 - float(each.bits.mean())) for each in filters)

    def may_be_trained(self, kind: str, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for each in self.trained:
            if each.kind == kind:
                found |= each.has(keys)
        return found

    def after_training_on(self, kind: str, keys: Iterable[np.ndarray], count: int) -> "DataHistory":
        """Only groups that no earlier filter has are added, so going on with the same data adds nothing."""
        new = TrainedGroups.of(kind, (some[~self.may_be_trained(kind, some)] for some in keys), count)
        return replace(self, trained=(*self.trained, new)) if new.bits.any() else self


def _packed(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
