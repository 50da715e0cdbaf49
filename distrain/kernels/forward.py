"""Runs a transformers model on a micro-batch, with kernels applied to it."""

from typing import Any

import torch
from transformers import PreTrainedModel

from distrain.data.micro_batch import MicroBatch
from distrain.kernels import attention
from distrain.kernels.base import KernelConfig
from distrain.kernels.compilation import compile_layers, compiled
from distrain.kernels.linear_cross_entropy import LinearCrossEntropy, LogitTransform


class ModelForward:
    """A model's forward pass. It starts as the stock one, and each kernel's `apply` changes a part of it."""

    def __init__(self, model: Any, kernels: KernelConfig, dtype: torch.dtype, max_length: int) -> None:
        self.model, self.dtype, self.max_length = model, dtype, max_length
        self.packed = self.varlen = False
        self.head: LinearCrossEntropy | None = None
        self.attention_calls: set[tuple[Any, ...]] | None = None  # set it to record their shapes
        self._configs = list(
            {id(m.config): m.config for m in model.modules() if isinstance(m, PreTrainedModel)}.values()
        )
        for config in self._configs:
            config._attn_implementation, config.use_cache = _stock_attention(config), False
        self.use_experts("eager")
        for kernel, setting in kernels.enabled.items():
            kernel.apply(self, setting)

    def use_packing(self) -> None:
        self.packed = True
        for config in self._configs:
            config._attn_implementation = attention.PACKED

    def use_varlen_attention(self) -> None:
        self.varlen = True

    def use_experts(self, implementation: str) -> None:
        """`implementation` is a name in the experts registry of transformers."""
        self.experts = implementation
        for config in self._configs:
            config._experts_implementation = implementation

    def use_chunked_head(self, transform: LogitTransform) -> None:
        self.head = LinearCrossEntropy(transform, self.dtype)

    def use_compilation(self) -> None:
        compile_layers(self.model)
        if self.head:
            self.head.kernel = compiled(self.head.kernel)

    def __call__(self, batch: MicroBatch, **extras: Any) -> Any:
        if not self.packed:
            return self.model(input_ids=batch.input_ids_BL, attention_mask=batch.mask_BL.long(), **extras)
        max_seqlen = max(self.max_length, *batch.document_lengths)
        sequences = attention.PackedSequences(
            batch.cu_seqlens, batch.document_lengths, max_seqlen, self.varlen, calls=self.attention_calls
        )
        with attention.attending_within(sequences):
            # Given no mask, transformers would search the positions for documents, and wait for the GPU to do so.
            mask_BL = torch.ones_like(batch.input_ids_BL, dtype=torch.bool)
            inputs = {"input_ids": batch.input_ids_BL, "position_ids": batch.position_ids_BL, "attention_mask": mask_BL}
            return self.model(**inputs, **extras)


def _stock_attention(config: Any) -> str:
    stock = config.__dict__.setdefault("_stock_attention", config._attn_implementation)
    # SDPA has no soft-cap, and some releases of transformers leave it out in silence.
    return "eager" if getattr(config, "attn_logit_softcapping", None) else stock
