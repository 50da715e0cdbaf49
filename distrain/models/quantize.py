"""Frozen weights held in 4 or 8 bits, in the formats of bitsandbytes.

Products run on the dequantized weight in the run's precision. So int8 does not depend on which rows share a pass, as
it does with LLM.int8's outlier columns, and an export of the dequantized weights equals what was trained.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from distrain.modules.in_place import extend, set_value
from distrain.modules.layers import linear_layers
from distrain.modules.moe import expert_matrices, is_fused, moe_blocks

BYTES_PER_WEIGHT = {"nf4": 0.516, "fp4": 0.516, "int8": 1.002}


@dataclass(frozen=True)
class Quantizable:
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
    """A parametrization: from the packed bytes to the weight."""

    def __init__(self, scales: Any, shape: torch.Size, transposed: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.scales, self.shape, self.transposed, self.dtype = scales, shape, transposed, dtype

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        from bitsandbytes import functional as bnb

        if isinstance(self.scales, torch.Tensor):
            weight = (packed * self.scales).to(self.dtype)
        else:  # FSDP before torch 2.13 may hand the bytes over in half precision, which holds them exactly
            weight = bnb.dequantize_4bit(packed.to(torch.uint8), self.scales)
        return weight.view(self.shape).mT if self.transposed else weight.view(self.shape)


def pack(weight: torch.Tensor, kind: str, transposed: bool, dtype: torch.dtype) -> tuple[torch.Tensor, Dequantize]:
    from bitsandbytes import functional as bnb

    weight = weight.mT if transposed else weight
    rows = weight.reshape(-1, weight.shape[-1]).contiguous()
    if kind == "int8":
        packed, largest, _ = bnb.int8_vectorwise_quant(rows.half())
        scales = largest[:, None] / 127
    else:
        packed, scales = bnb.quantize_4bit(rows.float(), blocksize=64, compress_statistics=True, quant_type=kind)
        scales.dtype = dtype
    return packed, Dequantize(scales, weight.shape, transposed, dtype)


def round_trip(weight: torch.Tensor, kind: str, target: Quantizable, device: torch.device) -> torch.Tensor:
    """The weight as a quantized run sees it."""
    packed, dequantize = pack(weight.to(device), kind, target.transposed, torch.float32)
    return dequantize(packed).contiguous().cpu()


def install(weight: torch.Tensor, kind: str, target: Quantizable, dtype: torch.dtype) -> None:
    packed, dequantize = pack(weight, kind, target.transposed, dtype)
    is_plain_linear = type(target.module).forward in (nn.Linear.forward, Conv1D.forward)
    set_value(getattr(target.module, target.attribute), packed)
    if is_plain_linear:
        extend(target.module, _QuantizedLinear)
    parametrize.register_parametrization(target.module, target.attribute, dequantize, unsafe=True)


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
        return F.linear(inputs.to(weight.dtype), weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ _outputs_by_inputs(ctx.layer), None


def _outputs_by_inputs(layer: Any) -> torch.Tensor:
    return layer.weight.mT if isinstance(layer, Conv1D) else layer.weight
