"""The LM head fused with its cross-entropy, a chunk of learned tokens at a time, so that all logits never exist."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional as F

# Logits in one chunk. Each chunk also passes over the whole weight gradient, so much smaller ones are slower.
CHUNK_LOGITS = {"cpu": 3 << 23, "cuda": 1 << 28}
BLOCKS_PER_CHUNK = 8  # in half precision, a chunk's fp32 values exist for one of so many blocks at a time
_ALIGNMENT = 64  # elements

# Each token's loss, given some tokens' fp32 logits and their place among the learned tokens.
LossOfLogits = Callable[[torch.Tensor, slice], torch.Tensor]


@dataclass(frozen=True)
class LogitTransform:
    """The scale and soft-cap that a model applies to its head's output: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def is_none(self) -> bool:
        return self.scale == 1 and self.cap is None

    def divided_by(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


@contextmanager
def intercepted(head: Any) -> Iterator[list[torch.Tensor]]:
    """Takes the hidden states that a model hands to its head, and gives it the logits of no tokens in return.

    The head's own forward does not run: even for no tokens, autocast would cast its whole weight.
    """
    taken: list[torch.Tensor] = []

    def take(hidden: torch.Tensor) -> torch.Tensor:
        taken.append(hidden)
        return hidden.new_empty(*hidden.shape[:-2], 0, getattr(head, "out_features", 1))

    head.forward = take
    try:
        yield taken
    finally:
        del head.forward


def loss_and_gradient(
    logits_CV: torch.Tensor, target_C: torch.Tensor, transform: LogitTransform, gain: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each token's loss and, times `gain`, its gradient by the logits. It may overwrite the logits."""
    if logits_CV.dtype == torch.float32 or torch.compiler.is_compiling():
        loss, gradient_CV = _loss_and_gradient(logits_CV, target_C, transform, gain)
        return loss, None if gradient_CV is None else gradient_CV.to(logits_CV.dtype)
    losses = []
    for logits, target in zip(logits_CV.chunk(BLOCKS_PER_CHUNK), target_C.chunk(BLOCKS_PER_CHUNK), strict=True):
        loss, gradient = _loss_and_gradient(logits, target, transform, gain)
        losses.append(loss)
        if gradient is not None:
            logits.copy_(gradient)
    return torch.cat(losses), None if gain is None else logits_CV


def _loss_and_gradient(
    logits_CV: torch.Tensor, target_C: torch.Tensor, transform: LogitTransform, gain: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    shaped_CV = transform.apply(logits_CV.float())
    slope = transform.scale if transform.cap is None else transform.scale * (1 - (shaped_CV / transform.cap) ** 2)
    cross_entropy = _cross_entropy_to_fuse if torch.compiler.is_compiling() else _cross_entropy_in_place
    loss, gradient_CV = cross_entropy(shaped_CV, target_C[:, None])
    if gain is None:
        return loss, None
    if logits_CV.dtype == torch.float16 or not transform.is_none:
        gradient_CV = gradient_CV.mul_(slope * gain)
    return loss, gradient_CV


def _cross_entropy_to_fuse(logits_CV: torch.Tensor, target_C1: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A comparison fuses into the one kernel; a scatter would not."""
    log_probabilities_CV = logits_CV.log_softmax(1)
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == target_C1
    return -log_probabilities_CV.gather(1, target_C1)[:, 0], log_probabilities_CV.exp() - is_target_CV.float()


def _cross_entropy_in_place(logits_CV: torch.Tensor, target_C1: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One exponential a logit. The loss comes by way of the largest probability, as the target's may underflow."""
    below_largest_C1 = logits_CV.amax(1, keepdim=True) - logits_CV.gather(1, target_C1)
    probabilities_CV = torch.softmax(logits_CV, 1, out=logits_CV)
    loss = (below_largest_C1 - probabilities_CV.amax(1, keepdim=True).log())[:, 0]
    return loss, probabilities_CV.scatter_(1, target_C1, probabilities_CV.gather(1, target_C1) - 1)


@dataclass
class LinearCrossEntropy:
    """The "chunked head": cross-entropy or log-probabilities straight from hidden states and the head's weight."""

    transform: LogitTransform
    dtype: torch.dtype
    kernel: Callable[..., tuple[torch.Tensor, torch.Tensor | None]] = loss_and_gradient
    mm: Callable[..., torch.Tensor] = torch.mm
    adds_in_place: bool = False  # forward then adds to the weight's `.grad`, if it has one, instead of backward
    working_weights: Mapping[torch.Tensor, torch.Tensor] = field(default_factory=dict)  # copies in `dtype`, by master

    def loss(
        self,
        hidden_ND: torch.Tensor,
        head: Any,
        target_N: torch.Tensor | LossOfLogits,
        expected_gradient: float,
        weights_N: torch.Tensor | None = None,
        losses_N: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The summed cross-entropy of the targets, or another loss. `expected_gradient` is what backward will bring.

        `weights_N` multiply each token's loss. `losses_N` is filled with those losses before their weights.
        """
        with torch.autocast(hidden_ND.device.type, enabled=False):
            rest = (target_N, weights_N, losses_N, self, expected_gradient, torch.is_grad_enabled())
            return _HeadLoss.apply(hidden_ND, head.weight, _bias_of(head), *rest)

    def log_probs(self, hidden_ND: torch.Tensor, head: Any, target_N: torch.Tensor) -> torch.Tensor:
        """Each target's log-probability. Any gradient may come back to them."""
        with torch.autocast(hidden_ND.device.type, enabled=False):
            return _LogProbs.apply(hidden_ND, head.weight, _bias_of(head), target_N, self, torch.is_grad_enabled())

    def logits(self, hidden_ND: torch.Tensor, head: Any) -> torch.Tensor:
        """All at once, in fp32."""
        factors: list[Any] = [each if each is None else each.to(self.dtype) for each in (head.weight, _bias_of(head))]
        return self.transform.apply(F.linear(hidden_ND.to(self.dtype), *factors).float())


def _bias_of(head: Any) -> torch.Tensor | None:
    return head.token_adapter.base_layer.bias if hasattr(head, "token_adapter") else head.bias


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients in forward, while a chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        hidden_ND, weight_VD, bias_V, target_N, weights_N, losses_N, head, expected, training = inputs
        ctx.gain = expected if head.dtype == torch.float16 and expected else 1.0  # keeps fp16's gradients in range
        needed = [training and wanted for wanted in ctx.needs_input_grad[:3]]
        in_place = needed[1] and head.adds_in_place and weight_VD.grad is not None
        ctx.gradients = [
            tensor.new_zeros(tensor.shape, dtype=torch.float32) if is_own else None
            for tensor, is_own in zip(inputs, (needed[0], needed[1] and not in_place, needed[2]), strict=False)
        ]
        sums, ctx.assumed = _Gradients(*ctx.gradients), expected if in_place else None
        if in_place:
            sums.by_weight, sums.weight_factor = weight_VD.grad, expected / ctx.gain
        hidden_ND, weight_VD = hidden_ND.to(head.dtype), head.working_weights.get(weight_VD, weight_VD).to(head.dtype)
        gain = hidden_ND.new_full((), ctx.gain, dtype=torch.float32) if any(needed) else None
        total = hidden_ND.new_zeros((), dtype=torch.float32)
        for chunk, logits_CV in _logits_by_chunk(hidden_ND, weight_VD, bias_V, head):
            if callable(target_N):
                loss, gradient_CV = _by_autograd(target_N, logits_CV[:, : len(weight_VD)], chunk, head.transform, gain)
            else:
                loss, gradient_CV = head.kernel(logits_CV, target_N[chunk], head.transform, gain)
            if losses_N is not None:
                losses_N[chunk] = loss
            if weights_N is not None:
                loss = loss * weights_N[chunk]
                gradient_CV = None if gradient_CV is None else gradient_CV.mul_(weights_N[chunk, None])
            total += loss.sum()
            if gradient_CV is not None:
                sums.add(gradient_CV[:, : len(weight_VD)], hidden_ND[chunk], weight_VD, chunk, head.mm)
            del gradient_CV  # or it would stay while the next chunk's is made
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if ctx.assumed is not None:  # asynchronous, so that it costs no host sync; a NaN passes, to skip the step
            is_off = (upstream - ctx.assumed).abs() > 1e-3 * abs(ctx.assumed)
            torch._assert_async(~is_off, "the cross-entropy was scaled after the head had added its weight's gradient")
        return *(None if g is None else g.mul_(upstream / ctx.gain) for g in gradients), *[None] * 6


def _by_autograd(
    loss_of: LossOfLogits, logits_CV: torch.Tensor, chunk: slice, transform: LogitTransform, gain: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`loss_and_gradient` for any loss, a block of the chunk at a time."""
    losses, start = [], chunk.start
    for logits in logits_CV.chunk(BLOCKS_PER_CHUNK):
        with torch.set_grad_enabled(gain is not None):
            leaf = logits.float().detach().requires_grad_()
            loss = loss_of(transform.apply(leaf), slice(start, start := start + len(logits)))
        losses.append(loss.detach())
        if gain is not None:
            logits.copy_(torch.autograd.grad(loss, leaf, gain.expand_as(loss))[0])
    return torch.cat(losses), None if gain is None else logits_CV


class _LogProbs(torch.autograd.Function):
    """A token's weight in the loss is known only in backward, which computes a trained head's logits again.

    A frozen head needs them once: forward keeps each token's gradient by its hidden state, and backward scales it.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        *tensors, ctx.head, training = inputs
        ctx.head_trains = training and any(ctx.needs_input_grad[1:3])
        keeps_gradient = training and ctx.needs_input_grad[0] and not ctx.head_trains
        sums = _Gradients(torch.empty_like(tensors[0]) if keeps_gradient else None, None, None)
        losses_N = _token_losses(ctx.head, tensors, sums if keeps_gradient else None)
        ctx.save_for_backward(*tensors if ctx.head_trains else [sums.by_hidden])
        return -losses_N

    @staticmethod
    def backward(ctx: Any, upstream_N: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not ctx.head_trains:
            return saved[0] * -upstream_N[:, None], None, None, None, None, None
        zeros = [
            t.new_zeros(t.shape, dtype=torch.float32) if n else None
            for t, n in zip(saved[:3], ctx.needs_input_grad, strict=False)
        ]
        _token_losses(ctx.head, saved, _Gradients(zeros[0], zeros[1], zeros[2]), -upstream_N)
        return *zeros, None, None, None


def _token_losses(
    head: LinearCrossEntropy,
    tensors: Sequence[Any],
    sums: "_Gradients | None",
    weights_N: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's cross-entropy. Its gradient, times its weight if there are any, is added to `sums`."""
    hidden_ND, weight_VD, bias_V, target_N = tensors
    hidden_ND, weight_VD = hidden_ND.to(head.dtype), head.working_weights.get(weight_VD, weight_VD).to(head.dtype)
    losses_N = hidden_ND.new_empty(len(hidden_ND), dtype=torch.float32)
    gain = losses_N.new_ones(()) if sums else None
    for chunk, logits_CV in _logits_by_chunk(hidden_ND, weight_VD, bias_V, head):
        losses_N[chunk], gradient_CV = head.kernel(logits_CV, target_N[chunk], head.transform, gain)
        if sums and gradient_CV is not None:
            gradient_CV = gradient_CV if weights_N is None else gradient_CV.mul_(weights_N[chunk, None])
            sums.add(gradient_CV[:, : len(weight_VD)], hidden_ND[chunk], weight_VD, chunk, head.mm)
    return losses_N


def _logits_by_chunk(
    hidden_ND: torch.Tensor, weight_VD: torch.Tensor, bias_V: torch.Tensor | None, head: LinearCrossEntropy
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each chunk takes the memory of the one before."""
    vocabulary = len(weight_VD)
    chunks = _chunks(len(hidden_ND), vocabulary, hidden_ND.device)
    gap = _gap(vocabulary, hidden_ND.device) if head.transform.is_none else 0
    room_CV = hidden_ND.new_empty(chunks[0].stop if chunks else 0, vocabulary + gap)
    for chunk in chunks:
        logits_CV = room_CV[: chunk.stop - chunk.start]
        head.mm(hidden_ND[chunk], weight_VD.T, out=logits_CV[:, :vocabulary])
        logits_CV[:, vocabulary:] = -torch.inf
        if bias_V is not None:
            logits_CV[:, :vocabulary] += bias_V
        logits_CV = logits_CV.detach()  # as a view, its place in the room would be a cause to recompile
        torch._dynamo.mark_static(logits_CV, 1)
        yield chunk, logits_CV


def _gap(vocabulary: int, device: torch.device) -> int:
    """Columns after each row of logits. They hold -inf, which changes no probability.

    A GPU's fast matmuls want aligned rows. On a CPU, rows a power of two apart evict each other from the cache.
    """
    return 48 if device.type == "cpu" else -vocabulary % _ALIGNMENT


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    count = -(-tokens * vocabulary // CHUNK_LOGITS.get(device.type, 1 << 24))
    size = -(-tokens // max(count, 1))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, max(size, 1))]


@dataclass
class _Gradients:
    by_hidden: torch.Tensor | None
    by_weight: torch.Tensor | None
    by_bias: torch.Tensor | None
    weight_factor: float = 1.0

    def add(
        self, gradient_CV: torch.Tensor, hidden_CD: torch.Tensor, weight_VD: torch.Tensor, chunk: slice, mm: Any
    ) -> None:
        if self.by_hidden is not None:
            self.by_hidden[chunk] = mm(gradient_CV, weight_VD, out=torch.empty_like(hidden_CD))
        if self.by_weight is not None and self.by_weight.dtype == gradient_CV.dtype:
            self.by_weight.addmm_(gradient_CV.T, hidden_CD, alpha=self.weight_factor)
        elif self.by_weight is not None:
            size = -(-len(weight_VD) // (BLOCKS_PER_CHUNK * _ALIGNMENT)) * _ALIGNMENT
            for rows, gradient in zip(self.by_weight.split(size), gradient_CV.T.split(size), strict=True):
                rows.add_(gradient @ hidden_CD, alpha=self.weight_factor)
        if self.by_bias is not None:
            self.by_bias += gradient_CV.sum(0, dtype=torch.float32)
