"""Where the sequences of a packed micro-batch lie, and what each token may see.

It goes in through the mask registry of transformers. What reaches a layer as its mask is a `PackedSequences`, so each
layer gets the window or the chunks that the architecture itself would have masked it with.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface

from distrain.data.micro_batch import send
from distrain.data.shared_prefixes import SharedPrefixes
from distrain.kernels.base import Unsupported
from distrain.runtime.parallel import ContextGroup

PACKED = "distrain_packed"
_MOST_PADDING = 0.04  # in one group, as a share of the micro-batch. Evenly spread lengths then make five groups


@dataclass(frozen=True)
class PackedSequences:
    """The boundaries of the sequences in a packed micro-batch. It takes the place of an attention mask."""

    cu_seqlens: torch.Tensor
    lengths: tuple[int, ...]
    max_seqlen: int  # a bound that is the same for all batches, so that compiled layers stay as they are
    use_kernel: bool
    repeats_kv: bool = True  # for a kernel that does not take fewer key and value heads than query heads
    is_dense: bool = False  # the lengths are equal, and cuDNN takes them as a batch
    window: int | None = None  # how many tokens a token sees, itself included; 0 for a pattern that is not known
    chunk: int | None = None  # of chunked attention. `lengths` are then those of the chunks
    too_wide: tuple[int, ...] = ()  # head widths for which the kernel failed its check
    softcap_kernel: Callable[..., torch.Tensor] | None = None
    fa4_kernel: Callable[..., Any] | None = None
    shared_prefixes: SharedPrefixes | None = None  # with them, the layers see fewer tokens than `lengths` add up to
    context: ContextGroup | None = None  # the ranks that each have a share of these sequences' tokens
    calls: set[Any] | None = None  # collects each `AttentionCall`, for the kernel's check

    ndim = 4  # with `shape`, what transformers asks of a mask that a wrapper hands on to its text model

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1, sum(self.lengths), sum(self.lengths)

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Some models slice their mask to the tokens that need logits, which in training are all of them."""
        if any(part.start or part.stop is not None for part in index):
            raise Unsupported("it cuts its attention mask")
        return self

    def of_lengths(self, lengths: Sequence[int]) -> Self:
        """The same pattern over other documents. Each chunk of chunked attention is a sequence of its own."""
        if size := self.chunk:
            lengths = [min(size, length - start) for length in lengths for start in range(0, length, size)]
        cu_seqlens = send(np.cumsum([0, *lengths], dtype=np.int32), self.cu_seqlens.device)
        return replace(self, cu_seqlens=cu_seqlens, lengths=tuple(lengths), is_dense=False)

    def as_tensor(self, length: int) -> torch.Tensor:
        """Which keys each query of one document sees."""
        if self.window == 0:
            raise Unsupported("its attention mask is neither causal, a sliding window nor chunked")
        places = torch.arange(length, device=self.cu_seqlens.device)
        return is_seen(places[:, None], places, self.window, self.chunk)

    @functools.cached_property
    def groups(self) -> "LengthGroups":
        return LengthGroups(self.lengths, self.cu_seqlens.device)


def is_seen(queries: torch.Tensor, keys: torch.Tensor, window: Any = None, chunk: Any = None) -> torch.Tensor:
    seen = keys <= queries if window is None else (keys <= queries) & (keys > queries - window)
    return seen if chunk is None else seen & (keys // chunk == queries // chunk)


class LengthGroups:
    """Sequences of similar length as batches, for causal code that knows nothing of packing.

    Each is padded on the right, with its last token, which no earlier one sees.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        groups: list[list[int]] = []
        starts, padding = np.cumsum([0, *lengths]), 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            padding += lengths[groups[-1][0]] - lengths[index] if groups else 0
            if not groups or padding > _MOST_PADDING * starts[-1]:
                groups, padding = [*groups, []], 0
            groups[-1].append(index)
        self.shapes = [(len(group), lengths[group[0]]) for group in groups]
        self._sources = self._places_T = None
        if len(set(lengths)) > 1:
            lines = [
                starts[i] + np.arange(lengths[group[0]]).clip(max=lengths[i] - 1) for group in groups for i in group
            ]
            sources = np.concatenate(lines)
            self._sources, self._places_T = send(sources, device), send(np.unique(sources, True)[1], device)

    def split(self, values_TX: torch.Tensor) -> list[torch.Tensor]:
        """A tensor `_BLX` for each group."""
        padded = values_TX if self._sources is None else values_TX.index_select(0, self._sources)
        parts = padded.split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts_BLX: Sequence[torch.Tensor]) -> torch.Tensor:
        if self._places_T is None:
            return parts_BLX[0].flatten(0, 1)
        return torch.cat([part.flatten(0, 1) for part in parts_BLX]).index_select(0, self._places_T)


_forward: ContextVar[tuple[PackedSequences, list[dict[str, int]], Iterator[int]]] = ContextVar("forward")


@contextmanager
def attending_within(sequences: PackedSequences, patterns: list[dict[str, int]]) -> Iterator[None]:
    """For one forward pass. The first fills `patterns`, in the order of the model's masks, and so waits for a GPU."""
    token = _forward.set((sequences, patterns, itertools.count()))
    try:
        yield
    finally:
        _forward.reset(token)


def _describe_mask(*, mask_function: Callable[..., torch.Tensor], attention_mask: Any, **_: Any) -> PackedSequences:
    if isinstance(attention_mask, PackedSequences):
        return attention_mask
    sequences, patterns, numbers = _forward.get()
    if (number := next(numbers)) == len(patterns):
        patterns.append(_pattern_of(mask_function, sequences.max_seqlen, sequences.cu_seqlens.device))
    sequences = replace(sequences, **patterns[number])  # type: ignore[arg-type]
    return sequences.of_lengths(sequences.lengths) if sequences.chunk else sequences


@unset_fake_temporarily()  # it reads values, also while memory is measured on fake tensors
def _pattern_of(mask_function: Callable[..., torch.Tensor], max_seqlen: int, device: torch.device) -> dict[str, int]:
    window, chunk = probe_mask(mask_function, max_seqlen, device).tolist()
    return {} if window == max_seqlen else {"chunk": chunk} if chunk and not window else {"window": window}


class _PastTheLastToken(TorchFunctionMode):
    """A mask may look up what kind each token is, such as part of an image. The probe goes on with the last one's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            table, indices = args
            return table[tuple(index.clamp(max=size - 1) for index, size in zip(indices, table.shape, strict=False))]
        return func(*args, **(kwargs or {}))


def probe_mask(mask_function: Callable[..., torch.Tensor], max_seqlen: int, device: torch.device) -> torch.Tensor:
    """The size of the mask's sliding window and that of its chunks; 0 for what it is not.

    It runs on the model's device, as the function may hold tensors there. Chunked attention's does.
    """
    zero, keys = torch.zeros(1, dtype=torch.long, device=device), torch.arange(max_seqlen, device=device)
    with _PastTheLastToken():
        size = mask_function(zero, zero, keys, keys[0]).sum().clamp(min=1)  # how many tokens see the first
        queries = torch.stack([keys[0], size - 1, size.clamp(max=max_seqlen - 1), keys[max_seqlen // 2], keys[-1]])
        found = mask_function(zero, zero, queries[:, None], keys)
    as_window, as_chunks = is_seen(queries[:, None], keys, size), is_seen(queries[:, None], keys, None, size)
    return size * torch.stack([(found == as_window).all(), (found == as_chunks).all()])


AttentionMaskInterface.register(PACKED, _describe_mask)
