"""Frozen weights held in 4 or 8 bits, in the formats of bitsandbytes.

Matmuls run on the dequantized weight in the run's precision. So int8 does not depend on which rows share a micro-batch,
as it does with LLM.int8's outlier columns, and an export of the dequantized weights equals what was trained.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import ParametrizationList
from transformers.pytorch_utils import Conv1D

from distrain.kernels.onednn import OnednnLinear
from distrain.modules.in_place import extend, set_value
from distrain.modules.layers import linear_layers
from distrain.modules.moe import expert_matrices, is_fused, moe_blocks

BYTES_PER_WEIGHT = {"nf4": 0.516, "fp4": 0.516, "int8": 1.002}
BLOCK = 64  # the 4-bit weights that share a scale
_SCALES_IN_A_BLOCK = 256  # the scales are quantized in turn, to 8 bits
MOST_ELEMENTS = 2**31 - 1  # bitsandbytes takes an int32 count


@dataclass(frozen=True)
class Quantizable:
    """A weight that can be quantized, as an attribute of a module."""

    module: Any
    attribute: str

    @property
    def transposed(self) -> bool:
        """Blocks run along the inputs, also where a layer stores its weight as (inputs, outputs)."""
        return isinstance(self.module, Conv1D) or getattr(self.module, "is_transposed", False)


def quantizable(model: Any) -> dict[str, Quantizable]:
    """By parameter name: every linear layer but the head and the routers, and the fused experts."""
    found = {f"{name}.weight": Quantizable(layer, "weight") for name, layer in linear_layers(model).items()}
    for block in moe_blocks(model):
        if is_fused(block.experts):
            for matrix in expert_matrices(block.experts):
                found[f"{block.name}.experts.{matrix}"] = Quantizable(block.experts, matrix)
    return found


class Dequantize(nn.Module):
    """A parametrization from the packed bytes to the weight. `scales` has a row's for int8, else a chunk's state."""

    def __init__(self, scales: Any, shape: torch.Size, transposed: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.scales = scales if isinstance(scales, torch.Tensor) else tuple(map(_with_a_block_in_each_row, scales))
        self.shape, self.transposed, self.dtype = shape, transposed, dtype

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        from bitsandbytes import functional as bnb

        if isinstance(self.scales, torch.Tensor):
            weight = (packed * self.scales).to(self.dtype)
        else:  # FSDP before torch 2.13 holds the bytes in half precision
            chunks = packed.to(torch.uint8).split([(state.shape.numel() + 1) // 2 for state in self.scales])
            parts = [bnb.dequantize_4bit(*pair).flatten() for pair in zip(chunks, self.scales, strict=True)]
            weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        return weight.view(self.shape).mT if self.transposed else weight.view(self.shape)


def _with_a_block_in_each_row(state: Any) -> Any:
    """The `QuantState`, in a shape that every kernel reads rightly; in one row if the last block is partial.

    Blocks run on from one row of a matrix into the next, but bitsandbytes' AVX-512 kernel starts a block at each row.
    """
    state, size = copy.copy(state), state.shape.numel()
    state.shape = torch.Size((1, size) if size % state.blocksize else (size // state.blocksize, state.blocksize))
    return state


def pack(
    weight: torch.Tensor, kind: str, transposed: bool, dtype: torch.dtype, peers: Any = None
) -> tuple[torch.Tensor, Dequantize]:
    """With `peers`, a process group, `weight` is this rank's experts, which get their values in the whole tensor."""
    from bitsandbytes import functional as bnb

    weight = weight.mT if transposed else weight
    rows = weight.reshape(-1, weight.shape[-1]).contiguous()
    chunks = rows.split(_rows_in_a_chunk(*rows.shape))
    if kind == "int8":
        parts, largest, _ = zip(*(bnb.int8_vectorwise_quant(chunk.half()) for chunk in chunks), strict=True)
        scales: Any = torch.cat(largest)[:, None] / 127
    else:
        options = {"blocksize": BLOCK, "compress_statistics": peers is None, "quant_type": kind}
        parts, scales = zip(*(bnb.quantize_4bit(chunk.float(), **options) for chunk in chunks), strict=True)
        for state in scales:
            state.dtype = dtype
        if peers is not None:
            _round_scales_together(scales, rows.shape, peers)
    packed = parts[0] if len(parts) == 1 else torch.cat(parts)
    return packed, Dequantize(scales, weight.shape, transposed, dtype)


def _rows_in_a_chunk(rows: int, width: int) -> int:
    return rows if rows * width <= MOST_ELEMENTS else MOST_ELEMENTS // width // (2 * BLOCK) * BLOCK


def _round_scales_together(states: Sequence[Any], own: torch.Size, peers: Any) -> None:
    """Gives the scales the rounding of double quantization, which depends on all of a tensor's. They stay in fp32."""
    from bitsandbytes import functional as bnb

    exact = torch.cat([state.absmax for state in states])
    whole = exact.new_empty(peers.size() * len(exact))
    dist.all_gather(list(whole.chunk(peers.size())), exact, group=peers)
    rows, width = own
    for chunk in whole.split(_rows_in_a_chunk(peers.size() * rows, width) * width // BLOCK):
        mean = chunk.mean()
        chunk.copy_(
            bnb.dequantize_blockwise(*bnb.quantize_blockwise(chunk - mean, blocksize=_SCALES_IN_A_BLOCK)) + mean
        )
    rounded = whole.chunk(peers.size())[peers.rank()]
    for state, scales in zip(states, rounded.split([len(state.absmax) for state in states]), strict=True):
        state.absmax.copy_(scales)


def round_trip(weight: torch.Tensor, kind: str, target: Quantizable, device: torch.device) -> torch.Tensor:
    """The weight as a quantized run sees it."""
    packed, dequantize = pack(weight.to(device), kind, target.transposed, torch.float32)
    return dequantize(packed).contiguous().cpu()


def install(weight: torch.Tensor, kind: str, target: Quantizable, dtype: torch.dtype, peers: Any = None) -> None:
    _install(target, *pack(weight, kind, target.transposed, dtype, peers))


def install_stored(packed: torch.Tensor, state: Any, target: Quantizable, dtype: torch.dtype, peers: Any) -> None:
    """For a weight that bitsandbytes has stored in 4 bits. With `peers`, only this rank's experts are kept."""
    state.to(packed.device)
    state.dtype = dtype
    if peers is not None:
        packed, state = _own_experts(packed, state, peers.rank(), peers.size())
    _install(target, packed, Dequantize((state,), state.shape, target.transposed, dtype))


def _own_experts(packed: torch.Tensor, state: Any, rank: int, ranks: int) -> tuple[torch.Tensor, Any]:
    from bitsandbytes import functional as bnb

    scales = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    shape = torch.Size((state.shape[0] // ranks, *state.shape[1:]))
    own = bnb.QuantState(
        scales.chunk(ranks)[rank].clone(), shape, state.code, state.blocksize, state.quant_type, state.dtype
    )
    return packed.chunk(ranks)[rank].clone(), own


def _install(target: Quantizable, packed: torch.Tensor, dequantize: Dequantize) -> None:
    """As `register_parametrization`, which would give each module a class, and so a compiled graph, of its own."""
    module, parameter = target.module, getattr(target.module, target.attribute)
    set_value(parameter, packed)
    delattr(module, target.attribute)
    if not hasattr(module, "parametrizations"):
        module.parametrizations = nn.ModuleDict()
    module.parametrizations[target.attribute] = ParametrizationList([dequantize], parameter, unsafe=True)
    if type(module).forward in (nn.Linear.forward, Conv1D.forward, OnednnLinear.forward):
        extend(module, _QuantizedLinear)
    extend(module, _dequantizing(target.attribute))


@functools.cache
def _dequantizing(attribute: str) -> type:
    return type("Dequantizing", (), {attribute: property(lambda module: module.parametrizations[attribute]())})


class _QuantizedLinear:
    bias: torch.Tensor | None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _QuantizedMatmul.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """Dequantizes again in backward. Autograd would keep each layer's dequantized weight until then."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Any) -> torch.Tensor:
        ctx.layer = layer
        weight = _outputs_by_inputs(layer)
        return _linear_of(layer)(inputs.to(weight.dtype), weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _linear_of(ctx.layer)(gradient, _outputs_by_inputs(ctx.layer).mT), None


def _linear_of(layer: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    return layer.linear if isinstance(layer, OnednnLinear) and not torch.compiler.is_compiling() else F.linear


def _outputs_by_inputs(layer: Any) -> torch.Tensor:
    return layer.weight.mT if isinstance(layer, Conv1D) else layer.weight
