"""The head and its cross-entropy in one, a chunk of learned tokens at a time, so that all logits never exist."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

# Logits in one chunk. Each chunk also passes over the whole weight gradient, so much smaller ones are slower.
CHUNK_LOGITS = {"cpu": 3 << 24, "cuda": 1 << 28}
_GAP = 48


@dataclass(frozen=True)
class LogitShaping:
    """What a model does to its head's output: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def is_none(self) -> bool:
        return self.scale == 1 and self.cap is None

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


@contextmanager
def intercepted(head: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Takes the hidden states that a model hands to its head, and hands the head no tokens instead."""
    taken: list[torch.Tensor] = []

    def take(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        taken.append(inputs[0])
        return inputs[0].detach()[..., :0, :]

    handle = head.register_forward_pre_hook(take)
    try:
        yield taken
    finally:
        handle.remove()


def loss_and_gradient(
    logits_CV: torch.Tensor, target_C: torch.Tensor, shaping: LogitShaping, gain: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The summed loss and, times `gain`, its gradient by the logits. It may overwrite the logits."""
    shaped_CV = shaping.apply(logits_CV.float())
    slope = shaping.scale if shaping.cap is None else shaping.scale * (1 - (shaped_CV / shaping.cap) ** 2)
    if torch.compiler.is_compiling():
        log_probabilities_CV = shaped_CV.log_softmax(1)
    else:
        log_probabilities_CV = torch.log_softmax(shaped_CV, 1, out=shaped_CV)
    target_C1 = target_C[:, None]
    at_target_C1 = log_probabilities_CV.gather(1, target_C1)
    if gain is None:
        return -at_target_C1.sum(), None
    if torch.compiler.is_compiling():  # a comparison fuses into the one kernel; a scatter would not
        is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == target_C1
        gradient_CV = log_probabilities_CV.exp() - is_target_CV.float()
    else:
        gradient_CV = log_probabilities_CV.exp_().scatter_(1, target_C1, at_target_C1.expm1())
    if logits_CV.dtype == torch.float16 or not shaping.is_none:
        gradient_CV = gradient_CV.mul_(slope * gain)
    return -at_target_C1.sum(), gradient_CV.to(logits_CV.dtype)


@dataclass
class ChunkedHead:
    shaping: LogitShaping
    dtype: torch.dtype
    kernel: Callable[..., tuple[torch.Tensor, torch.Tensor | None]] = loss_and_gradient

    def loss(
        self, hidden_ND: torch.Tensor, head: Any, target_N: torch.Tensor, expected_gradient: float
    ) -> torch.Tensor:
        """The summed cross-entropy. In fp16, `expected_gradient` keeps the gradients in range."""
        bias = head.token_adapter.base_layer.bias if hasattr(head, "token_adapter") else head.bias
        gain = expected_gradient if self.dtype == torch.float16 and expected_gradient else 1.0
        with torch.autocast(hidden_ND.device.type, enabled=False):
            return _HeadLoss.apply(hidden_ND, head.weight, bias, target_N, self, gain, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients in forward, while a chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        hidden_ND, weight_VD, bias_V, target_N, head, ctx.gain, training = inputs
        needed = [training and wanted for wanted in ctx.needs_input_grad[:3]]
        gradients = [
            t.new_zeros(t.shape, dtype=torch.float32) if n else None for t, n in zip(inputs, needed, strict=False)
        ]
        hidden_ND, weight_VD = hidden_ND.to(head.dtype), weight_VD.to(head.dtype)
        gain = hidden_ND.new_full((), ctx.gain, dtype=torch.float32) if any(needed) else None
        total = hidden_ND.new_zeros((), dtype=torch.float32)
        chunks = _chunks(len(hidden_ND), len(weight_VD), hidden_ND.device)
        vocabulary = len(weight_VD)
        # On a CPU, rows that lie a power of two apart evict each other from the cache; a gap makes the products a third
        # faster. Logits of -inf in the gap change no probability.
        gap = _GAP if hidden_ND.device.type == "cpu" and head.shaping.is_none else 0
        room_CV = hidden_ND.new_empty(chunks[0].stop if chunks else 0, vocabulary + gap)
        for chunk in chunks:
            logits_CV = room_CV[: chunk.stop - chunk.start]
            torch.mm(hidden_ND[chunk], weight_VD.T, out=logits_CV[:, :vocabulary])
            logits_CV[:, vocabulary:] = -torch.inf
            if bias_V is not None:
                logits_CV[:, :vocabulary] += bias_V
            torch._dynamo.mark_static(logits_CV, 1)
            loss, gradient_CV = head.kernel(logits_CV, target_N[chunk], head.shaping, gain)
            total += loss
            if gradient_CV is not None:
                _add_gradients(gradients, gradient_CV[:, :vocabulary], hidden_ND[chunk], weight_VD, chunk)
        ctx.gradients = gradients
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(upstream / ctx.gain) for g in gradients), None, None, None, None


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    count = -(-tokens * vocabulary // CHUNK_LOGITS.get(device.type, 1 << 24))
    size = -(-tokens // max(count, 1))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, max(size, 1))]


def _add_gradients(
    gradients: list[Any], gradient_CV: torch.Tensor, hidden_CD: torch.Tensor, weight_VD: torch.Tensor, chunk: slice
) -> None:
    by_hidden, by_weight, by_bias = gradients
    if by_hidden is not None:
        by_hidden[chunk] = gradient_CV @ weight_VD
    if by_weight is not None and by_weight.dtype == gradient_CV.dtype:
        by_weight.addmm_(gradient_CV.T, hidden_CD)
    elif by_weight is not None:
        by_weight += gradient_CV.T @ hidden_CD
    if by_bias is not None:
        by_bias += gradient_CV.sum(0, dtype=torch.float32)
