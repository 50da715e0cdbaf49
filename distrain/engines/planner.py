"""Estimates one rank's peak memory from a model's shapes, and picks the fastest layout that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distrain.engines import memory
from distrain.engines.layout import Layout, candidates, shard_choices
from distrain.kernels.base import KernelConfig
from distrain.kernels.linear_cross_entropy import CHUNK_LOGITS
from distrain.models.stats import ModelStats
from distrain.optim.build import STATE_BYTES
from distrain.recipe import Recipe
from distrain.runtime.hardware import GIB

# Tokens in a pass: more than the first gain no speed, and fewer than the second lose more than recomputation costs.
_ENOUGH_TOKENS = {"cpu": (1024, 256), "cuda": (16384, 4096)}
_CPU_ACTIVATIONS = 0.75 * GIB  # a CPU's products are at full speed well before its memory is full
# What a process holds besides tensors: the libraries on a CPU; the context, NCCL and cuBLAS on a GPU.
_RUNTIME = {"cpu": 0.5 * GIB, "cuda": 1.5 * GIB}
_USABLE_SHARE = 0.9  # the rest is for fragmentation and for the estimate's error
# On an H100 compilation takes about a minute and should save a quarter of the time, so it needs some five minutes.
_FLOPS_THAT_REPAY_COMPILATION = 1e17


@dataclass(frozen=True)
class Machine:
    device: str  # "cpu" or "cuda"
    ranks: int
    ranks_per_node: int
    memory: float  # one rank's, in bytes


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    stats: ModelStats
    paths: KernelConfig
    precision: str
    steps: int
    mean_row: float
    longest_row: int
    saves_meanwhile: bool

    def tokens_per_rank(self, machine: Machine) -> int:
        """In a step that is on the large side."""
        rows = math.ceil(self.recipe.train.global_batch_size / machine.ranks)
        spread = min(self.mean_row, self.longest_row - self.mean_row) * math.sqrt(rows)
        return math.ceil(min(rows * self.longest_row, max(self.longest_row, rows * self.mean_row + spread)))

    def checkpoint_bytes(self) -> float:
        return self.stats.all.trainable * (4 + STATE_BYTES[self.recipe.optim.name])


def estimate(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """Bytes by part, at the peak of one rank."""
    stats, itemsize = work.stats, 4 if work.precision == "fp32" else 2
    held = memory.held(layout, stats, work.recipe.optim.name, work.precision, machine.device, machine.ranks)
    tokens = max(work.longest_row, min(layout.micro_tokens, work.tokens_per_rank(machine)))
    kept, passing = _activations(work, layout, machine, tokens, itemsize)
    head = _head(work, layout, machine, tokens, itemsize)
    # The head, the layers' backward and the last reduction follow each other, so each counts for what it adds.
    in_backward = max(0, passing + held.unreduced - head)
    activations = kept + min(passing, in_backward)
    unreduced = max(in_backward - passing, held.unreduced_last - activations - head, 0)
    parts = {
        "weights": held.weights,
        "gradients": held.gradients + unreduced,
        "optimizer": held.optimizer,
        "activations": activations,
        "head": head,
        "runtime": _RUNTIME[machine.device],
    }
    if machine.device == "cpu" and work.saves_meanwhile:
        parts["checkpoint copy"] = work.checkpoint_bytes() / (layout.shard_ranks or machine.ranks)
    return parts


def _activations(work: Workload, layout: Layout, machine: Machine, tokens: int, itemsize: int) -> tuple[float, float]:
    """What a pass keeps for backward, and what one layer's backward adds to that."""
    stats = work.stats
    # Uncompiled, half-precision layers keep their norms' values in fp32 as well.
    a_number = tokens * itemsize * (1.3 if itemsize == 2 and not layout.compile else 1.0)
    kept = a_number * sum(stats.kept_by_layer)
    if itemsize == 2 and memory.working_precision(layout, work.precision, machine.device) == "fp32":
        kept += 2 * (stats.all.trainable - stats.outside_layers.trainable)  # autocast's copies
    passing = a_number * max(stats.kept_by_layer) / 2
    if stats.routed.quantized:
        passing += itemsize * stats.routed.quantized / stats.moe_layers  # one layer's experts, dequantized
    if layout.recompute and stats.layers:
        return tokens * itemsize * stats.layers * stats.hidden, kept / stats.layers + passing
    return kept, passing


def _head(work: Workload, layout: Layout, machine: Machine, tokens: int, itemsize: int) -> float:
    stats = work.stats
    logits, weights = tokens * stats.vocabulary, stats.vocabulary * stats.hidden
    if not work.paths.head:
        return logits * (2 * itemsize + 10)
    chunk = min(logits, CHUNK_LOGITS[machine.device]) * (4 if itemsize == 4 or layout.compile else 8)
    return chunk + weights * memory.head_bytes_per_weight(layout, stats, work.precision, machine.device)


def fits(work: Workload, layout: Layout, machine: Machine) -> bool:
    return sum(estimate(work, layout, machine).values()) <= _USABLE_SHARE * machine.memory


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The fastest that fits, or else the one that needs least."""
    layouts = list(_by_speed(work, machine))
    fitting = (layout for layout in layouts if fits(work, layout, machine))
    return next(fitting, None) or min(layouts, key=lambda layout: sum(estimate(work, layout, machine).values()))


def _by_speed(work: Workload, machine: Machine) -> Iterator[Layout]:
    wanted = work.recipe.layout
    engines = [
        choice
        for layout in candidates(work.recipe, machine.ranks)
        for choice in shard_choices(layout, machine.ranks, machine.ranks_per_node)
    ]
    for sizes in _micro_sizes(work, machine):
        for recompute in [False, True] if wanted.recompute == "auto" else [wanted.recompute]:
            for engine in engines:
                for size in sizes:
                    layout = replace(engine, micro_tokens=size, recompute=recompute)
                    yield _with_experts_placed(work, replace(layout, compile=_compiles(work, layout, machine)), machine)


def _micro_sizes(work: Workload, machine: Machine) -> list[list[int]]:
    """The sizes that run at full speed, then the smaller ones."""
    if isinstance(given := work.recipe.layout.micro_tokens, int):
        return [[given]]
    most, least = _ENOUGH_TOKENS[machine.device]
    if machine.device == "cpu":
        room = _CPU_ACTIVATIONS * (1.4 if work.stats.all.quantized else 1)  # each pass dequantizes every weight twice
        most = int(min(most, max(2 * least, room / (4 * sum(work.stats.kept_by_layer)) // 128 * 128)))
    else:  # every pass gathers or casts all the experts, however few of them a token uses
        least = min(most, least * work.stats.all.count // work.stats.active)
    sizes = [most >> halvings for halvings in range(6)]
    fast = [size for size in sizes if size >= least]
    return [fast, sizes[len(fast) :]]


def _compiles(work: Workload, layout: Layout, machine: Machine) -> bool:
    if isinstance(given := work.recipe.layout.compile, bool):
        return given
    flops = work.steps * work.tokens_per_rank(machine) * work.stats.flops_per_token
    is_suited = work.paths.flat and layout.suits_compilation and not work.stats.all.quantized
    return machine.device == "cuda" and flops > _FLOPS_THAT_REPAY_COMPILATION and is_suited


def _with_experts_placed(work: Workload, layout: Layout, machine: Machine) -> Layout:
    """Share the experts out within a node of GPUs where sending tokens costs less than gathering weights."""
    recipe, stats = work.recipe, work.stats
    is_open = recipe.layout.expert_parallel is None and recipe.layout.engine == "auto" and machine.device == "cuda"
    holders = math.gcd(stats.experts, machine.ranks_per_node, layout.shard_ranks or machine.ranks)
    can_share = work.paths.experts and not recipe.model.lora and not recipe.model.quantize
    if not (is_open and can_share and layout.has_groups and holders > 1):
        return layout
    tokens = work.tokens_per_rank(machine)
    options = [layout, replace(layout, expert_parallel=holders)]
    return min(options, key=lambda option: memory.bytes_sent(option, stats, work.precision, machine.ranks, tokens))
