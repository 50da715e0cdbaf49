"""Reading weights under a sharded engine: each rank reads only its own part of a tensor from disk."""

import math

import torch
import torch.distributed as dist

from distrain.models.lazy_model import LazyModel
from distrain.runtime.world import World


def read_elements(lazy_model: LazyModel, name: str, start: int, stop: int) -> torch.Tensor:
    """A range of the flattened tensor, in its stored dtype."""
    if not lazy_model.shapes[name]:
        return lazy_model.value(name).view(1)[start:stop]
    width = math.prod(lazy_model.shapes[name][1:])
    first = start // width
    rows = lazy_model.rows(name, first, math.ceil(stop / width))
    return rows.flatten()[start - first * width : stop - first * width]


def read_own_part(lazy_model: LazyModel, name: str, world: World) -> torch.Tensor:
    """One of equal ranges of the flattened tensor, as ZeRO-3 partitions it. The last ones may be short or empty."""
    elements = lazy_model.shapes[name].numel()
    size = math.ceil(elements / world.size)
    start, stop = min(elements, world.rank * size), min(elements, (world.rank + 1) * size)
    return read_elements(lazy_model, name, start, stop) if start < stop else torch.empty(0)


def gather_parts(own: torch.Tensor, shape: torch.Size, dtype: torch.dtype, world: World) -> torch.Tensor:
    """The whole tensor on the device, from every rank's `read_own_part`. The network is faster than a shared disk."""
    padded = torch.zeros(math.ceil(shape.numel() / world.size), dtype=dtype, device=world.device)
    padded[: len(own)] = own.to(world.device)
    whole = padded.new_empty(world.size * len(padded))
    dist.all_gather(list(whole.chunk(world.size)), padded)
    return whole[: shape.numel()].view(shape)
