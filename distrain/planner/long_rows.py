"""Gives the rows that are longer than the ordinary ones what they need, and leaves the others' layout as it is."""

import bisect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from distrain.engines.layout import Layout, LongRows
from distrain.planner.peak_memory import Machine, Workload, fits


def with_long_rows(
    work: Workload, layout: Layout, machine: Machine, ordinary: int, choices: Iterable[dict[str, Any]]
) -> Layout | None:
    """`layout`, if it fits rows of `ordinary` tokens, with the first of `choices` that fits for each longer row.

    None if some row fits with none of them.
    """
    if fits(work, layout, machine):
        return layout
    if not fits(work.up_to(ordinary), layout, machine):
        return None
    sizes = [ordinary, *work.sizes_above(ordinary)]
    served = max(1, _how_many_fit(work, layout, machine, sizes))
    for keys in choices:
        if served == len(sizes):
            break
        extended = replace(layout, long_rows=(*layout.long_rows, LongRows(sizes[served - 1], **keys)))
        if more := _how_many_fit(work, extended, machine, sizes[served:]):
            layout, served = extended, served + more
    return layout if served == len(sizes) and fits(work, layout, machine) else None


def with_unplanned_rows(work: Workload, layout: Layout) -> Layout:
    """For a run that may be given longer rows than any that it knows of. Those get checkpointing and tiles."""
    above = max(work.largest_row, layout.micro_tokens * (layout.context_parallel or 1))
    wanted, longest = work.recipe.layout, layout.for_row(above)
    recompute = bool(work.stats.layers) if wanted.recompute == "auto" else longest.recompute
    tile = longest.tile_tokens or (above if wanted.tile_tokens == "auto" and work.kernels.tileable else None)
    if (recompute, tile) == (longest.recompute, longest.tile_tokens):
        return layout
    return replace(layout, long_rows=(*layout.long_rows, LongRows(above, recompute, tile, longest.offload_activations)))


def _how_many_fit(work: Workload, layout: Layout, machine: Machine, sizes: list[int]) -> int:
    """Of ascending row sizes. The ends come first, as each new size may need a measurement."""

    def is_too_large(size: int) -> bool:
        return not fits(work.up_to(size), layout, machine)

    if is_too_large(sizes[0]):
        return 0
    return bisect.bisect_left(sizes, True, key=is_too_large) if is_too_large(sizes[-1]) else len(sizes)
