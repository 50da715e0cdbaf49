"""Operators that only CUDA has, or that take more there than on a CPU, in plain PyTorch with CUDA's refusals."""

import ctypes
import functools
import itertools
from typing import NamedTuple

import torch

_HALF = (torch.half, torch.bfloat16)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")
aten = torch.ops.aten


def _register(name, function):
    def without_autocast(*args, **options):
        with torch._C._DisableAutocast():
            return function(*args, **options)

    _library.impl(name, without_autocast, "CUDA")


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _read_on_device(offsets):
    """The values of an int32 tensor as a kernel reads them, with no host sync."""
    _require(offsets.is_cuda and offsets.dtype == torch.int32, "offsets must be int32, and on CUDA")
    _require(offsets.is_contiguous(), "offsets must be contiguous")
    return list((ctypes.c_int32 * len(offsets)).from_address(offsets.data_ptr()))


def _softmax(out_variant, tensor, dim, half_to_float):
    tensor = tensor.float() if half_to_float else tensor
    return out_variant(tensor, dim, False, out=tensor.new_empty(0))


def _softmax_backward(out_variant, out_name, gradient, output, dim, dtype):
    return out_variant(gradient, output, dim, gradient.dtype, **{out_name: gradient.new_empty(0)}).to(dtype)


def _histc(tensor, bins=100, min=0, max=0):
    _require(tensor.dtype not in _HALF, "histc is not implemented for half precision")
    return torch.histc(tensor.double(), bins, min, max, out=tensor.new_empty(0, dtype=torch.double)).to(tensor.dtype)


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """torch's loop over the groups, which checks strides as CUDA does. Only the bf16 kernel spares the host sync."""
    if offs is not None and left.dtype == torch.bfloat16:
        offs = torch.tensor(_read_on_device(offs), dtype=torch.int32, device="cpu")
    return aten._grouped_mm.default.redispatch(_CPU_KERNEL, left, right, offs, bias, out_dtype)


class _Sequence(NamedTuple):
    """One sequence of a call to variable-length attention, in fp32 and with the heads first."""

    rows: slice  # of the queries
    columns: slice  # of the keys and values
    scores: torch.Tensor  # scaled and masked
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor


def _check_flash_inputs(query, key, value, cu_q, dropout):
    _require(query.dtype in _HALF, "FlashAttention only support fp16 and bf16 data type")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(cu_q is not None and not dropout, "the emulator has only variable-length attention without dropout")
    _require(all(t.is_cuda for t in (query, key, value)), "FlashAttention's inputs must be on CUDA")
    _require(all(t.stride(-1) == 1 for t in (query, key, value)), "Input tensor must have contiguous last dimension")
    width = query.shape[-1]
    _require(width == key.shape[-1] == value.shape[-1], "query, key and value must have the same head dimension")
    _require(width <= 256 and width % 8 == 0, "FlashAttention takes head dimensions up to 256, in multiples of 8")


def _sequences(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, scale, left, right):
    _check_flash_inputs(query, key, value, cu_q, dropout)
    left, right = (-1 if side is None else side for side in (left, 0 if is_causal else right))
    for of_q, of_k in zip(*(itertools.pairwise(_read_on_device(cu)) for cu in (cu_q, cu_k)), strict=True):
        rows, columns = slice(*of_q), slice(*of_k)
        q = query[rows].float().transpose(0, 1)
        k, v = (t[columns].float().transpose(0, 1).repeat_interleave(len(q) // t.shape[1], 0) for t in (key, value))
        _require(q.shape[1] <= max_q and k.shape[1] <= max_k, "a sequence is longer than max_seqlen")
        places = torch.arange(k.shape[1], device=q.device)
        ahead = places - places[k.shape[1] - q.shape[1] :, None]
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        yield _Sequence(rows, columns, (q @ k.mT * scale).masked_fill(hidden, -torch.inf), q, k, v)


def _flash_forward(query, key, value, *settings, scale=None, window_size_left=None, window_size_right=None, **_):
    options = (*settings[:6], scale or query.shape[-1] ** -0.5, window_size_left, window_size_right)
    output = query.new_full(query.shape, torch.nan)  # tokens beyond cu_seqlens are never written
    logsumexp = query.new_zeros(query.shape[1], len(query), dtype=torch.float)
    for each in _sequences(query, key, value, *options):
        output[each.rows] = (each.scores.softmax(2) @ each.value).transpose(0, 1)
        logsumexp[:, each.rows] = each.scores.logsumexp(2)
    return output, logsumexp, query.new_zeros(2, dtype=torch.int64), query.new_empty(0), query.new_empty(0)


def _flash_backward(
    gradient, query, key, value, output, logsumexp, *rest, scale=None, window_size_left=None, window_size_right=None
):
    """From the given output and log-sum-exp, as in the real kernel. Attention sinks rely on that."""
    _require(logsumexp.dtype == torch.float and output.dtype == query.dtype, "out or softmax_lse has the wrong dtype")
    scale = scale or query.shape[-1] ** -0.5
    dq, dk, dv = (t.new_full(t.shape, torch.nan) for t in (query, key, value))
    for each in _sequences(query, key, value, *rest[:6], scale, window_size_left, window_size_right):
        do, o = (t[each.rows].float().transpose(0, 1) for t in (gradient, output))
        weights = (each.scores - logsumexp[:, each.rows, None]).exp()
        ds = weights * (do @ each.value.mT - (do * o).sum(2, keepdim=True)) * scale
        dq[each.rows] = (ds @ each.key).transpose(0, 1)
        for target, of_heads in ((dk, ds.mT @ each.query), (dv, weights.mT @ do)):
            target[each.columns] = of_heads.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


_register("record_stream", lambda tensor, stream: None)
_register("_softmax", functools.partial(_softmax, aten._softmax.out))
_register("_log_softmax", functools.partial(_softmax, aten._log_softmax.out))
_register("_softmax_backward_data", functools.partial(_softmax_backward, aten._softmax_backward_data.out, "grad_input"))
_register(
    "_log_softmax_backward_data", functools.partial(_softmax_backward, aten._log_softmax_backward_data.out, "out")
)
_register("histc", _histc)
_register("_grouped_mm", _grouped_mm)
_register("_flash_attention_forward", _flash_forward)
_register("_flash_attention_backward", _flash_backward)
