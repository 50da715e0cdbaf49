"""What the harness asks of the model, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Continuation = tuple[np.ndarray, int]  # the ids of a context and its continuation, and how many the latter has


@dataclass(frozen=True)
class Continuations:
    """Each is answered with its summed log-probability, and whether greedy decoding would write it."""

    items: Sequence[Continuation]


@dataclass(frozen=True)
class Generations:
    """Prompts with the same settings. Each is answered with the ids that the model writes."""

    items: Sequence[tuple[int, list[int]]]  # a prompt's place among all, which keys its draws, and its ids
    max_new_tokens: int
    temperature: float
    stop_strings: tuple[str, ...]
    generation_keys: dict[str, Any]  # in place of those of generation_config.json


Work = Continuations | Generations
