"""The memory planner: estimates one rank's peak from a model's shapes, and picks the fastest layout that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distrain.engines import memory
from distrain.engines.activations import ActivationMeter
from distrain.engines.layout import Layout, candidates, shard_choices
from distrain.engines.memory import FP32_BYTES
from distrain.kernels.base import KernelConfig
from distrain.kernels.linear_cross_entropy import BLOCKS_PER_CHUNK, CHUNK_LOGITS
from distrain.kernels.registry import COMPILATION
from distrain.models.stats import ModelStats
from distrain.optim.build import STATE_BYTES
from distrain.recipe import Recipe
from distrain.runtime.hardware import DTYPES, GIB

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

# Activations, beside those that are measured.
_COMPILED_ACTIVATIONS_FRACTION = 0.77  # in half precision, compiled layers save no fp32 values of their norms
_EXPERT_PARALLEL_COPIES = 3  # of the routed tokens, on their way to the experts and back
_SOFT_CAP_COPIES = 3  # of a chunk of logits, in fp32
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
    host_memory: float = math.inf  # one node's, in bytes

    @property
    def itemsize(self) -> int:
        return memory.itemsize(self.precision)


@dataclass(frozen=True)
class Workload:
    """What the planner needs to know of a run."""

    recipe: Recipe
    stats: ModelStats
    kernels: KernelConfig
    activations: ActivationMeter
    steps: int
    mean_row: float  # in tokens
    largest_row: int  # in tokens, with the padding between its documents on the padded path

    def tokens_per_rank(self, machine: Machine) -> float:
        """In a typical step."""
        return self.recipe.train.global_batch_size * self.mean_row / machine.ranks

    def largest_micro_batch(self, layout: Layout) -> int:
        """In tokens. A row is never split, and at worst all of a step's rows are as large as the largest."""
        rows = 1 if self.kernels.one_row_per_micro_batch else self.recipe.train.global_batch_size
        return max(self.largest_row, min(layout.micro_tokens, rows * self.largest_row))

    def checkpoint_bytes(self) -> float:
        return self.stats.all.trainable * (FP32_BYTES + STATE_BYTES[self.recipe.optim.name])


def estimate(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """Bytes by part, at the peak of one rank's device in the largest micro-batch."""
    state, tokens = _state(work, layout, machine), work.largest_micro_batch(layout)
    saved, transient, outside = _activations(work, layout, machine, tokens)
    head = _head(work, layout, machine, tokens) + outside
    # The head, the layers' backward and the last reduction follow each other, so each counts for what it adds.
    in_backward = max(0, transient + state.unreduced - head)
    activations = saved + min(transient, in_backward)
    unreduced = max(in_backward - transient, state.unreduced_last - activations - head, 0)
    return {
        "weights": state.weights,
        "gradients": state.gradients + unreduced,
        "optimizer": state.optimizer,
        "activations": activations,
        "head": head,
        "runtime": _RUNTIME_BYTES[machine.device],
    }


def _state(work: Workload, layout: Layout, machine: Machine) -> memory.StateMemory:
    optimizer = work.recipe.optim.name
    return memory.state_memory(layout, work.stats, optimizer, machine.precision, machine.device, machine.ranks)


def _activations(work: Workload, layout: Layout, machine: Machine, tokens: int) -> tuple[float, float, float]:
    """What the layers save for backward, what one adds to that while it runs, and what is saved after the last."""
    stats, itemsize = work.stats, machine.itemsize
    working = memory.working_precision(layout, machine.precision, machine.device)
    has_half_norms = memory.shards_weights(layout) or stats.all.trainable == stats.all.count  # frozen ones are in fp32
    found = work.activations.at(tokens, DTYPES[working if has_half_norms else "fp32"])
    fraction = _COMPILED_ACTIVATIONS_FRACTION if layout.compile and machine.precision != "fp32" else 1
    saved, transient = fraction * found.saved, found.transient
    if layout.recompute and stats.layers:
        saved, transient = tokens * itemsize * stats.layers * stats.hidden, found.layer_peak
    if working != machine.precision:  # the matrices' copies; with checkpointing, autocast keeps them through forward
        copies = itemsize * (stats.all.trainable - stats.outside_layers.trainable)
        saved, transient = (saved, transient + copies) if layout.recompute else (saved + copies, transient)
    transient += stats.largest_quantized * (itemsize + FP32_BYTES * (work.recipe.model.quantize == "int8"))
    if layout.expert_parallel:
        transient += _EXPERT_PARALLEL_COPIES * tokens * stats.experts_chosen * stats.hidden * itemsize
    return saved, transient, found.outside


def _head(work: Workload, layout: Layout, machine: Machine, tokens: int) -> float:
    stats = work.stats
    logits, weights = tokens * stats.vocabulary, stats.vocabulary * stats.hidden
    if not work.kernels.has("head"):
        return logits * (2 * machine.itemsize + _STOCK_LOSS_EXTRA_BYTES_PER_LOGIT)
    per_logit: float = FP32_BYTES
    if not layout.compile:
        per_logit *= 1 if work.kernels.setting("head").is_none else 1 + _SOFT_CAP_COPIES
        if machine.precision != "fp32":  # the chunk is widened a block at a time
            per_logit = machine.itemsize + (per_logit + FP32_BYTES) / BLOCKS_PER_CHUNK
    chunk = min(logits, CHUNK_LOGITS[machine.device]) * per_logit
    return chunk + weights * memory.head_bytes_per_weight(layout, stats, machine.precision, machine.device)


def fits(work: Workload, layout: Layout, machine: Machine) -> bool:
    state, limit = _state(work, layout, machine), USABLE_MEMORY_FRACTION * machine.memory
    could_fit = state.weights + state.gradients + state.optimizer <= limit  # else no activations need be measured
    return could_fit and sum(estimate(work, layout, machine).values()) <= limit


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The fastest that fits, or else the one that needs least."""
    # With offload, ZeRO-3 sends the gradients to the host in each micro-batch, which costs more than anything else.
    layouts = sorted(_by_speed(work, machine), key=lambda layout: layout.engine == "zero3")
    fitting = (layout for layout in layouts if fits(work, layout, machine))
    return next(fitting, None) or min(layouts[::-1], key=lambda layout: sum(estimate(work, layout, machine).values()))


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
        tokens = room / (FP32_BYTES * work.stats.rough_activations)
        most = int(min(most, max(2 * least, tokens - tokens % _CPU_MICRO_TOKENS_MULTIPLE)))
    else:  # no more than a rank's share of a step can fill, so that the budget is for a size that occurs
        most = min(most, math.ceil(work.recipe.train.global_batch_size / machine.ranks) * work.largest_row)
        # Every micro-batch gathers or casts all the experts, however few of them a token uses.
        least = min(most, least * work.stats.all.count // work.stats.active)
    sizes = [most >> halvings for halvings in range(_MICRO_BATCH_SIZES_TRIED) if most >> halvings]
    fast = [size for size in sizes if size >= least]
    return [fast, sizes[len(fast) :]]


def _compiles(work: Workload, layout: Layout, machine: Machine) -> bool:
    if COMPILATION.name in work.kernels.refused:
        return False
    if isinstance(given := work.recipe.layout.compile, bool):
        return given
    flops = work.steps * work.tokens_per_rank(machine) * work.stats.flops_per_token
    is_suited = work.kernels.packed and layout.suits_compilation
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
