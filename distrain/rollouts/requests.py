"""What a sampler is asked for, and what it returns. No torch is imported."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

from distrain.errors import UserError


@dataclass(frozen=True)
class Request:
    """One prompt, and the samples to draw for it. A token's noise follows from `key`, the sample and its position."""

    ids: Sequence[int]
    max_new_tokens: int
    key: int = 0
    samples: range = range(1)  # their numbers
    position: int = 0  # of the first new token; in a later turn, the tokens of the episode so far
    # Given `ids`, further inputs of the model, such as images. With `position_ids`, the new tokens go on from
    # their largest. Only the rank that samples calls it.
    media: Callable[[Sequence[int]], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The stop tokens of `generation_config.json` always apply."""

    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float | None = None  # None: the generation config's if that is obeyed, else 1
    obeys_generation_config: bool = False  # its penalties, top-k, stop strings and so on
    stop_strings: tuple[str, ...] = ()  # a sample also stops once its own text has one of these

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature must be a number of 0 or more, not {self.temperature!r}.")
        if not (self.top_p is None or (isinstance(self.top_p, Real) and 0 < self.top_p <= 1)):
            raise UserError(f"top_p must be a number above 0 and at most 1, not {self.top_p!r}.")


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled after a prompt, with the stop token if there was one."""

    ids: list[int]
    logprobs: list[float]  # the model's own at the temperature, or at 1 if greedy
    is_cut_off: bool


class Sampler(Protocol):
    """Draws completions from a model. Every rank makes the same call, and gets all the results."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, a completion for each of its samples."""
