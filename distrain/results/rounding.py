"""Rounds trained weights to half precision without losing a small update.

A weight that began on the half-precision grid, and moved by less than half a step, has its old value as the nearest.
Stochastic rounding keeps such an update on average, at up to twice the squared error, so it is used only there.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from distrain.runtime.seeds import derive

_MOST_BIAS = 0.05  # the share of a tensor's update that rounding to nearest may lose, or add
_CHUNK = 2**20  # elements at a time, so that the temporary tensors stay small


class TensorToSave(NamedTuple):
    """A tensor, with the name and the dtype that it is to be saved under."""

    name: str
    value: torch.Tensor
    dtype: torch.dtype
    first_name: str  # the same for tied tensors, which must be rounded alike


StartOf = Callable[[TensorToSave], torch.Tensor | None]  # a tensor's value before training; None if that is unknown


def rounded(tensors: Iterable[TensorToSave], start_of: StartOf, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in its dtype, the vectors last.

    Norms lie near 1, where the grid is coarse, so even a large update of the model is small for them. They are rounded
    to nearest whenever all the trained matrices are.
    """
    vectors, verdicts = [], set()
    for tensor in tensors:
        if tensor.value.ndim < 2:
            vectors.append(tensor)
            continue
        verdicts.add(is_biased := _nearest_is_biased(tensor, start_of))
        yield tensor.name, _stochastic(tensor, seed) if is_biased else tensor.value.to(tensor.dtype)
    update_is_large = verdicts - {None} == {False}
    for tensor in vectors:
        is_biased = not update_is_large and _nearest_is_biased(tensor, start_of)
        yield tensor.name, _stochastic(tensor, seed) if is_biased else tensor.value.to(tensor.dtype)


def safe_to_cast(tensor: TensorToSave, start_of: StartOf, seed: int) -> torch.Tensor:
    """Its value, already rounded if a cast to its dtype would lose its update."""
    return _stochastic(tensor, seed) if _nearest_is_biased(tensor, start_of) else tensor.value


def _nearest_is_biased(tensor: TensorToSave, start_of: StartOf) -> bool | None:
    """Whether the rounded update, projected on the exact one, falls short of it. None if there is no update."""
    value, dtype = tensor.value, tensor.dtype
    if dtype in (value.dtype, torch.float32) or all(torch.equal(c, c.to(dtype).to(c.dtype)) for c in _chunks(value)):
        return None
    start = start_of(tensor)
    if start is None:
        return True
    kept = whole = 0.0
    value = value[: len(start)] if value.ndim else value  # the rows of new tokens have no start
    for after, before in zip(_chunks(value), _chunks(start), strict=True):
        update = after.float() - before.float()
        kept += torch.dot(after.to(dtype).float() - before.to(dtype).float(), update).item()
        whole += torch.dot(update, update).item()
    return abs(kept - whole) > _MOST_BIAS * whole if whole else None


def _stochastic(tensor: TensorToSave, seed: int) -> torch.Tensor:
    """Each value goes to one of its two neighbours, with the odds that make it their mean."""
    generator = torch.Generator().manual_seed(derive(seed, "rounding", tensor.first_name))
    result = tensor.value.to(tensor.dtype).contiguous()
    for exact, near in zip(_chunks(tensor.value), _chunks(result), strict=True):
        error = exact.float() - near.float()
        far = near.nextafter(torch.full_like(near, torch.inf).copysign(error).to(near.dtype))
        odds = error / (far.float() - near.float())
        near.copy_(far.where(torch.rand(len(near), generator=generator) < odds, near))
    return result


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.reshape(-1).split(_CHUNK)
