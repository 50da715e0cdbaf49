"""Resolves the `layout` keys that are on `auto`: it tries the layouts from the fastest on, until one fits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distrain.engines.activations import MOST_TILES
from distrain.engines.host_memory import host_memory
from distrain.engines.layout import Layout, candidates, shard_choices
from distrain.engines.memory import FP32_BYTES
from distrain.engines.planner import Machine, Workload, estimate, fits
from distrain.errors import UserError
from distrain.kernels import context_parallel
from distrain.kernels.registry import COMPILATION
from distrain.runtime.hardware import GIB

# Micro-batch sizes, in tokens.
_MAX_MICRO_TOKENS = {"cpu": 1024, "cuda": 16384}  # more gain no speed
_MIN_FAST_MICRO_TOKENS = {"cpu": 256, "cuda": 4096}  # fewer lose more speed than activation checkpointing does
_MICRO_BATCH_SIZES_TRIED = 6  # each half of the one before
_CPU_MICRO_TOKENS_MULTIPLE = 128
_CPU_ACTIVATION_BYTES = 0.75 * GIB  # a CPU's matmuls are at full speed well before its memory is full
_CPU_QUANTIZED_ALLOWANCE = 1.4  # every micro-batch dequantizes every weight twice, so larger ones pay

# On an H100 compilation takes about a minute and should save a quarter of the time, so it needs some five minutes.
_FLOPS_THAT_REPAY_COMPILATION = 1e17

_EVAL_MICRO_TOKENS = 4096
_EVAL_WEIGHTS_FRACTION = 0.7  # of a rank's memory; larger weights are sharded


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The fastest that fits, or else the one that needs least."""
    _check_context_parallelism(work, machine)
    # With offload, ZeRO-3 sends the gradients to the host in each micro-batch, which costs more than anything else.
    layouts = sorted(_by_speed(work, machine), key=lambda layout: layout.engine == "zero3")
    hosted = [one for one in layouts if not one.offload_activations or host_memory(work, one, machine).fits]
    fitting = (layout for layout in hosted + layouts if fits(work, layout, machine))
    return next(fitting, None) or min(layouts, key=lambda layout: sum(estimate(work, layout, machine).values()))


def choose_evaluation_layout(work: Workload, machine: Machine) -> Layout:
    """With no optimizer to shard, all that matters is whether the weights fit one rank."""
    weights, wanted = work.stats.all.stored_bytes(machine.itemsize, machine.itemsize), work.recipe.layout
    is_sharded = machine.ranks > 1 and weights >= _EVAL_WEIGHTS_FRACTION * machine.memory
    (size,) = _open(wanted.micro_tokens, [_EVAL_MICRO_TOKENS])
    (tile,) = _open(wanted.tile_tokens, [_MAX_MICRO_TOKENS["cuda"]])
    tile = tile if tile and tile < max(size, work.largest_row) else None
    sizes = context_parallel.sizes(work.kernels, machine.ranks)  # these may be fewer ranks than the run trained on
    split = max((ranks for ranks in sizes if ranks <= (wanted.context_parallel or 1)), default=None)
    return Layout("fsdp" if is_sharded else "ddp", micro_tokens=size, tile_tokens=tile, context_parallel=split)


def _check_context_parallelism(work: Workload, machine: Machine) -> None:
    wanted = work.recipe.layout.context_parallel or 1
    if wanted > 1 and (obstacle := context_parallel.obstacle(work.kernels, wanted)):
        sizes = context_parallel.sizes(work.kernels, machine.ranks)
        nearest = min(sizes, key=lambda size: abs(size - wanted), default="null, with tiles and offloaded activations")
        raise UserError(
            f"layout.context_parallel={wanted} cannot work: {obstacle}. "
            f"The nearest choice that works is layout.context_parallel={nearest}."
        )


def _by_speed(work: Workload, machine: Machine) -> Iterator[Layout]:
    engines = [
        choice
        for layout in candidates(work.recipe, machine.ranks)
        for choice in shard_choices(layout, machine.ranks, machine.ranks_per_node)
    ]
    recomputes = _open(work.recipe.layout.recompute, [False, *["selective"] * work.kernels.packed, True])
    for keys, sizes in itertools.product(_for_long_rows(work, machine), _micro_batch_sizes(work, machine)):
        for recompute, engine, size in itertools.product(recomputes, engines, sizes):
            layout = replace(engine, micro_tokens=size, recompute=recompute, **keys)
            if layout.is_possible:
                layout = replace(layout, compile=_compiles(work, layout, machine))
                yield _with_expert_parallelism(work, layout, machine)


def _open(wanted: Any, choices: list[Any]) -> list[Any]:
    return choices if wanted == "auto" else [wanted]


def _for_long_rows(work: Workload, machine: Machine) -> list[dict[str, Any]]:
    """Nothing, and then what may be added when not even one row fits a rank, the cheapest first."""
    wanted = work.recipe.layout
    offloads = _open(wanted.offload_activations, [False, True] if machine.device == "cuda" else [False])
    choices = [
        {"offload_activations": offload, "tile_tokens": tile, "context_parallel": ranks}
        for ranks in _context_sizes(work, machine)
        for offload, tile in itertools.product(offloads, _tile_sizes(work, machine, ranks or 1))
    ]

    def cost(keys: dict[str, Any]) -> tuple[int, ...]:
        """Context parallelism comes last, unless it takes ranks that have no row: then the more the better."""
        ranks = keys["context_parallel"] or 1
        takes_busy_ranks = ranks > 1 and ranks * work.recipe.train.global_batch_size > machine.ranks
        on_one_rank = keys["offload_activations"], bool(keys["tile_tokens"])
        if takes_busy_ranks:
            return True, ranks > machine.ranks_per_node, *on_one_rank, ranks
        return False, *on_one_rank, ranks > 1, -ranks

    return sorted(choices, key=cost)


def _context_sizes(work: Workload, machine: Machine) -> list[int | None]:
    if given := work.recipe.layout.context_parallel:
        return [given if given > 1 else None]
    return [None, *context_parallel.sizes(work.kernels, machine.ranks)]


def _tile_sizes(work: Workload, machine: Machine, context_ranks: int) -> list[int | None]:
    row = math.ceil(work.largest_row / context_ranks)
    tile = max(min(_fast_tokens(work, machine), _MAX_MICRO_TOKENS[machine.device]), math.ceil(row / MOST_TILES))
    return _open(work.recipe.layout.tile_tokens, [None, tile][: 1 + (tile < row)]) if work.kernels.tileable else [None]


def _fast_tokens(work: Workload, machine: Machine) -> int:
    """The fewest that run at full speed. On a GPU each pass gathers or casts all the experts, however few it uses."""
    least = _MIN_FAST_MICRO_TOKENS[machine.device]
    return least if machine.device == "cpu" else least * work.stats.all.count // work.stats.active


def _micro_batch_sizes(work: Workload, machine: Machine) -> list[list[int]]:
    """The sizes that run at full speed, then the smaller ones."""
    if isinstance(given := work.recipe.layout.micro_tokens, int):
        return [[given]]
    most, least = _MAX_MICRO_TOKENS[machine.device], _fast_tokens(work, machine)
    if machine.device == "cpu":
        room = _CPU_ACTIVATION_BYTES * (_CPU_QUANTIZED_ALLOWANCE if work.stats.all.quantized else 1)
        tokens = room / (FP32_BYTES * work.stats.rough_activations)
        most = int(min(most, max(2 * least, tokens - tokens % _CPU_MICRO_TOKENS_MULTIPLE)))
    else:  # no more than a rank's share of a step can fill, so that the budget is for a size that occurs
        most = min(most, math.ceil(work.recipe.train.global_batch_size / machine.ranks) * work.largest_row)
        least = min(most, least)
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
    return min(layout, replace(layout, expert_parallel=size), key=lambda option: work.bytes_sent(option, machine))
