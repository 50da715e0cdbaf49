"""Lets rows join and leave a transformers cache, and lets its keys and values grow in place.

Rows are aligned on the right, as in a left-padded batch, so the model's own masks, windows and chunks apply. Recurrent
state has no length, so it never sees that padding.
"""

from abc import ABC
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map
from transformers import DynamicCache

from distrain.kernels.base import Unsupported
from distrain.kernels.experts import compute_dtype
from distrain.modules.in_place import extend

SPARE_COLUMNS = 64  # the tokens that a buffer has room for before it is made anew

_JOINABLE_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_STATES = ("conv_states", "recurrent_states")


@dataclass(frozen=True)
class CacheRows:
    """Some rows of a cache."""

    cache: Any
    index_B: torch.Tensor | None  # a row may be taken more than once; None for all


def join(parts: Sequence[CacheRows], width: int) -> Any:
    """One cache with the parts' rows, of which the longest has `width` tokens. It uses up the parts."""
    for part in parts:
        if (
            type(part.cache) is not DynamicCache
            or {type(each).__name__ for each in part.cache.layers} - _JOINABLE_LAYERS
        ):
            raise Unsupported("its cache is of a kind that rows cannot join")
    indices = [part.index_B for part in parts]
    for layers in zip(*(part.cache.layers for part in parts), strict=True):
        first = layers[0]
        for name in _STATES:
            if hasattr(first, name):
                states = [getattr(layer, name) for layer in layers]
                setattr(first, name, tree_map(lambda *each: _joined_state(each, indices), *states))
        if _has_keys(first):
            if not isinstance(first, _InPlace):
                extend(first, _InPlace)
            first.hold(layers, indices, width)
        for layer in layers[1:]:
            vars(layer).clear()  # so that there is never more than one layer twice
    return parts[0].cache


def keep_rows(cache: Any, order_B: torch.Tensor, holes: torch.Tensor, width: int) -> None:
    """Of a joined cache. `holes` are the places at which `order_B` has another row than is there now."""
    movers = order_B[holes]
    for layer in cache.layers:
        for name in _STATES:
            if hasattr(layer, name):
                setattr(layer, name, tree_map(lambda state: _joined_state([state], [order_B]), getattr(layer, name)))
        if isinstance(layer, _InPlace):
            layer.keep(len(order_B), holes, movers, width)


def has_keys(cache: Any) -> bool:
    """Whether any layer attends, and so needs a mask."""
    return any(map(_has_keys, getattr(cache, "layers", ()))) or not hasattr(cache, "layers")


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def _joined_state(states: Sequence[Any], indices: Sequence[torch.Tensor | None]) -> Any:
    return None if states[0] is None else torch.cat(list(map(_rows, states, indices)))


def _rows(values: torch.Tensor, index_B: torch.Tensor | None) -> torch.Tensor:
    return values if index_B is None else values.index_select(0, index_B)


class _InPlace(ABC):  # as the layers are, or Python would not change their class
    """A cache layer whose keys and values are views of buffers. The stock one copies all of them for each token."""

    keys: torch.Tensor
    values: torch.Tensor
    cumulative_length: int  # the longest row's tokens, also those that a sliding window has dropped

    def hold(self, layers: Sequence[Any], indices: Sequence[torch.Tensor | None], width: int) -> None:
        """Moves these rows of these layers into new buffers."""
        self._end = self._visible(width)
        self._buffers = [self._buffer([getattr(each, name) for each in layers], indices) for name in ("keys", "values")]
        self._show(width)

    def _buffer(self, parts_BHLd: Sequence[torch.Tensor], indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """In the dtype that attention computes in, or autocast would cast it for each token."""
        counts = [len(part if index is None else index) for part, index in zip(parts_BHLd, indices, strict=True)]
        _, heads, _, head_width = parts_BHLd[0].shape
        shape = (sum(counts), heads, self._end + SPARE_COLUMNS, head_width)
        buffer = parts_BHLd[0].new_zeros(shape, dtype=compute_dtype(parts_BHLd[0]))
        for place, part, index in zip(buffer.split(counts), parts_BHLd, indices, strict=True):
            kept = part[:, :, -self._end :]
            place[:, :, self._end - kept.shape[2] : self._end] = _rows(kept, index)
        return buffer

    def keep(self, rows: int, holes: torch.Tensor, movers: torch.Tensor, width: int) -> None:
        if len(holes):
            for values_BHLd in (self.keys, self.values):
                values_BHLd.index_copy_(0, holes, values_BHLd.index_select(0, movers))
        self._buffers = [buffer[:rows] for buffer in self._buffers]
        self._show(width)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self._end == self._buffers[0].shape[2]:
            self.hold([self], [None], self.cumulative_length)
        self._buffers[0].narrow(2, self._end, 1).copy_(keys)
        self._buffers[1].narrow(2, self._end, 1).copy_(values)
        self._end += 1
        self._show(self.cumulative_length + 1)
        return self.keys, self.values

    def _visible(self, width: int) -> int:
        return min(width, getattr(self, "sliding_window", width))

    def _show(self, width: int) -> None:
        self.cumulative_length, visible = width, self._visible(width)
        self.keys, self.values = (buffer.narrow(2, self._end - visible, visible) for buffer in self._buffers)


@dataclass(frozen=True)
class CacheSize:
    """The numbers that a cache holds for one row."""

    per_token: tuple[tuple[int, int | None], ...] = ()  # each tensor's that grows, with its sliding window
    state: int = 0

    @classmethod
    def of(cls, cache: Any, width: int) -> "CacheSize":
        """Measured on a stock cache with one row of `width` tokens. No other dimension may have that size."""
        per_token, state = [], 0
        for layer, name, tensor in _tensors(cache):
            if name in ("keys", "values") or width in tensor.shape:
                tokens = tensor.shape[-2] if name in ("keys", "values") else width
                window = getattr(layer, "sliding_window", None) if name in ("keys", "values") else None
                per_token.append((tensor.numel() // tokens, window))
            else:
                state += tensor.numel()
        return cls(tuple(per_token), state)

    def bytes_of_row(self, tokens: int, itemsize: int) -> int:
        """Recurrent state is counted in fp32."""
        columns = sum(size * (min(tokens, window or tokens) + SPARE_COLUMNS) for size, window in self.per_token)
        return itemsize * columns + torch.float32.itemsize * self.state


def _tensors(cache: Any) -> Iterator[tuple[Any, str, torch.Tensor]]:
    for holder in [cache, *getattr(cache, "layers", ())]:
        for name, value in vars(holder).items():
            yield from (
                (holder, name, each) for each in tree_leaves(value) if torch.is_tensor(each) and each.numel() > 1
            )
