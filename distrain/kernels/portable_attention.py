"""Packed attention in plain PyTorch: for a CPU, for what no kernel takes, and as the reference for the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from distrain.kernels.packed_sequences import PackedSequences, is_seen

SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}  # few enough for a CPU's cache; many enough to keep a GPU busy
_FEWEST_QUERIES = 64


@torch.compiler.disable  # or it would be compiled anew for each set of lengths
def attend(
    inputs_THd: Sequence[torch.Tensor],
    sinks_H: torch.Tensor | None,
    sequences: PackedSequences,
    scale: float,
    dropout: float,
    softcap: float | None,
) -> torch.Tensor:
    lengths = sequences.lengths
    if sinks_H is not None or softcap:  # SDPA has neither
        block = functools.partial(_block, window=sequences.window, scale=scale, dropout=dropout, softcap=softcap)
        groups = zip(*map(sequences.groups.split, inputs_THd), strict=True)
        return sequences.groups.join([_in_blocks(block, group, sinks_H, sequences.window) for group in groups])
    if len(set(lengths)) == 1:
        documents: Any = [[tensor.unflatten(0, (len(lengths), lengths[0])) for tensor in inputs_THd]]
    else:
        documents = zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs_THd), strict=True)
    outputs = [_sdpa(*document, sequences=sequences, scale=scale, dropout=dropout) for document in documents]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _sdpa(*inputs_BLHd: torch.Tensor, sequences: PackedSequences, scale: float, dropout: float) -> torch.Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs_BLHd)
    length = query.shape[2]
    mask = sequences.as_tensor(length) if sequences.window and sequences.window < length else None
    if query.is_cuda:  # there, grouped heads would rule out the kernel that takes fp32, masks and dropout
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    output_BHLd = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output_BHLd.transpose(1, 2).flatten(0, 1)


def _in_blocks(block: Any, inputs_BLHd: Sequence[torch.Tensor], sinks_H: Any, window: int | None) -> torch.Tensor:
    """A block of queries at a time, and again in backward, so that no length-squared tensor is kept."""
    query_BLHd, key, value = inputs_BLHd
    rows, length, heads, _ = query_BLHd.shape
    scores = SCORES_AT_ONCE["cuda" if key.is_cuda else "cpu"] // (rows * heads)
    size = max(_FEWEST_QUERIES, min(scores // min(length, window or length), int(scores**0.5)))
    key_BHLd, value_BHLd, outputs = key.transpose(1, 2), value.transpose(1, 2), []
    for start, queries in zip(range(0, length, size), query_BLHd.split(size, dim=1), strict=True):
        seen = slice(max(0, start + 1 - (window or length)), start + size)
        inputs = (queries, key_BHLd[:, :, seen], value_BHLd[:, :, seen], sinks_H)
        outputs.append(checkpoint(block, *inputs, use_reentrant=False))
    return torch.cat(outputs, dim=1)


def _block(
    query_BLHd: torch.Tensor,
    key_BHLd: torch.Tensor,
    value_BHLd: torch.Tensor,
    sinks_H: torch.Tensor | None,
    *,
    window: int | None,
    scale: float,
    dropout: float,
    softcap: float | None,
) -> torch.Tensor:
    """The queries are those of the last tokens among the keys."""
    (rows, length, heads, _), (key_heads, keys) = query_BLHd.shape, key_BHLd.shape[1:3]
    grouped = query_BLHd.transpose(1, 2).reshape(rows, key_heads, -1, query_BLHd.shape[3])
    scores = (grouped @ key_BHLd.mT).view(rows, heads, length, keys).float() * (scale / (softcap or 1))
    scores = scores.tanh() * softcap if softcap else scores
    places = torch.arange(keys, device=scores.device)
    scores = scores.masked_fill(~is_seen(places[-length:, None], places, window), -torch.inf)
    if sinks_H is not None:
        scores = torch.cat([scores, sinks_H.float().view(heads, 1, 1).expand(rows, heads, length, 1)], dim=3)
    weights = F.dropout(scores.softmax(3)[..., :keys].to(value_BHLd.dtype), dropout)
    return (weights.reshape(rows, key_heads, -1, keys) @ value_BHLd).view(rows, heads, length, -1).transpose(1, 2)
