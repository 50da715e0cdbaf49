"""Which of the fast paths a run takes, and calling a model along them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from distrain.data.micro_batch import MicroBatch
from distrain.kernels import attention, experts
from distrain.kernels.linear_cross_entropy import LogitTransform


@dataclass
class KernelConfig:
    flat: bool = False
    attention_kernel: bool = False
    experts: str | None = None  # a name in the experts registry; None for the architecture's own loop
    head: LogitTransform | None = None  # None for the model's own logits
    one_row_a_pass: bool = False
    compile: bool = False
    notes: list[str] = field(default_factory=list)  # why a fast path is not taken

    def describe(self, has_experts: bool) -> dict[str, str]:
        flat_attention = "variable-length flash kernel" if self.attention_kernel else "SDPA, a document at a time"
        expert_products = {experts.GROUPED: "grouped kernel", experts.LOOPED: "grouped, a product an expert"}
        return {
            "batches": "flat" if self.flat else "padded",
            "attention": flat_attention if self.flat else "stock",
            **({"experts": expert_products.get(self.experts or "", "stock")} if has_experts else {}),
            "head": "chunked, learned tokens only" if self.head else "stock",
        }


def configure(model: Any, paths: KernelConfig) -> None:
    """Point the model at the attention and the experts that `paths` names."""
    for config in {id(m.config): m.config for m in model.modules() if isinstance(m, PreTrainedModel)}.values():
        stock = config.__dict__.setdefault("_stock_attention", config._attn_implementation)
        if getattr(config, "attn_logit_softcapping", None):
            stock = "eager"  # SDPA has no soft-cap, and some releases of transformers leave it out in silence
        config._attn_implementation = attention.FLAT if paths.flat else stock
        config._experts_implementation = paths.experts or "eager"
        config.use_cache = False


def call(model: Any, batch: MicroBatch, paths: KernelConfig, max_length: int, calls: Any = None, **extras: Any) -> Any:
    """The model's output for a batch that was collated for `paths`."""
    if not paths.flat:
        return model(input_ids=batch.input_ids_BL, attention_mask=batch.mask_BL.long(), **extras)
    max_seqlen = max(max_length, *batch.document_lengths)
    sequences = attention.PackedSequences(
        batch.cu_seqlens, batch.document_lengths, max_seqlen, paths.attention_kernel, calls=calls
    )
    with attention.attending_within(sequences):
        # Given no mask, transformers would search the positions for documents, and wait for the GPU to do so.
        mask_BL = torch.ones_like(batch.input_ids_BL, dtype=torch.bool)
        return model(input_ids=batch.input_ids_BL, position_ids=batch.position_ids_BL, attention_mask=mask_BL, **extras)
