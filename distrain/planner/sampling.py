"""The memory that is left for the sampler, beside a training run's state or beside a model alone."""

from distrain.engines import memory
from distrain.engines.layout import Layout
from distrain.models.stats import ModelStats
from distrain.planner.peak_memory import RUNTIME_BYTES, USABLE_MEMORY_FRACTION, Machine
from distrain.rollouts.caches import CacheSize
from distrain.rollouts.memory import SamplingMemory


def beside_training(
    stats: ModelStats, cache: CacheSize, layout: Layout, machine: Machine, optimizer: str, teacher: ModelStats | None
) -> SamplingMemory:
    hardware = (machine.precision, machine.device, machine.ranks)
    state = memory.state_memory(layout, stats, optimizer, *hardware)
    held = state.weights + state.gradients + state.optimizer
    held += memory.state_memory(layout.for_a_teacher(), teacher, "sgd", *hardware).weights if teacher else 0
    # Working weights count as the sampler's copies, since the estimate of training has them among its activations.
    casts = memory.working_precision(layout, machine.precision, machine.device) != machine.precision
    return SamplingMemory(
        stats, cache, machine.device, machine.itemsize, _free(machine, held), memory.shards_weights(layout), casts
    )


def beside_weights(stats: ModelStats, cache: CacheSize, machine: Machine) -> SamplingMemory:
    held = stats.all.stored_bytes(machine.itemsize, machine.itemsize)
    return SamplingMemory(stats, cache, machine.device, machine.itemsize, _free(machine, held))


def _free(machine: Machine, held: float) -> float:
    return max(0, USABLE_MEMORY_FRACTION * machine.memory - RUNTIME_BYTES[machine.device] - held)
