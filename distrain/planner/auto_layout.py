"""Resolves the `layout` keys that are on `auto`: the fastest layout that fits, given the network."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distrain.engines.layout import Layout, candidates, shard_choices
from distrain.engines.memory import FP32_BYTES
from distrain.errors import UserError
from distrain.kernels import context_parallel
from distrain.kernels.registry import COMPILATION
from distrain.planner.activations import MOST_TILES
from distrain.planner.host_memory import host_memory, offloaded_activations
from distrain.planner.long_rows import with_long_rows
from distrain.planner.peak_memory import EVALUATION_TILE_TOKENS, Machine, Workload, estimate
from distrain.planner.step_time import step_time
from distrain.planner.traffic import traffic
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

_LEAST_SPEEDUP = 1.02  # for which a layout is given up for one with less traffic

_EVAL_MICRO_TOKENS = 4096
_EVAL_WEIGHTS_FRACTION = 0.7  # of a rank's memory; larger weights are sharded


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The fastest that fits, or else the fastest of those that need least."""
    return fastest_that_fits(work, machine) or min(
        _by_speed(work, machine), key=lambda layout: round(sum(estimate(work, layout, machine).values()))
    )


def fastest_that_fits(work: Workload, machine: Machine) -> Layout | None:
    """For the ordinary rows, and with what the longer ones need in `long_rows`."""
    _check_context_parallelism(work, machine)
    layouts = _by_speed(work.up_to(ordinary_row(work, machine)), machine)
    all_groups = [wider for layout in layouts for wider in _with_wider_expert_groups(work, layout, machine)]
    first = _first_that_fits(work, layouts, machine) or _first_that_fits(work, all_groups, machine)
    if first and machine.device == "cuda" and step_time(work, first, machine).is_network_bound:
        return _first_that_fits(work, _with_less_traffic(work, first, all_groups, machine), machine) or first
    return first


def can_fit(work: Workload, machine: Machine) -> bool:
    """Whether some layout fits both the device and the host."""
    layout = fastest_that_fits(work, machine)
    return layout is not None and host_memory(work, layout, machine).fits


def ordinary_row(work: Workload, machine: Machine) -> int:
    """The largest row that the layout's own keys are for: the median, or the largest that a fast micro-batch holds."""
    sizes = sorted(work.row_counts)
    counted = list(itertools.accumulate(work.row_counts[size] for size in sizes))
    median = sizes[bisect.bisect_left(counted, counted[-1] / 2)]
    short = [size for size in sizes if size <= _MIN_FAST_MICRO_TOKENS[machine.device]]
    return min(work.largest_row, max([median, *short]))


def _first_that_fits(work: Workload, layouts: list[Layout], machine: Machine) -> Layout | None:
    """One whose offloaded activations are too many for the host is the last resort."""
    ordinary, last_resort = ordinary_row(work, machine), None
    for candidate in layouts:
        if layout := with_long_rows(work, candidate, machine, ordinary, _long_row_keys(work, candidate, machine)):
            if not offloaded_activations(work, layout, machine) or host_memory(work, layout, machine).fits:
                return layout
            last_resort = last_resort or layout
    return last_resort


def _with_less_traffic(work: Workload, bound: Layout, layouts: list[Layout], machine: Machine) -> list[Layout]:
    """The layouts that would be faster than one that the network bounds, the fastest first.

    They differ in their groups, micro-batches and checkpointing: what else saves memory has costs that are not known.
    """
    enough = min(bound.micro_tokens, _fast_tokens(work, machine))

    def seconds(layout: Layout) -> float:
        """At worst, a micro-batch that is too small takes as long as one of enough tokens."""
        time = step_time(work, layout, machine)
        return max(time.network, time.compute * max(1, enough / layout.micro_tokens))

    def adds_nothing(layout: Layout) -> bool:
        keys = ("tile_tokens", "offload_activations", "context_parallel")
        return all(not getattr(layout, key) or getattr(layout, key) == getattr(bound, key) for key in keys)

    limit = seconds(bound) / _LEAST_SPEEDUP
    faster = [layout for layout in layouts if layout.has_groups and adds_nothing(layout) and seconds(layout) < limit]
    return sorted(faster, key=seconds)


def choose_evaluation_layout(work: Workload, machine: Machine) -> Layout:
    """With no optimizer to shard, all that matters is whether the weights fit one rank."""
    weights, wanted = work.stats.all.stored_bytes(machine.itemsize, machine.itemsize), work.recipe.layout
    is_sharded = machine.ranks > 1 and weights >= _EVAL_WEIGHTS_FRACTION * machine.memory
    (size,) = _open(wanted.micro_tokens, [_EVAL_MICRO_TOKENS])
    (tile,) = _open(wanted.tile_tokens, [EVALUATION_TILE_TOKENS])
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


def _by_speed(work: Workload, machine: Machine) -> list[Layout]:
    engines = [
        choice
        for layout in candidates(work.recipe, machine.ranks)
        for choice in shard_choices(layout, machine.ranks, machine.ranks_per_node)
    ]
    layouts = []
    for keys, sizes in itertools.product(_for_long_rows(work, machine), _micro_batch_sizes(work, machine)):
        for recompute, engine, size in itertools.product(_recomputes(work), engines, sizes):
            layout = replace(engine, micro_tokens=size, recompute=recompute, **keys)
            if layout.is_possible:
                layout = replace(layout, compile=_compiles(work, layout, machine))
                layouts.append(_with_expert_parallelism(work, layout, machine))
    # With offload, ZeRO-3 sends the gradients to the host in each micro-batch, which costs more than anything else.
    return sorted(layouts, key=lambda layout: layout.engine == "zero3")


def _recomputes(work: Workload) -> list[Any]:
    return _open(work.recipe.layout.recompute, [False, "selective", True] if work.kernels.packed else [False, True])


def _long_row_keys(work: Workload, layout: Layout, machine: Machine) -> Iterator[dict[str, Any]]:
    """What a single micro-batch may use in place of the layout's keys, the cheapest first."""
    tiles = [layout.tile_tokens] if layout.tile_tokens else _tile_sizes(work, machine, layout.context_parallel or 1)
    for offload, tile, recompute in itertools.product(_offloads(work, machine), tiles, _recomputes(work)):
        if recompute or not (offload or layout.recompute):
            yield {"recompute": recompute, "tile_tokens": tile, "offload_activations": offload}


def _offloads(work: Workload, machine: Machine) -> list[bool]:
    return _open(work.recipe.layout.offload_activations, [False, True] if machine.device == "cuda" else [False])


def _open(wanted: Any, choices: list[Any]) -> list[Any]:
    return choices if wanted == "auto" else [wanted]


def _for_long_rows(work: Workload, machine: Machine) -> list[dict[str, Any]]:
    """Nothing, and then what may be added when not even one row fits a rank, the cheapest first."""
    choices = [
        {"offload_activations": offload, "tile_tokens": tile, "context_parallel": ranks}
        for ranks in _context_sizes(work, machine)
        for offload, tile in itertools.product(_offloads(work, machine), _tile_sizes(work, machine, ranks or 1))
    ]

    def cost(keys: dict[str, Any]) -> tuple[int, ...]:
        """Context parallelism comes last, unless it takes ranks that have no row: then the more the better."""
        ranks = keys["context_parallel"] or 1
        takes_busy_ranks = ranks > 1 and ranks * work.mean_batch > machine.ranks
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
    choices = [None, tile] if tile < row else [None]
    return _open(work.recipe.layout.tile_tokens, choices) if work.kernels.tileable else [None]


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
        most = min(most, math.ceil(work.largest_batch / machine.ranks) * work.largest_row)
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


def _expert_group_sizes(work: Workload, layout: Layout, machine: Machine) -> list[int]:
    """Those that are open to `auto`, ascending: the largest within a node of GPUs, and its multiples."""
    recipe = work.recipe
    is_open = recipe.layout.expert_parallel is None and recipe.layout.engine == "auto" and machine.device == "cuda"
    most = math.gcd(work.stats.experts, layout.shard_ranks or machine.ranks)
    step = math.gcd(most, machine.ranks_per_node)
    sizes = [size for size in range(step, most + 1, step) if most % size == 0 and work.stats.can_divide_experts(size)]
    return sizes if is_open and work.kernels.has("experts") and layout.has_groups else []


def _with_expert_parallelism(work: Workload, layout: Layout, machine: Machine) -> Layout:
    """Adds it within a node, where sending tokens costs less than gathering the experts' weights."""
    sizes = [size for size in _expert_group_sizes(work, layout, machine)[:1] if size > 1]
    options = [layout, *(replace(layout, expert_parallel=size) for size in sizes)]
    return min(options, key=lambda option: traffic(work, option, machine).sent) if sizes else layout


def _with_wider_expert_groups(work: Workload, layout: Layout, machine: Machine) -> list[Layout]:
    """The layout, and then with each larger size of expert group, which may span nodes."""
    sizes = [size for size in _expert_group_sizes(work, layout, machine) if size > (layout.expert_parallel or 1)]
    return [layout, *(replace(layout, expert_parallel=size) for size in sizes)]
