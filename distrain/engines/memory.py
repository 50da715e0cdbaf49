"""What each engine holds on one rank, and what it sends."""

import math
from dataclasses import dataclass

from distrain.engines.layout import Layout
from distrain.models.stats import ModelStats
from distrain.optim.build import STATE_BYTES


@dataclass(frozen=True)
class StateMemory:
    """Bytes on the rank's device."""

    weights: float
    gradients: float
    optimizer: float
    unreduced: float = 0  # one layer's whole gradients, during backward
    unreduced_last: float = 0  # the embeddings' and the head's, when the activations are gone


def working_precision(layout: Layout, precision: str, device: str) -> str:
    """The precision of the weights that a pass reads. Where it is fp32, autocast rounds them for each product."""
    # In bf16, DeepSpeed's stage 1 cannot both add gradients in fp32 and skip a non-finite step. On CPUs it has no fp16.
    if layout.engine in ("ddp", "zero1") or (layout.engine != "fsdp" and precision == "fp16" and device == "cpu"):
        return "fp32"
    return precision


def shards_weights(layout: Layout) -> bool:
    return layout.engine in ("fsdp", "zero3")


def held(layout: Layout, stats: ModelStats, optimizer: str, precision: str, device: str, ranks: int) -> StateMemory:
    compute = 4 if precision == "fp32" else 2
    working = 4 if working_precision(layout, precision, device) == "fp32" else 2
    trained, state = stats.all.trainable, STATE_BYTES[optimizer] * stats.all.trainable
    if optimizer == "muon":
        state += 4 * stats.outside_layers.trainable
    whole = stats.all.stored_bytes(working, compute)
    if layout.engine == "ddp":
        return StateMemory(whole, 4 * trained, state)
    on_device = layout.offload == "none" or device == "cpu"
    shards = layout.shard_ranks or ranks
    if not shards_weights(layout):
        masters = 4 * trained
        gradients = 4 * trained * (1 + 1 / ranks if layout.engine == "zero1" else 2 / ranks * on_device)
        return StateMemory(whole, gradients, (masters + state) / ranks * on_device)
    padding = _expert_padding(stats, shards) if layout.engine == "fsdp" else 1
    layer_share = 1 + _routed_share(stats) * (padding / (layout.expert_parallel or 1) - 1)
    # In use at once: the embeddings and the head, one layer, and the next one on its way.
    gathered = stats.outside_layers.stored_bytes(compute, compute)
    gathered += 2 * layer_share * stats.largest_layer.stored_bytes(compute, compute)
    unreduced = [
        (compute + 4) * n for n in (layer_share * stats.largest_layer.trainable, stats.outside_layers.trainable)
    ]
    if layout.engine == "fsdp":
        share = (1 + (padding - 1) * stats.routed.count / stats.all.count) / shards * on_device
        own = stats.all.stored_bytes(4, compute) * share
        return StateMemory(own + gathered, 4 * trained * share, state * share, *unreduced)
    own, share = whole / ranks * (layout.offload != "all" or device == "cpu"), on_device / ranks
    return StateMemory(own + gathered, 8 * trained * share, (4 * trained + state) * share, *unreduced)


def _expert_padding(stats: ModelStats, shards: int) -> float:
    """FSDP shards stacked experts by whole experts, and pads them to the same number on each rank."""
    if not stats.fused_experts or stats.routed.quantized:
        return 1
    return math.ceil(stats.experts / shards) * shards / stats.experts


def head_bytes_per_weight(layout: Layout, stats: ModelStats, precision: str, device: str) -> int:
    """What the chunked head holds for each of its weights, beside the engine's own."""
    if not stats.head_trains:
        return 0
    own_gradient = 0 if layout.engine == "ddp" else 4
    if precision == "fp32":
        return own_gradient
    return own_gradient + 2 + 2 * (working_precision(layout, precision, device) == "fp32")  # a chunk's part; a cast


def _routed_share(stats: ModelStats) -> float:
    """Of an MoE layer's parameters."""
    return stats.routed.count / stats.moe_layers / stats.largest_layer.count if stats.moe_layers else 0


def bytes_sent(layout: Layout, stats: ModelStats, precision: str, ranks: int, tokens: float) -> float:
    """What one rank sends in a step in which it has `tokens` tokens, with ring collectives and fp32 gradients."""
    compute = 4 if precision == "fp32" else 2
    passes = max(1, -(-tokens // layout.micro_tokens))
    weights, gradients = stats.all.stored_bytes(compute, compute), 4 * stats.all.trainable

    def ring(size: int) -> float:
        return (size - 1) / size

    if layout.engine == "ddp":
        return 2 * ring(ranks) * gradients
    if not shards_weights(layout):
        reductions = passes if layout.engine == "zero2" else 1
        return ring(ranks) * (reductions * 2 * gradients + compute * stats.all.trainable)
    shards, holders = layout.shard_ranks or ranks, layout.expert_parallel or 1
    experts = 2 * stats.routed.stored_bytes(compute, compute) + 4 * stats.routed.trainable
    within = ring(shards) * (2 * weights + gradients - experts) + ring(shards // holders) * experts / holders
    exchanges = (6 if layout.recompute else 4) * stats.moe_layers * stats.experts_chosen * stats.hidden * compute
    return passes * within + 2 * ring(ranks // shards) * gradients / shards + ring(holders) * exchanges * tokens
