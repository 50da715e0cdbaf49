"""What a node needs of its own memory: the processes, what is offloaded, and tensors on their way to or from a disk."""

from dataclasses import dataclass

from distrain.checkpoint.writer import STREAMED_FILE_BYTES
from distrain.engines import memory
from distrain.engines.layout import Layout
from distrain.engines.memory import FP32_BYTES, HALF_BYTES
from distrain.planner import peak_memory
from distrain.planner.peak_memory import USABLE_MEMORY_FRACTION, Machine, Workload
from distrain.runtime.hardware import GIB

_PROCESS_BYTES = 4 * GIB  # a GPU rank's: Python, the CUDA libraries, NCCL's buffers and the batches


@dataclass(frozen=True)
class HostMemory:
    """The bytes that the busiest node needs."""

    training: float
    streaming: float  # beside that, to load weights or to save, a few tensors at a time
    checkpoint_copy: float  # or else this, to save while training goes on
    available: float

    @property
    def least(self) -> float:
        return self.training + self.streaming

    @property
    def with_copy(self) -> float:
        return self.training + max(self.streaming, self.checkpoint_copy)

    @property
    def fits(self) -> bool:
        return self.least <= USABLE_MEMORY_FRACTION * self.available

    @property
    def has_room_for_copy(self) -> bool:
        return self.with_copy <= max(self.least, USABLE_MEMORY_FRACTION * self.available)

    @property
    def needed(self) -> float:
        return self.with_copy if self.has_room_for_copy else self.least


def host_memory(work: Workload, layout: Layout, machine: Machine) -> HostMemory:
    ranks, dims = machine.ranks_per_node, layout.parallel_dims(machine.ranks)
    savers = machine.ranks if layout.engine == "ddp" else dims.shard  # with HSDP, the first group saves for all
    copy = work.checkpoint_bytes() * min(1, ranks / savers)
    if machine.device == "cpu":  # the state is written from where it is, and loads before there are activations
        return HostMemory(
            ranks * sum(peak_memory.estimate(work, layout, machine).values()), 0, copy, machine.host_memory
        )
    largest = (HALF_BYTES + FP32_BYTES) * work.stats.largest_tensor  # as it is stored, and widened
    streaming = ranks * (largest + STREAMED_FILE_BYTES)
    inputs = offloaded_activations(work, layout, machine)
    training = ranks * (_PROCESS_BYTES + _offloaded(work, layout, machine) + inputs)
    return HostMemory(training, streaming, copy, machine.host_memory)


def offloaded_activations(work: Workload, layout: Layout, machine: Machine) -> float:
    """By one rank, in the largest micro-batch that offloads any."""
    inputs = [
        peak_memory.layer_input_bytes(each, layout, machine)
        for each in peak_memory.by_long_rows(work, layout)
        if layout.for_row(each.largest_row).offload_activations
    ]
    return work.stats.layers * max(inputs, default=0)


def _offloaded(work: Workload, layout: Layout, machine: Machine) -> float:
    """By one rank. What a DeepSpeed file sends on to NVMe counts too."""
    if layout.offload == "none":
        return 0
    counts, working = work.stats.all, memory.itemsize(machine.precision)
    gradients = FP32_BYTES * counts.trainable * (2 if layout.engine == "zero3" else 1)  # summing, and summed
    weights = counts.stored_bytes(working * (layout.engine == "zero3"), working) if layout.offload == "all" else 0
    return (work.checkpoint_bytes() + gradients + weights) / layout.parallel_dims(machine.ranks).shard
