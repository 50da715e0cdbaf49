"""The memory planner: estimates one rank's peak from a model's shapes, and picks the fastest layout that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distrain.engines import memory
from distrain.engines.layout import Layout, candidates, shard_choices
from distrain.engines.memory import FP32_BYTES
from distrain.kernels.base import KernelConfig
from distrain.kernels.linear_cross_entropy import CHUNK_LOGITS
from distrain.models.stats import ModelStats
from distrain.optim.build import STATE_BYTES
from distrain.recipe import Recipe
from distrain.runtime.hardware import GIB

USABLE_MEMORY_FRACTION = 0.9  # the rest is for fragmentation and for the estimate's error
# What a process holds besides tensors: the libraries on a CPU; the CUDA context, NCCL and cuBLAS on a GPU.
_RUNTIME_BYTES = {"cpu": 0.5 * GIB, "cuda": 1.5 * GIB}

# Micro-batch sizes, in tokens.
_MAX_MICRO_TOKENS = {"cpu": 1024, "cuda": 16384}  # more gain no speed
_MIN_FAST_MICRO_TOKENS = {"cpu": 256, "cuda": 4096}  # fewer lose more speed than activation checkpointing does
_MICRO_BATCH_SIZES_TRIED = 6  # each half of the one before
_CPU_MICRO_TOKENS_MULTIPLE = 128
_CPU_ACTIVATION_BYTES = 0.75 * GIB  # a CPU's matmuls are at full speed well before its memory is full
_CPU_QUANTIZED_ALLOWANCE = 1.4  # every micro-batch dequantizes every weight twice, so larger ones pay

# Activations.
_EAGER_HALF_PRECISION_OVERHEAD = 1.3  # uncompiled, half-precision layers keep their norms' values in fp32 as well
_BACKWARD_FRACTION_OF_A_LAYER = 0.5  # the gradients alive during a layer's backward, relative to its activations
_STOCK_LOSS_EXTRA_BYTES_PER_LOGIT = 10  # the stock head's fp32 cross-entropy, beside the logits and their gradient

# On an H100 compilation takes about a minute and should save a quarter of the time, so it needs some five minutes.
_FLOPS_THAT_REPAY_COMPILATION = 1e17

_EVAL_MICRO_TOKENS = 4096
_EVAL_WEIGHTS_FRACTION = 0.7  # of a rank's memory; larger weights are sharded


@dataclass(frozen=True)
class Machine:
    """The hardware that a run is planned for."""

    device: str  # "cpu" or "cuda"
    ranks: int
    ranks_per_node: int
    memory: float  # one rank's, in bytes
    precision: str  # what `train.precision` resolves to on it

    @property
    def itemsize(self) -> int:
        return memory.itemsize(self.precision)


@dataclass(frozen=True)
class Workload:
    """What the planner needs to know of a run."""

    recipe: Recipe
    stats: ModelStats
    kernels: KernelConfig
    steps: int
    mean_row: float  # in tokens
    longest_row: int
    saves_in_background: bool

    def tokens_per_rank(self, machine: Machine) -> int:
        """In a step that is on the large side."""
        rows = math.ceil(self.recipe.train.global_batch_size / machine.ranks)
        spread = min(self.mean_row, self.longest_row - self.mean_row) * math.sqrt(rows)
        return math.ceil(min(rows * self.longest_row, max(self.longest_row, rows * self.mean_row + spread)))

    def checkpoint_bytes(self) -> float:
        return self.stats.all.trainable * (FP32_BYTES + STATE_BYTES[self.recipe.optim.name])


def estimate(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """Bytes by part, at the peak of one rank."""
    state = memory.state_memory(
        layout, work.stats, work.recipe.optim.name, machine.precision, machine.device, machine.ranks
    )
    tokens = max(work.longest_row, min(layout.micro_tokens, work.tokens_per_rank(machine)))
    saved, transient = _activations(work, layout, machine, tokens)
    head = _head(work, layout, machine, tokens)
    # The head, the layers' backward and the last reduction follow each other, so each counts for what it adds.
    in_backward = max(0, transient + state.unreduced - head)
    activations = saved + min(transient, in_backward)
    unreduced = max(in_backward - transient, state.unreduced_last - activations - head, 0)
    parts = {
        "weights": state.weights,
        "gradients": state.gradients + unreduced,
        "optimizer": state.optimizer,
        "activations": activations,
        "head": head,
        "runtime": _RUNTIME_BYTES[machine.device],
    }
    if machine.device == "cpu" and work.saves_in_background:
        parts["checkpoint copy"] = work.checkpoint_bytes() / (layout.shard_ranks or machine.ranks)
    return parts


def _activations(work: Workload, layout: Layout, machine: Machine, tokens: int) -> tuple[float, float]:
    """What a micro-batch saves for backward, and what one layer's backward adds to that."""
    stats, itemsize, is_half = work.stats, machine.itemsize, machine.precision != "fp32"
    bytes_per_value = tokens * itemsize * (_EAGER_HALF_PRECISION_OVERHEAD if is_half and not layout.compile else 1)
    saved = bytes_per_value * sum(stats.activations_by_layer)
    if is_half and memory.working_precision(layout, machine.precision, machine.device) == "fp32":
        saved += itemsize * (stats.all.trainable - stats.outside_layers.trainable)  # autocast's copies
    transient = bytes_per_value * max(stats.activations_by_layer) * _BACKWARD_FRACTION_OF_A_LAYER
    if stats.routed.quantized:
        transient += itemsize * stats.routed.quantized / stats.moe_layers  # one layer's experts, dequantized
    if layout.recompute and stats.layers:
        return tokens * itemsize * stats.layers * stats.hidden, saved / stats.layers + transient
    return saved, transient


def _head(work: Workload, layout: Layout, machine: Machine, tokens: int) -> float:
    stats = work.stats
    logits, weights = tokens * stats.vocabulary, stats.vocabulary * stats.hidden
    if not work.kernels.has("head"):
        return logits * (2 * machine.itemsize + _STOCK_LOSS_EXTRA_BYTES_PER_LOGIT)
    is_in_place = machine.precision == "fp32" or layout.compile  # else an fp32 copy lies between two half ones
    chunk = min(logits, CHUNK_LOGITS[machine.device]) * (FP32_BYTES + (0 if is_in_place else 2 * machine.itemsize))
    return chunk + weights * memory.head_bytes_per_weight(layout, stats, machine.precision, machine.device)


def fits(work: Workload, layout: Layout, machine: Machine) -> bool:
    return sum(estimate(work, layout, machine).values()) <= USABLE_MEMORY_FRACTION * machine.memory


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The fastest that fits, or else the one that needs least."""
    layouts = list(_by_speed(work, machine))
    fitting = (layout for layout in layouts if fits(work, layout, machine))
    return next(fitting, None) or min(layouts, key=lambda layout: sum(estimate(work, layout, machine).values()))


def choose_evaluation_layout(work: Workload, machine: Machine) -> Layout:
    """With no optimizer to shard, all that matters is whether the weights fit one rank."""
    weights, given = work.stats.all.stored_bytes(machine.itemsize, machine.itemsize), work.recipe.layout.micro_tokens
    is_sharded = machine.ranks > 1 and weights >= _EVAL_WEIGHTS_FRACTION * machine.memory
    return Layout("fsdp" if is_sharded else "ddp", micro_tokens=given if isinstance(given, int) else _EVAL_MICRO_TOKENS)


def _by_speed(work: Workload, machine: Machine) -> Iterator[Layout]:
    wanted = work.recipe.layout
    engines = [
        choice
        for layout in candidates(work.recipe, machine.ranks)
        for choice in shard_choices(layout, machine.ranks, machine.ranks_per_node)
    ]
    for sizes in _micro_batch_sizes(work, machine):
        for recompute in [False, True] if wanted.recompute == "auto" else [wanted.recompute]:
            for engine in engines:
                for size in sizes:
                    layout = replace(engine, micro_tokens=size, recompute=recompute)
                    layout = replace(layout, compile=_compiles(work, layout, machine))
                    yield _with_expert_parallelism(work, layout, machine)


def _micro_batch_sizes(work: Workload, machine: Machine) -> list[list[int]]:
    """The sizes that run at full speed, then the smaller ones."""
    if isinstance(given := work.recipe.layout.micro_tokens, int):
        return [[given]]
    most, least = _MAX_MICRO_TOKENS[machine.device], _MIN_FAST_MICRO_TOKENS[machine.device]
    if machine.device == "cpu":
        room = _CPU_ACTIVATION_BYTES * (_CPU_QUANTIZED_ALLOWANCE if work.stats.all.quantized else 1)
        tokens = room / (FP32_BYTES * sum(work.stats.activations_by_layer))
        most = int(min(most, max(2 * least, tokens - tokens % _CPU_MICRO_TOKENS_MULTIPLE)))
    else:  # every micro-batch gathers or casts all the experts, however few of them a token uses
        least = min(most, least * work.stats.all.count // work.stats.active)
    sizes = [most >> halvings for halvings in range(_MICRO_BATCH_SIZES_TRIED)]
    fast = [size for size in sizes if size >= least]
    return [fast, sizes[len(fast) :]]


def _compiles(work: Workload, layout: Layout, machine: Machine) -> bool:
    if isinstance(given := work.recipe.layout.compile, bool):
        return given
    flops = work.steps * work.tokens_per_rank(machine) * work.stats.flops_per_token
    is_suited = work.kernels.packed and layout.suits_compilation and not work.stats.all.quantized
    return machine.device == "cuda" and flops > _FLOPS_THAT_REPAY_COMPILATION and is_suited


def _with_expert_parallelism(work: Workload, layout: Layout, machine: Machine) -> Layout:
    """Adds it within a node of GPUs, where sending tokens costs less than gathering the experts' weights."""
    recipe, stats = work.recipe, work.stats
    is_open = recipe.layout.expert_parallel is None and recipe.layout.engine == "auto" and machine.device == "cuda"
    size = math.gcd(stats.experts, machine.ranks_per_node, layout.shard_ranks or machine.ranks)
    is_possible = work.kernels.has("experts") and not recipe.model.lora and not recipe.model.quantize
    if not (is_open and is_possible and layout.has_groups and size > 1):
        return layout
    tokens = work.tokens_per_rank(machine)
    options = [layout, replace(layout, expert_parallel=size)]
    return min(options, key=lambda option: memory.bytes_sent(option, stats, machine.precision, machine.ranks, tokens))
