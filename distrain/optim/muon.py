"""Muon for hidden matrices, each expert's on its own, and AdamW for the rest.

`torch.optim.Muon` takes neither stacked experts nor shards. The update is scaled to the size of AdamW's (0.2 times
the root of the longer side), so that one learning rate and one weight decay serve both.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(update: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iterations on a matrix or a stack of them, which bring all singular values near 1."""
    is_tall = update.shape[-2] > update.shape[-1]
    wide = update.mT if is_tall else update
    wide = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _QUINTIC
    stack = wide[None].flatten(0, -3)
    for _ in range(_ITERATIONS):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), stack, beta=linear)
    return (stack.mT if is_tall else stack).reshape(update.shape).contiguous()


@dataclass(frozen=True)
class MuonMatrices:
    """The matrices that Muon updates, and the ranks among which they are split, so that one rank iterates on each."""

    shapes: Mapping[torch.Tensor, torch.Size]  # the whole shape of each, by this rank's part of it
    device: torch.device
    dtype: torch.dtype = torch.float32  # of the iterations
    replicas: Any = None  # the process group of the ranks that hold the same values
    shards: Any = None  # that of the ranks that each hold some of a matrix's rows

    def orthogonalised(self, updates: list[torch.Tensor], shape: torch.Size) -> Iterator[torch.Tensor]:
        """`updates` are this rank's parts of matrices of one shape. All ranks call it alike."""
        rank, size = _place_in(self.replicas)
        results = self._of_shards(updates[rank::size], shape)
        for first in range(0, len(updates), size):
            own = next(results, None)  # before any broadcast, so that the replicas work at the same time
            for owner, update in enumerate(updates[first : first + size]):
                result = own if own is not None and owner == rank else self._empty(update.shape)
                if size > 1:
                    dist.broadcast(result, group=self.replicas, group_src=owner)
                yield result

    def _of_shards(self, updates: list[torch.Tensor], shape: torch.Size) -> Iterator[torch.Tensor]:
        size = _place_in(self.shards)[1] if len(shape) == 2 else 1  # stacked experts are sharded between matrices
        for first in range(0, len(updates), size):
            parts = [update.to(self.device, self.dtype) for update in updates[first : first + size]]
            yield from self._one_on_each_rank(parts, shape) if size > 1 else [orthogonalise(parts[0])]

    def _one_on_each_rank(self, parts: list[torch.Tensor], shape: torch.Size) -> list[torch.Tensor]:
        """An all-to-all brings the rows of the n-th matrix to the n-th rank, and another takes the results back."""
        rank, size = _place_in(self.shards)
        per_rank, has_one = -(-shape[0] // size), rank < len(parts)
        sent = [len(parts[0]) * (peer < len(parts)) for peer in range(size)]
        received = [max(0, min(per_rank, shape[0] - peer * per_rank)) * has_one for peer in range(size)]
        rows, whole = torch.cat(parts), self._empty((sum(received), shape[1]))
        dist.all_to_all_single(whole, rows, received, sent, group=self.shards)
        dist.all_to_all_single(rows, orthogonalise(whole) if has_one else whole, sent, received, group=self.shards)
        return list(rows.split(sent[: len(parts)]))

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _place_in(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalised updates for `matrices`, and AdamW for all other parameters."""

    def __init__(self, groups: list[dict[str, Any]], matrices: MuonMatrices, **adam: Any) -> None:
        super().__init__(groups, adam)
        self.matrices = matrices

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """It overwrites the matrices' gradients."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                if weight in self.matrices.shapes:
                    by_shape[self.matrices.shapes[weight]].append(weight)
                else:
                    weight.sub_(self._adam(weight, group), alpha=group["lr"])
            for shape, weights in by_shape.items():
                updates = self.matrices.orthogonalised([self._nesterov(weight) for weight in weights], shape)
                for weight, update in zip(weights, updates, strict=True):
                    weight.sub_(update.to(weight.device), alpha=group["lr"] * 0.2 * max(shape[-2:]) ** 0.5)

    def _nesterov(self, weight: Any) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)

    def _adam(self, weight: Any, group: dict[str, Any]) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        first, second = group["betas"]
        mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first ** state["step"])
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second) / (1 - second ** state["step"])
        return mean / (square.sqrt() + group["eps"])
