"""Attention over packed sequences, which do not attend to each other.

It goes in through the attention and mask registries of transformers. What reaches a layer as its mask is a
`PackedSequences`, so each layer gets the window that the architecture itself would have masked it with.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import attention as torch_attention
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from distrain.kernels.base import Unsupported
from distrain.kernels.experts import compute_dtype

PACKED = "distrain_packed"
DENSE_BACKEND = SDPBackend.CUDNN_ATTENTION
# Before it had this option, torch handed grouped heads to the kernel as they came.
_GQA_OPTION = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

# Keywords that layers hand to attention, but that change nothing beside the mask.
_INERT = {"position_ids", "sliding_window", "use_cache", "cache_position", "position_embeddings", "is_causal"}


@dataclass(frozen=True)
class PackedSequences:
    """The boundaries of the sequences in a packed micro-batch. It takes the place of an attention mask."""

    cu_seqlens: torch.Tensor
    lengths: tuple[int, ...]
    max_seqlen: int  # a bound that is the same for all batches, so that compiled layers stay as they are
    use_kernel: bool
    repeats_kv: bool = True  # for a kernel that does not take fewer key and value heads than query heads
    is_dense: bool = False  # the lengths are equal, and cuDNN takes them as a batch
    window: int | None = None  # how many tokens a token sees, itself included; 0 for a pattern that is no window
    calls: set[tuple[Any, ...]] | None = None  # collects the shapes of the calls, for the kernel's check

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedSequences":
        """Some models slice their mask to the tokens that need logits, which in training are all of them."""
        if any(part.start or part.stop is not None for part in index):
            raise Unsupported("it cuts its attention mask")
        return self


_forward: ContextVar[tuple[PackedSequences, list[int | None], Iterator[int]]] = ContextVar("forward")


@contextmanager
def attending_within(sequences: PackedSequences, windows: list[int | None]) -> Iterator[None]:
    """For one forward pass. The first fills `windows`, in the order of the model's masks, and so waits for a GPU."""
    token = _forward.set((sequences, windows, itertools.count()))
    try:
        yield
    finally:
        _forward.reset(token)


def _describe_mask(*, mask_function: Callable[..., torch.Tensor], **_: Any) -> PackedSequences:
    sequences, windows, numbers = _forward.get()
    if (number := next(numbers)) == len(windows):
        windows.append(_window_of(mask_function, sequences.max_seqlen, sequences.cu_seqlens.device))
    return replace(sequences, window=windows[number])


@unset_fake_temporarily()  # it reads values, also while memory is measured on fake tensors
def _window_of(mask_function: Callable[..., torch.Tensor], max_seqlen: int, device: torch.device) -> int | None:
    window = int(probe_window(mask_function, max_seqlen, device))
    return None if window == max_seqlen else window


def probe_window(mask_function: Callable[..., torch.Tensor], max_seqlen: int, device: torch.device) -> torch.Tensor:
    """How many tokens the last one sees, or 0 if the mask is no sliding window.

    It runs on the model's device, as the function may hold tensors there. Chunked attention's does.
    """
    zero, keys = torch.zeros(1, dtype=torch.long, device=device), torch.arange(max_seqlen, device=device)
    window = mask_function(zero, zero, keys[-1], keys).sum()
    queries = torch.stack([keys[0], window.clamp(max=max_seqlen - 1), keys[max_seqlen // 2], keys[-1]])[:, None]
    return window * (mask_function(zero, zero, queries, keys) == (keys <= queries) & (keys > queries - window)).all()


def use_flash_implementation(name: str | None) -> None:
    """Puts "FA3" or "FA4" behind `varlen_attn` for the whole process, or else torch's own FlashAttention-2."""
    if name is not None and name != torch_attention.current_flash_attention_impl():
        torch_attention.activate_flash_attention_impl(name)
    elif name is None and torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()


def _attend(
    module: Any,
    query_BHTd: torch.Tensor,
    key_BHTd: torch.Tensor,
    value_BHTd: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    sequences = attention_mask
    _refuse_unsupported(sequences, extras)
    dtype = compute_dtype(value_BHTd)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query_BHTd, key_BHTd, value_BHTd))
    if sequences.calls is not None:
        sequences.calls.add((query.shape[1:], key.shape[1:], value.shape[1:], sequences.window, dropout))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(query, key, value, sequences, scale, dropout)[None], None


def _refuse_unsupported(sequences: Any, extras: dict[str, Any]) -> None:
    if not isinstance(sequences, PackedSequences) or sequences.window == 0:
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    for name, value in extras.items():
        if name not in _INERT and isinstance(value, torch.Tensor | float):
            raise Unsupported(f"its attention takes {name}")


def attend(
    query_THd: torch.Tensor,
    key_THd: torch.Tensor,
    value_THd: torch.Tensor,
    sequences: PackedSequences,
    scale: float,
    dropout: float = 0.0,
) -> torch.Tensor:
    # Flash kernels want one width, a multiple of 8, for all three. Zeros change no score.
    value_width = value_THd.shape[-1]
    width = (max(query_THd.shape[-1], value_width) + 7) // 8 * 8
    padded = [
        t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in (query_THd, key_THd, value_THd)
    ]
    if sequences.use_kernel and not dropout:
        output_THd = _fused(*padded, sequences=sequences, scale=scale)
    else:
        output_THd = _sdpa_per_sequence(*padded, sequences=sequences, scale=scale, dropout=dropout)
    return output_THd if value_width == width else output_THd[..., :value_width].contiguous()


def _fused(*inputs_THd: torch.Tensor, sequences: PackedSequences, scale: float) -> torch.Tensor:
    query, key, value = inputs_THd
    if sequences.repeats_kv and query.shape[1] != key.shape[1]:
        key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for t in (key, value))
    cu_seqlens, max_seqlen, is_grouped = sequences.cu_seqlens, sequences.max_seqlen, query.shape[1] != key.shape[1]
    if sequences.is_dense and not sequences.window:
        query, key, value = (t.unflatten(0, (len(cu_seqlens) - 1, -1)).transpose(1, 2) for t in (query, key, value))
        with sdpa_kernel(DENSE_BACKEND):
            output_BHLd = F.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=scale, enable_gqa=bool(is_grouped)
            )
        return output_BHLd.transpose(1, 2).reshape_as(inputs_THd[0])
    options: dict[str, Any] = {"scale": scale, "window_size": (sequences.window - 1 if sequences.window else -1, 0)}
    options |= _GQA_OPTION if is_grouped else {}
    return varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)  # type: ignore[return-value]


@torch.compiler.disable  # or it would be compiled anew for each set of lengths
def _sdpa_per_sequence(
    *inputs_THd: torch.Tensor, sequences: PackedSequences, scale: float, dropout: float
) -> torch.Tensor:
    lengths = sequences.lengths
    if len(set(lengths)) == 1:
        groups: Any = [[tensor.unflatten(0, (len(lengths), lengths[0])) for tensor in inputs_THd]]
    else:
        groups = zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs_THd), strict=True)
    outputs = [_causal(*group, window=sequences.window, scale=scale, dropout=dropout) for group in groups]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _causal(*inputs_BLHd: torch.Tensor, window: int | None, scale: float, dropout: float) -> torch.Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs_BLHd)
    length, mask = query.shape[2], None
    if window and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if query.is_cuda:  # there, grouped heads would rule out the kernel that takes fp32, masks and dropout
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    output_BHLd = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output_BHLd.transpose(1, 2).flatten(0, 1)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _describe_mask)
