"""Context parallelism around attention (Ulysses): an all-to-all trades a rank's share of tokens for a share of heads.

Attention then sees whole documents, so every kernel, window and sink works as it does on one rank.
"""

import math
from collections.abc import Callable

import torch

from distrain.kernels.base import KernelConfig
from distrain.runtime.parallel import ContextGroup


@torch.compiler.disable
def attend_across(
    group: ContextGroup,
    attend: Callable[..., torch.Tensor],
    query_THd: torch.Tensor,
    key_THd: torch.Tensor,
    value_THd: torch.Tensor,
    sinks_H: torch.Tensor | None,
) -> torch.Tensor:
    """The tensors have this rank's tokens and all heads, and so has the result."""
    if (repeats := key_repeats(key_THd.shape[1], group.size)) > 1:
        key_THd, value_THd = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key_THd, value_THd))
    by_rank = (tensor.unflatten(1, (group.size, -1)).transpose(0, 1) for tensor in (query_THd, key_THd, value_THd))
    inputs_THd = [group.all_to_all(parts).flatten(0, 1) for parts in by_rank]
    output_THd = attend(*inputs_THd, None if sinks_H is None else sinks_H.chunk(group.size)[group.rank])
    return group.all_to_all(output_THd.unflatten(0, (group.size, -1))).transpose(0, 1).flatten(1, 2)


def key_repeats(key_heads: int, ranks: int) -> int:
    """How often key and value heads are repeated, for each rank to get the whole heads that its queries read."""
    return math.lcm(key_heads, ranks) // key_heads


def exchanged_widths(kernels: KernelConfig, ranks: int) -> tuple[int, int]:
    """In the widest layer, the values of one token that travel in a forward pass, and those it saves in addition."""
    widths = []
    for (heads, query), (key_heads, key), (_, value) in (call.shapes for call in kernels.packing.attention_calls):
        repeated, output = key_heads * (key + value) * (key_repeats(key_heads, ranks) - 1), heads * value
        widths.append((heads * query + key_heads * (key + value) + repeated + output, repeated + output))
    return max(widths)


def sizes(kernels: KernelConfig, ranks: int) -> list[int]:
    """The sizes of group that work."""
    return [size for size in range(2, ranks + 1) if ranks % size == 0 and not obstacle(kernels, size)]


def obstacle(kernels: KernelConfig, ranks: int) -> str | None:
    """Why so many ranks cannot split this model's micro-batches."""
    if not kernels.packed:
        return "it needs sequence packing, and this run is on the padded path"
    if kernels.has_images and not kernels.has("images"):
        return "this model's image features cannot be split among ranks"
    if kernels.needs_whole_documents or not kernels.packing.attention_calls:
        return f"{', '.join(kernels.packing.per_document) or 'this model'} must see whole documents"
    if kernels.one_row_per_micro_batch:
        return "this model's rotary frequencies depend on the longest position that a rank sees"
    heads = math.gcd(*(call.shapes[0][0] for call in kernels.packing.attention_calls))
    return f"it must divide the model's {heads} attention heads" if heads % ranks else None
