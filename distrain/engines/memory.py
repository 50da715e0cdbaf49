"""How much memory each engine needs for weights, gradients and optimizer state."""

import math
from dataclasses import dataclass

import torch

from distrain.engines.layout import Layout
from distrain.models.quantize import BLOCK
from distrain.models.stats import ModelStats, ParameterCounts
from distrain.optim.build import STATE_BYTES

FP32_BYTES, HALF_BYTES = 4, 2
FSDP_SHARDS_INTEGERS = torch.__version__ >= "2.13"  # else each quantized byte is held as a half-precision number
_GATHERED_LAYERS = 2  # under FSDP and ZeRO-3: the one in use, and the next one on its way


@dataclass(frozen=True)
class StateMemory:
    """The bytes of training state on one rank's device."""

    weights: float
    gradients: float
    optimizer: float
    unreduced: float = 0  # one layer's whole gradients and the head's, during backward
    unreduced_last: float = 0  # the embeddings' and the head's, when the activations are gone


def itemsize(precision: str) -> int:
    return FP32_BYTES if precision == "fp32" else HALF_BYTES


def working_precision(layout: Layout, precision: str, device: str) -> str:
    """The precision of the weights that forward reads. Where it is fp32, autocast rounds them for each matmul."""
    # In bf16, DeepSpeed's stage 1 cannot both add gradients in fp32 and skip a non-finite step. On CPUs it has no fp16.
    if layout.engine in ("ddp", "zero1") or (layout.engine != "fsdp" and precision == "fp16" and device == "cpu"):
        return "fp32"
    return precision


def shards_weights(layout: Layout) -> bool:
    return layout.engine in ("fsdp", "zero3")


def state_memory(
    layout: Layout, stats: ModelStats, optimizer: str, precision: str, device: str, ranks: int
) -> StateMemory:
    compute, working = itemsize(precision), itemsize(working_precision(layout, precision, device))
    masters = gradients = FP32_BYTES * stats.all.trainable
    state = STATE_BYTES[optimizer] * stats.all.trainable
    if optimizer == "muon":  # the embeddings and the head have AdamW's second moment too
        state += FP32_BYTES * stats.outside_layers.trainable
    whole = stats.all.stored_bytes(working, compute)
    if layout.engine == "ddp":  # after its first step it lays out its buckets anew, beside the old ones
        return StateMemory(whole, gradients, state, unreduced_last=gradients if ranks > 1 else 0)
    dims = layout.parallel_dims(ranks)
    own_part = (layout.offload == "none" or device == "cpu") / dims.shard  # of what may be offloaded
    if not shards_weights(layout):
        # From stage 2 on, DeepSpeed has a rank's gradients twice: summing, and summed. Offload moves only the second.
        copies = 1 + 1 / dims.shard if layout.engine == "zero1" else 1 / dims.shard + own_part
        reducing = (2 * working + FP32_BYTES) * min(stats.largest_tensor, stats.all.trainable)
        return StateMemory(whole, gradients * copies, (masters + state) * own_part, unreduced_last=reducing)
    padding = expert_padding(layout, stats, dims.shard)
    change = (padding / dims.expert - 1) / max(stats.moe_layers, 1)  # to a layer's size, as a share of all experts
    layer_bytes = stats.largest_layer.stored_bytes(compute, compute)
    layer_bytes += change * stats.stacked.stored_bytes(compute, compute)
    gathered = stats.outside_layers.stored_bytes(compute, compute) + _GATHERED_LAYERS * layer_bytes
    layer = stats.largest_layer.trainable + change * stats.stacked.trainable
    head = stats.vocabulary * stats.hidden * stats.head_trains  # its gradient waits for the embeddings'
    unreduced = (
        compute * (min(layer, stats.largest_layer.trainable) + head) + FP32_BYTES * layer,
        (compute + FP32_BYTES) * stats.outside_layers.trainable,
    )
    if layout.engine == "fsdp":
        own = stats.all.stored_bytes(FP32_BYTES, compute) - _scale_bytes(stats.all)
        own += (padding - 1) * stats.stacked.stored_bytes(FP32_BYTES, compute)
        own = own * own_part + _held_scale_bytes(stats, dims.expert)
        if not FSDP_SHARDS_INTEGERS:
            layer_integers = stats.largest_layer.quantized_bytes + change * stats.stacked.quantized_bytes
            own += stats.all.quantized_bytes * own_part + _GATHERED_LAYERS * layer_integers
        own_part *= 1 + (padding - 1) * stats.stacked.trainable / max(stats.all.trainable, 1)
        return StateMemory(own + gathered, gradients * own_part, state * own_part, *unreduced)
    own = whole / dims.shard * (layout.offload != "all" or device == "cpu")
    return StateMemory(own + gathered, 2 * gradients * own_part, (masters + state) * own_part, *unreduced)


def _scale_bytes(counts: ParameterCounts) -> float:
    """The quantization scales, which are all that is beyond 4 or 8 bits a weight."""
    return counts.quantized_bytes % (counts.quantized / 2 or 1)


def _held_scale_bytes(stats: ModelStats, expert_ranks: int) -> float:
    """FSDP does not shard scales. Expert parallelism divides the experts', and holds those of 4-bit weights in fp32."""
    whole = _scale_bytes(stats.stacked)
    is_widened = expert_ranks > 1 and stats.quantization != "int8"
    own = (FP32_BYTES * stats.stacked.quantized / BLOCK if is_widened else whole) / expert_ranks
    return _scale_bytes(stats.all) - whole + own


def expert_padding(layout: Layout, stats: ModelStats, shards: int) -> float:
    """FSDP shards stacked experts by whole experts, and pads them to the same number on each rank."""
    if layout.engine != "fsdp" or not stats.fused_experts or stats.routed.quantized:
        return 1
    return math.ceil(stats.experts / shards) * shards / stats.experts


def head_bytes_per_weight(layout: Layout, stats: ModelStats, precision: str, device: str) -> int:
    """What the chunked head holds for each of its weights, beside the engine's own."""
    if not stats.head_trains:
        return 0
    own_gradient = 0 if layout.engine == "ddp" else FP32_BYTES * (1 + stats.mtp_layers)
    if precision == "fp32":
        return own_gradient
    cast_weight = HALF_BYTES if working_precision(layout, precision, device) == "fp32" else 0
    return own_gradient + cast_weight + HALF_BYTES  # the last is one chunk's gradient
