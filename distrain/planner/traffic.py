"""What a rank sends in a step, and how much of that must leave its node.

Weights travel in the compute dtype and gradients in fp32. A ring collective brings each byte into a node once, through
the links of all its ranks there. An all-to-all sends each part straight to its rank.
"""

import math
from dataclasses import dataclass

from distrain.engines import memory
from distrain.engines.layout import Layout
from distrain.engines.memory import FP32_BYTES
from distrain.kernels.context_parallel import exchanged_widths
from distrain.planner.peak_memory import Machine, Workload

_ALL_TO_ALLS_PER_PASS = 2  # with expert parallelism, in each MoE layer: to the experts and back
_RINGS_PER_ALL_REDUCE = 2  # a reduce-scatter, then an all-gather


@dataclass(frozen=True)
class Traffic:
    """The bytes that one rank sends."""

    sent: float = 0
    between_nodes: float = 0  # of those

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.between_nodes + other.between_nodes)


@dataclass(frozen=True)
class _Group:
    """The ranks of a collective. The `size` of one is the bytes of the whole tensor."""

    ranks: int
    per_node: int  # how many of them share a node

    @classmethod
    def of(cls, machine: Machine, ranks: int, stride: int = 1) -> "_Group":
        """Every `stride`-th rank, `ranks` in all."""
        return cls(ranks, min(ranks, math.ceil(machine.ranks_per_node / stride)))

    def ring(self, size: float) -> Traffic:
        """An all-gather or a reduce-scatter."""
        nodes = math.ceil(self.ranks / self.per_node)
        return Traffic(size * (1 - 1 / self.ranks), size * (1 - 1 / nodes) / self.per_node)

    def all_reduce(self, size: float) -> Traffic:
        return self.ring(_RINGS_PER_ALL_REDUCE * size)

    def all_to_all(self, size: float) -> Traffic:
        return Traffic(size * (1 - 1 / self.ranks), size * (1 - self.per_node / self.ranks))


def traffic(work: Workload, layout: Layout, machine: Machine) -> Traffic:
    """In a typical step."""
    of_weights = _sharded if memory.shards_weights(layout) else _replicated
    return of_weights(work, layout, machine) + _of_tokens(work, layout, machine) + _of_teacher(work, layout, machine)


def _micro_batches(work: Workload, layout: Layout, machine: Machine) -> int:
    """Of a rank in a step. Each has a row at least."""
    rows = math.ceil(work.mean_batch / layout.parallel_dims(machine.ranks).row_groups)
    return min(rows, math.ceil(work.tokens_per_rank(machine) / work.tokens_of_several_rows(layout)))


def _replicated(work: Workload, layout: Layout, machine: Machine) -> Traffic:
    everyone, trained = _Group.of(machine, machine.ranks), work.stats.all.trainable
    reductions = _micro_batches(work, layout, machine) if layout.engine == "zero2" else 1
    updated = 0 if layout.engine == "ddp" else machine.itemsize * trained
    return everyone.all_reduce(reductions * FP32_BYTES * trained) + everyone.ring(updated)


def _sharded(work: Workload, layout: Layout, machine: Machine) -> Traffic:
    """Each micro-batch gathers the weights for forward and again for backward, and scatters its gradients."""
    stats, dims, count = work.stats, layout.parallel_dims(machine.ranks), _micro_batches(work, layout, machine)
    everything, experts = (
        count * (2 * part.stored_bytes(machine.itemsize, machine.itemsize) + FP32_BYTES * part.trainable)
        for part in (stats.all, stats.stacked)
    )
    own_experts = experts * memory.expert_padding(layout, stats, dims.shard) / dims.expert
    return (
        _Group.of(machine, dims.shard).ring(everything - experts)
        + _Group.of(machine, dims.shard // dims.expert, dims.expert).ring(own_experts)
        + _Group.of(machine, dims.replicate, dims.shard).all_reduce(FP32_BYTES * stats.all.trainable / dims.shard)
    )


def _of_tokens(work: Workload, layout: Layout, machine: Machine) -> Traffic:
    """To the experts and around attention: in forward, in backward, and when forward runs again."""
    stats, dims = work.stats, layout.parallel_dims(machine.ranks)
    per_value = work.tokens_per_rank(machine) * machine.itemsize
    passes = 3 if layout.recompute else 2
    exchanges = _ALL_TO_ALLS_PER_PASS * (3 if layout.tile_tokens else passes) * stats.moe_layers
    to_experts = _Group.of(machine, dims.expert).all_to_all(exchanges * stats.experts_chosen * stats.hidden * per_value)
    width = exchanged_widths(work.kernels, dims.context)[0] if dims.context > 1 else 0
    return to_experts + _Group.of(machine, dims.context).all_to_all(passes * stats.layers * width * per_value)


def _of_teacher(work: Workload, layout: Layout, machine: Machine) -> Traffic:
    if not work.teacher:
        return Traffic()
    shards = _Group.of(machine, layout.for_a_teacher().parallel_dims(machine.ranks).shard)
    weights = work.teacher.all.stored_bytes(machine.itemsize, machine.itemsize)
    return shards.ring(_micro_batches(work, layout, machine) * weights)
