"""Muon for hidden matrices, each expert's on its own, and AdamW for the rest.

`torch.optim.Muon` takes neither stacked experts nor shards. The update is scaled to the size of AdamW's (0.2 times
the root of the longer side), so that one learning rate and one weight decay serve both.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5

# Applies a function of whole matrices to the part of them that this rank holds.
WholeMatrix = Callable[[Callable[[torch.Tensor], torch.Tensor], torch.Tensor], torch.Tensor]


def orthogonalise(update: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iterations, which bring all singular values near 1."""
    is_tall = update.shape[-2] > update.shape[-1]
    wide = update.mT if is_tall else update
    wide = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * gram @ gram) @ wide
    return (wide.mT if is_tall else wide).to(update.dtype) * (0.2 * max(update.shape[-2:]) ** 0.5)


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], matrices: Mapping[torch.Tensor, WholeMatrix], **adam: Any) -> None:
        super().__init__(groups, adam)
        self.matrices = matrices

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                update = self._muon(weight) if weight in self.matrices else self._adam(weight, group)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _muon(self, weight: Any) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        return self.matrices[weight](orthogonalise, weight.grad.lerp(state["momentum"], MOMENTUM))

    def _adam(self, weight: Any, group: dict[str, Any]) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        first, second = group["betas"]
        mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first ** state["step"])
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second) / (1 - second ** state["step"])
        return mean / (square.sqrt() + group["eps"])
