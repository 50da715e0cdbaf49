"""Whether a kernel gives the portable code's results and gradients, up to rounding.

The portable code runs twice, once with its inputs moved by a rounding error. How far that moves a result says how
far rounding alone can, for any dtype and architecture. A kernel may differ by twice as much: some 3% in bf16.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distrain.kernels.base import Unsupported
from distrain.modules.router import RouterRecorder, Routing

_LEAST_ROUNDING = 1e-4  # in fp32, long sums in another order differ by more than one rounding error
_LEAST_AGREEING_SHARE = 0.2  # of the tokens; in bf16 rounding tips the choice of experts for up to a third
_PROJECTED_COLUMNS = 8


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0) -> torch.Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


@dataclass(frozen=True)
class _Forward:
    leaves: list[torch.Tensor]
    output: torch.Tensor
    routings: list[Routing]


@dataclass(frozen=True)
class Comparison:
    """A comparison of two functions of the same inputs, forward and backward."""

    dtype: torch.dtype  # the compute dtype
    weights: Sequence[torch.Tensor] = ()  # that both functions use, and whose gradients are compared too
    recorders: Sequence[RouterRecorder] = ()  # of the routers that both run

    @property
    def rounding(self) -> float:
        return max(torch.finfo(self.dtype).eps, _LEAST_ROUNDING)

    @torch.enable_grad()
    def require_same(self, fast: Callable[..., Any], portable: Callable[..., Any], inputs: list[torch.Tensor]) -> None:
        """`fast` is called last, so it may change the modules that both use."""
        nudged = [self._nudge(tensor) for tensor in inputs]
        passes = [self._forward(portable, inputs), self._forward(portable, nudged), self._forward(fast, inputs)]
        agrees = _same_experts(passes)
        results = [self._results(each, agrees, is_nudged=each is passes[1]) for each in passes]
        for expected, moved, found in zip(*results, strict=True):
            self.require_close(found, expected, moved)
        gradients = zip(results[0][::-1], results[2][::-1], self.weights[::-1], strict=False)
        if any(found[~expected.flatten(1).any(1)].any() for expected, found, weight in gradients if weight.ndim == 3):
            raise Unsupported("it gives an idle expert a gradient")

    def require_close(self, found: torch.Tensor, expected: torch.Tensor, moved: torch.Tensor | None = None) -> None:
        found, expected = found.float(), expected.float()
        allowed = self.rounding * expected.norm()
        if moved is not None:  # a few numbers may happen to move little
            allowed += (2 + 32 / expected.numel()) * (moved.float() - expected).norm()
        if not (error := (found - expected).norm()) <= allowed:
            raise Unsupported(f"its results differ from the portable code's, by {error / expected.norm():.1%}")

    def _nudge(self, tensor: torch.Tensor) -> torch.Tensor:
        factors = 1 + self.rounding / 2 * noise(tensor.shape, torch.float32, tensor.device, seed=1)
        return (tensor * factors).to(tensor.dtype)

    def _forward(self, function: Callable[..., Any], inputs: list[torch.Tensor]) -> _Forward:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return _Forward(leaves, output, [routing for recorder in self.recorders if (routing := recorder.take())])

    def _results(self, forward: _Forward, agrees: torch.Tensor, *, is_nudged: bool) -> list[torch.Tensor]:
        """The outputs, then the gradients of the inputs, then those of the weights."""
        outputs = [forward.output * agrees, *(routing.logits_TE for routing in forward.routings)]
        upstream = [noise(output.shape, self.dtype, output.device, seed=2) for output in outputs]
        upstream = [(self._nudge(u) if is_nudged else u).to(o.dtype) for u, o in zip(upstream, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, [*forward.leaves, *self.weights], upstream, materialize_grads=True)
        inputs = len(forward.leaves)
        return [*(output.detach() for output in outputs), *gradients[:inputs], *map(_projected, gradients[inputs:])]


def _same_experts(passes: list[_Forward]) -> torch.Tensor:
    """Which tokens went to the same experts in all passes, shaped to mask the output. The others are left out."""
    first = passes[0]
    same = [
        (ours.chosen_TK.sort().values == theirs.chosen_TK.sort().values).all(1).view(*first.output.shape[:-1], 1)
        for other in passes[1:]
        for ours, theirs in zip(first.routings, other.routings, strict=True)
    ]
    agrees = functools.reduce(torch.logical_and, same, first.output.new_ones((), dtype=torch.bool))
    if agrees.float().mean() < _LEAST_AGREEING_SHARE:
        raise Unsupported("it sends tokens to other experts than the portable code")
    return agrees


def _projected(gradient: torch.Tensor) -> torch.Tensor:
    """A random projection of a matrix's rows. It keeps errors and zeros, in a fraction of the memory."""
    if gradient.ndim < 2:
        return gradient
    projected = gradient.float() @ noise((gradient.shape[-1], _PROJECTED_COLUMNS), torch.float32, gradient.device)
    if gradient.ndim == 3:  # a kernel that skips idle experts may get this memory next, and must find no zeros
        gradient.fill_(torch.nan)
    return projected
