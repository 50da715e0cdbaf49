"""The dummy model on which kernels are checked, and the stock model's results to compare them with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distrain.data.micro_batch import MicroBatch, collate
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.forward import ModelForward

_TOLERANCE = 1e-3  # of a token's logits in fp32, relative to their norm
_AGREEING_SHARE = 0.8  # not all tokens: rounding can tip a token's choice between two experts


@dataclass
class KernelTrial:
    """A model of the run's architecture with random fp32 weights, and what a check must know of the run."""

    model: Any
    device: torch.device
    dtype: torch.dtype  # the run's compute dtype
    max_length: int
    is_own_code: bool = False  # a user's class, or remote code
    head_has_adapter: bool = False
    wants_compilation: bool = False

    def __post_init__(self) -> None:
        self.attention_calls: set[tuple[Any, ...]] = set()
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        ids = np.random.default_rng(0).integers(min(8, vocabulary - 1), vocabulary, size=18)
        self.rows = [Row(part[: self.max_length], part[: self.max_length]) for part in (ids[:7], ids[7:])]

    def run(self, rows: Sequence[Row], kernels: KernelConfig) -> tuple[Any, MicroBatch]:
        forward = ModelForward(self.model, kernels, self.dtype, self.max_length)
        forward.attention_calls = self.attention_calls
        batch = collate(rows, packed=kernels.packed, device=self.device)
        with torch.no_grad():
            return forward(batch), batch

    def logits(self, rows: Sequence[Row], kernels: KernelConfig) -> torch.Tensor:
        output, batch = self.run(rows, kernels)
        return output.logits[batch.mask_BL].float()

    @functools.cached_property
    def stock_logits(self) -> list[torch.Tensor]:
        """Of each row alone."""
        logits = [self.logits([row], KernelConfig()) for row in self.rows]
        if not all(of_row.isfinite().all() for of_row in logits):
            raise Unsupported("the stock model gives no finite result on random weights")
        return logits

    def require_stock_logits(self, found: torch.Tensor, rows: int) -> None:
        """`found` is for the first `rows` of the trial's rows."""
        expected = torch.cat(self.stock_logits[:rows])
        if found.shape != expected.shape:
            raise Unsupported("the results differ in shape from the stock model's")
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        if not errors.quantile(_AGREEING_SHARE) <= _TOLERANCE:
            raise Unsupported("the results differ from the stock model's")
