"""The model as an objective sees it: hidden states, log-probabilities and cross-entropy of the learned tokens."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.kernels.base import KernelConfig
from distrain.kernels.forward import ModelForward, cast_residual_stream
from distrain.kernels.linear_cross_entropy import LinearCrossEntropy, intercepted
from distrain.modules.moe import experts_chosen, moe_blocks
from distrain.modules.router import RouterRecorder, Routing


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
        with self._autocast(batch):
            return self.model_forward(batch, **extras)

    def hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        """The head's inputs, `_ND`. The head itself does not run."""
        with intercepted(self.model.get_output_embeddings()) as taken:
            self.output(batch)
        return batch.learned(taken[0])

    def log_probs(self, batch: MicroBatch) -> torch.Tensor:
        """Each target's log-probability, `_N`. Any function of them gets the right gradient."""
        if self.chunked_head:
            head = self.model.get_output_embeddings()
            return self.chunked_head.log_probs(self.hidden_states(batch), head, batch.target_N)
        return -F.cross_entropy(batch.learned(self.output(batch).logits).float(), batch.target_N, reduction="none")

    def cross_entropy(self, batch: MicroBatch, divisor: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed cross-entropy over `divisor`, and the sum itself to log. Faster than `log_probs`.

        Add the first to the loss as it is: the head may add its weight's gradient to `.grad` during forward, so a
        factor must go into `divisor`.
        """
        if self.chunked_head:
            head, hidden_ND = self.model.get_output_embeddings(), self.hidden_states(batch)
            total = self.chunked_head.loss(hidden_ND, head, batch.target_N, self.gradient_scale / divisor)
        else:
            total = summed_cross_entropy(self.output(batch).logits, batch)
        return total / divisor, total.detach()

    def take_routings(self) -> list[Routing]:
        """What each MoE layer's router decided in the latest forward pass."""
        return [routing for recorder in self.recorders if (routing := recorder.take())]

    def _autocast(self, batch: MicroBatch) -> AbstractContextManager[Any]:
        return torch.autocast(batch.input_ids_BL.device.type, self.dtype, enabled=self.dtype != torch.float32)


def summed_cross_entropy(logits_BLV: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    return F.cross_entropy(batch.learned(logits_BLV).float(), batch.target_N, reduction="sum")
