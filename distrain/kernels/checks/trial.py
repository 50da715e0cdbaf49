"""The dummy model on which kernels are checked, and the stock model's results to compare them with."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distrain.data.micro_batch import MicroBatch, collate
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.checks.image_trial import ImageTrial
from distrain.kernels.checks.same_logits import require_same_logits
from distrain.kernels.forward import ModelForward

_TILE = 128  # tokens


@dataclass
class KernelTrial:
    """A model of the run's architecture with random fp32 weights, and what a check must know of the run."""

    model: Any
    meta_model: Any  # the run's own, with its adapters, and no weights yet
    model_with_layer: Callable[[str], Any]  # a copy of that, in which the named layer has random weights
    device: torch.device
    dtype: torch.dtype  # the run's compute dtype
    max_length: int
    row_length: int | None = None  # of nearly all the run's rows, if they share one
    may_get_longer_rows: bool = False  # than `max_length`, from the user's loop or an evaluation task
    is_own_code: bool = False  # a user's class, or remote code
    has_pairs: bool = False  # whether each of the run's rows is two answers to one prompt
    has_groups: bool = False  # whether neighbouring rows are samples of one prompt
    turned_off: Collection[str] = ()  # keys of `layout.kernels`
    images: ImageTrial | None = None  # if the run has any
    wants_working_weights: bool = False
    wants_compilation: bool = False

    def __post_init__(self) -> None:
        self.rows = self.rows_of([min(length, self.max_length) for length in (7, 11)])

    def rows_of(self, lengths: Sequence[int]) -> list[Row]:
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        ids = np.random.default_rng(0).integers(min(8, vocabulary - 1), vocabulary, size=sum(lengths))
        return [Row(part, part) for part in np.split(ids, np.cumsum(lengths)[:-1])]

    @property
    def equal_rows(self) -> list[Row]:
        """Two short rows that end at the same place in a kernel's tile as the run's rows do."""
        assert self.row_length
        return self.rows_of([min(self.row_length, 2 * _TILE + self.row_length % _TILE)] * 2)

    @property
    def gpu_generation(self) -> int:
        """The major compute capability; 0 on a CPU."""
        return torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 0

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, kernels: KernelConfig) -> ModelForward:
        return ModelForward(self.model, kernels, self.dtype, self.max_length)

    def run(self, rows: Sequence[Row], kernels: KernelConfig) -> tuple[Any, MicroBatch]:
        batch = collate(rows, packed=kernels.packed, device=self.device, shares_prefixes=kernels.has("prefixes"))
        with torch.no_grad():
            return self.forward(kernels)(batch), batch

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
        require_same_logits(found, self.stock_logits[:rows])
