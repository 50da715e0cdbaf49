"""Attention over packed sequences, which do not attend to each other.

It goes in through the attention registry of transformers. Each call takes the fastest kernel that can serve it, or else
the portable code.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch.nn import attention as torch_attention
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from distrain.kernels import portable_attention
from distrain.kernels.base import Unsupported
from distrain.kernels.context_parallel import attend_across
from distrain.kernels.experts import compute_dtype
from distrain.kernels.packed_sequences import PACKED, PackedSequences

VARLEN_OPERATORS = torch.ops.torch_attn  # the forward and the backward behind `varlen_attn`
# Before it had this option, torch handed grouped heads to the kernel as they came.
_GQA_OPTION = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

# Keywords that layers hand to attention, but that change nothing beside the mask.
_INERT = {"position_ids", "sliding_window", "use_cache", "cache_position", "position_embeddings", "is_causal"}


class AttentionCall(NamedTuple):
    """What one kind of layer asks of attention."""

    shapes: tuple[torch.Size, ...]  # of a token's query, key and value
    window: int | None
    dropout: float
    has_sinks: bool
    softcap: float | None

    @property
    def width(self) -> int:
        return _padded_width(self.shapes[0][-1], self.shapes[2][-1])

    @property
    def is_grouped(self) -> bool:
        return self.shapes[0] != self.shapes[1]


def use_flash_implementation(name: str | None) -> None:
    """Puts "FA3" behind `varlen_attn` for the whole process, or else torch's own FlashAttention-2."""
    if name is not None and name != torch_attention.current_flash_attention_impl():
        torch_attention.activate_flash_attention_impl(name)
    elif name is None and torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()


def _attend(
    module: Any,
    query_BHLd: torch.Tensor,
    key_BHLd: torch.Tensor,
    value_BHLd: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # the sinks
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    sequences, dtype = attention_mask, compute_dtype(value_BHLd)
    _refuse_unsupported(sequences, extras)
    query, key, value = (t.transpose(1, 2).flatten(0, 1).to(dtype) for t in (query_BHLd, key_BHLd, value_BHLd))
    if len(key) != len(query):
        raise Unsupported("its attention has other keys than its tokens'")
    if sequences.calls is not None:
        shapes = (query.shape[1:], key.shape[1:], value.shape[1:])
        sequences.calls.add(AttentionCall(shapes, sequences.window, dropout, s_aux is not None, softcap))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    run = functools.partial(attend, sequences=sequences, scale=scale, dropout=dropout, softcap=softcap)
    if sequences.context:
        output_THd = attend_across(sequences.context, run, query, key, value, s_aux)
    elif shared := sequences.shared_prefixes:  # whole documents, so that every kernel, window and sink works
        output_THd = shared.once(run(shared.repeated(query), shared.repeated(key), shared.repeated(value), s_aux))
    else:
        output_THd = run(query, key, value, s_aux)
    return output_THd.unflatten(0, (len(query_BHLd), -1)), None


def _refuse_unsupported(sequences: Any, extras: dict[str, Any]) -> None:
    if not isinstance(sequences, PackedSequences) or sequences.window == 0:
        raise Unsupported("its attention mask is neither causal, a sliding window nor chunked")
    for name, value in extras.items():
        if name not in _INERT and isinstance(value, torch.Tensor | float):
            raise Unsupported(f"its attention takes {name}")


def _padded_width(query_width: int, value_width: int) -> int:
    """Flash kernels want one width, a multiple of 8, for queries, keys and values. Zeros change no score."""
    return (max(query_width, value_width) + 7) // 8 * 8


def attend(
    query_THd: torch.Tensor,
    key_THd: torch.Tensor,
    value_THd: torch.Tensor,
    sinks_H: torch.Tensor | None = None,  # for each head, a score that joins the softmax and has no value
    *,
    sequences: PackedSequences,
    scale: float,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    value_width = value_THd.shape[-1]
    width = _padded_width(query_THd.shape[-1], value_width)
    padded = [
        t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in (query_THd, key_THd, value_THd)
    ]
    if softcap and sequences.softcap_kernel and sinks_H is None and not dropout:
        bounds = (sequences.cu_seqlens, sequences.cu_seqlens, sequences.max_seqlen, sequences.max_seqlen)
        options = {"softmax_scale": scale, "causal": True, "window_size": _window_size(sequences), "softcap": softcap}
        output_THd = sequences.softcap_kernel(*padded, *bounds, **options)
    elif sequences.use_kernel and width not in sequences.too_wide and not dropout and not softcap:
        output_THd = _fused(*padded, sinks_H=sinks_H, sequences=sequences, scale=scale)
    else:
        output_THd = portable_attention.attend(padded, sinks_H, sequences, scale, dropout, softcap)
    return output_THd if value_width == width else output_THd[..., :value_width].contiguous()


def _window_size(sequences: PackedSequences) -> tuple[int, int]:
    return sequences.window - 1 if sequences.window else -1, 0


def _fused(
    *inputs_THd: torch.Tensor, sinks_H: torch.Tensor | None, sequences: PackedSequences, scale: float
) -> torch.Tensor:
    query, key, value = inputs_THd
    if sequences.repeats_kv and query.shape[1] != key.shape[1]:
        key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for t in (key, value))
    cu_seqlens, max_seqlen, is_grouped = sequences.cu_seqlens, sequences.max_seqlen, query.shape[1] != key.shape[1]
    if sinks_H is not None:
        return _VarlenWithSinks.apply(
            query, key, value, sinks_H.float(), cu_seqlens, max_seqlen, scale, _window_size(sequences)[0]
        )
    if sequences.fa4_kernel:
        return _flash_attention_4(query, key, value, sequences, scale)
    if sequences.is_dense and not sequences.window:
        query, key, value = (t.unflatten(0, (len(cu_seqlens) - 1, -1)).transpose(1, 2) for t in (query, key, value))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output_BHLd = F.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=scale, enable_gqa=bool(is_grouped)
            )
        return output_BHLd.transpose(1, 2).reshape_as(inputs_THd[0])
    options: dict[str, Any] = {"scale": scale, "window_size": _window_size(sequences)}
    options |= _GQA_OPTION if is_grouped else {}
    return varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)  # type: ignore[return-value]


@torch.compiler.disable  # the package compiles its own kernels, in Python that cannot be traced
def _flash_attention_4(query: Any, key: Any, value: Any, sequences: Any, scale: float) -> torch.Tensor:
    """By the package's public function. torch's own hook calls a private one, whose results change between releases."""
    output_THd, *_ = sequences.fa4_kernel(
        *(query, key, value),
        cu_seqlens_q=sequences.cu_seqlens,
        cu_seqlens_k=sequences.cu_seqlens,
        max_seqlen_q=sequences.max_seqlen,
        max_seqlen_k=sequences.max_seqlen,
        softmax_scale=scale,
        causal=True,
        window_size=(sequences.window - 1, 0) if sequences.window else (None, None),
    )
    return output_THd


class _VarlenWithSinks(torch.autograd.Function):
    """A sink only enlarges the softmax's denominator. Given that and the shrunk output, the stock backward is exact.

    Rescaling the output of `varlen_attn` would not do, as it drops the gradient of its log-sum-exp.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, sinks_H: Any, cu_seqlens: Any, longest: int, scale: float, left: int
    ) -> torch.Tensor:
        ctx.bounds, ctx.scale, ctx.window = (longest, longest, left < 0), scale, [left, 0]
        options = _GQA_OPTION if query.shape[1] != key.shape[1] else {}
        output_THd, without_HT, random_state = VARLEN_OPERATORS._varlen_attn(
            query, key, value, cu_seqlens, cu_seqlens, *ctx.bounds, scale, ctx.window, **options
        )
        logsumexp_HT = torch.logaddexp(without_HT, sinks_H[:, None]).contiguous()
        output_THd = (output_THd * (without_HT - logsumexp_HT).exp().T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, output_THd, logsumexp_HT, cu_seqlens, random_state, sinks_H)
        return output_THd

    @staticmethod
    def backward(ctx: Any, gradient_THd: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *inputs, output_THd, logsumexp_HT, cu_seqlens, random_state, sinks_H = ctx.saved_tensors
        rest = (cu_seqlens, cu_seqlens, *ctx.bounds, random_state, ctx.scale, ctx.window)
        gradients = VARLEN_OPERATORS._varlen_attn_backward(
            gradient_THd.contiguous(), *inputs, output_THd, logsumexp_HT, *rest
        )
        change_HT = (gradient_THd.float() * output_THd).sum(2).T
        return *gradients, -((sinks_H[:, None] - logsumexp_HT).exp() * change_HT).sum(1), None, None, None, None


AttentionInterface.register(PACKED, _attend)
