"""A sample while it is being written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from distrain.rollouts.requests import Completion, Request


@dataclass(eq=False)
class Draft:
    """One sample of a request, and its tokens so far."""

    request: Request
    number: int
    budget: int  # the most new tokens
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.ids) >= self.budget

    @property
    def longest(self) -> int:
        """The most tokens that it can come to, with its prompt."""
        return len(self.request.ids) + self.budget

    def completion(self) -> Completion:
        return Completion(self.ids, self.logprobs, is_cut_off=not self.has_stopped)


# Given a row of logits for each draft, it adds a token to each.
Extend = Callable[[torch.Tensor, Sequence[Draft]], None]
