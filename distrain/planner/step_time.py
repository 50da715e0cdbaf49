"""How long a step takes on GPUs: its compute at an assumed MFU, or its traffic between nodes if that takes longer."""

from dataclasses import dataclass

from distrain.engines.layout import Layout
from distrain.planner.peak_memory import Machine, Workload
from distrain.planner.traffic import traffic

# The MFU that is assumed, and the factors on it. Only the first has been measured on a GPU.
_MFU = 0.4
_MFU_WITH_CHECKPOINTING = 0.75  # a second forward pass, which MFU does not count
_MFU_ON_A_SLOWER_PATH = 0.7  # each of experts, quantization, padding and offload


@dataclass(frozen=True)
class StepTime:
    """The seconds of a typical step."""

    compute: float
    network: float  # the least that the traffic between nodes takes
    mfu: float  # that `compute` assumes

    @property
    def seconds(self) -> float:
        return max(self.compute, self.network)

    @property
    def is_network_bound(self) -> bool:
        return self.network > self.compute


def step_time(work: Workload, layout: Layout, machine: Machine) -> StepTime:
    stats, rows = work.stats, work.mean_batch
    slower = [stats.moe_layers, stats.all.quantized, not work.kernels.packed, layout.offload != "none"]
    mfu = _MFU * _MFU_ON_A_SLOWER_PATH ** sum(map(bool, slower))
    mfu *= _MFU_WITH_CHECKPOINTING if layout.recompute or layout.tile_tokens else 1
    busy_ranks = min(machine.ranks, rows * (layout.context_parallel or 1))
    compute = rows * work.mean_row * flops_per_token(work) / (mfu * machine.peak_flops * busy_ranks)
    return StepTime(compute, traffic(work, layout, machine).between_nodes / machine.link, mfu)


def flops_per_token(work: Workload) -> float:
    """With the tower's work on its share of a row's images, and a teacher's forward pass."""
    pixels = work.images.per_row / work.mean_row if work.images else 0
    flops = work.stats.flops(tokens=1, targets=1, squared_lengths=work.mean_document, pixels=pixels)
    return flops + (work.teacher.forward_flops_per_token(work.mean_document) if work.teacher else 0)
