"""The model as an objective sees it: hidden states, log-probabilities and cross-entropy of the learned tokens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.kernels.base import KernelConfig
from distrain.kernels.forward import ModelForward, cast_residual_stream
from distrain.kernels.linear_cross_entropy import LinearCrossEntropy, LogitTransform, LossOfLogits, intercepted
from distrain.modules.moe import experts_chosen, moe_blocks
from distrain.modules.router import RouterRecorder, Routing


@dataclass
class Predictions:
    """What a model predicts for a micro-batch's learned tokens. The head runs only for what is asked."""

    values_NX: torch.Tensor  # the hidden states; without a chunked head, the logits
    target_N: torch.Tensor
    chunked_head: LinearCrossEntropy | None
    head: Any

    @property
    def log_probs(self) -> torch.Tensor:
        """Of each target."""
        return self.log_probs_at(1.0)

    def log_probs_at(self, temperature: float) -> torch.Tensor:
        if self.chunked_head:
            chunked_head = replace(self.chunked_head, transform=self.chunked_head.transform.divided_by(temperature))
            return chunked_head.log_probs(self.values_NX, self.head, self.target_N)
        logits_NV = LogitTransform(1 / temperature).apply(self.values_NX.float())
        return -F.cross_entropy(logits_NV, self.target_N, reduction="none")

    def logits_of(self, tokens: slice) -> torch.Tensor:
        values_CX = self.values_NX[tokens]
        return self.chunked_head.logits(values_CX, self.head) if self.chunked_head else values_CX.float()


class LanguageModel(nn.Module):
    """A transformers causal LM with its kernels, autocast and router statistics.

    Each method that takes a micro-batch runs one forward pass. A tensor `_N` has an entry for each learned token.
    """

    def __init__(self, model: Any, kernels: KernelConfig, dtype: torch.dtype, max_length: int) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.recorders = [RouterRecorder(block, experts_chosen(model.config)) for block in moe_blocks(model)]
        self.model_forward = ModelForward(model, kernels, dtype, max_length)
        self.gradient_scale = 1.0  # what the loss will be multiplied by before backward
        cast_residual_stream(model, dtype)

    @property
    def chunked_head(self) -> LinearCrossEntropy | None:
        return self.model_forward.head

    def output(self, batch: MicroBatch, **extras: Any) -> Any:
        """What the model's own `forward` returns, with the logits of every token."""
        with self.autocast(batch.input_ids_BL.device):
            return self.model_forward(batch, **extras)

    def hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        """The head's inputs, `_ND`. The head itself does not run."""
        with intercepted(self.model.get_output_embeddings()) as taken:
            self.output(batch)
        return batch.learned(taken[0])

    def predict(self, batch: MicroBatch) -> Predictions:
        """Any function of the predictions gets the right gradient."""
        values_NX = self.hidden_states(batch) if self.chunked_head else batch.learned(self.output(batch).logits)
        return Predictions(values_NX, batch.target_N, self.chunked_head, self.model.get_output_embeddings())

    def summed_loss(
        self,
        batch: MicroBatch,
        divisor: float,
        loss_of: LossOfLogits | None = None,
        weights_N: torch.Tensor | None = None,
        losses_N: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sum of each token's cross-entropy, or other loss of its logits, times its weight. Faster than `predict`.

        The loss must take it divided by exactly `divisor`: the head may add its weight's gradient to `.grad` during
        forward. `losses_N` is filled with each token's loss before its weight, without a gradient.
        """
        if self.chunked_head:
            head, hidden_ND = self.model.get_output_embeddings(), self.hidden_states(batch)
            expected = self.gradient_scale / divisor
            return self.chunked_head.loss(hidden_ND, head, loss_of or batch.target_N, expected, weights_N, losses_N)
        logits_NV = batch.learned(self.output(batch).logits).float()
        if loss_of:
            each_N = loss_of(logits_NV, slice(None))
        else:
            each_N = F.cross_entropy(logits_NV, batch.target_N, reduction="none")
        if losses_N is not None:
            losses_N.copy_(each_N.detach())
        return (each_N if weights_N is None else each_N * weights_N).sum()

    def take_routings(self, batch: MicroBatch) -> list[Routing]:
        """What each MoE layer's router decided for each of the batch's tokens, in the latest forward pass."""
        routings = [routing for recorder in self.recorders if (routing := recorder.take())]
        if shared := batch.shared_prefixes:
            return [Routing(*map(shared.repeated, vars(routing).values())) for routing in routings]
        return routings

    @contextmanager
    def as_stock(self) -> Iterator[Any]:
        """The transformers model for inference: with its own attention and masks, no dropout and no gradient."""
        was_training = self.training
        try:
            with self.model_forward.stock_attention(), torch.no_grad():
                yield self.eval().model
        finally:
            self.train(was_training)
            for recorder in self.recorders:
                recorder.forget()

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)
