"""Matmuls on a CPU by oneDNN, where torch's usual way is slower.

In fp32 torch calls MKL, which leaves AVX-512 unused on AMD's CPUs and so takes twice as long. And any matmul first lays
its weight out in blocks, which for the few rows of a decoding step takes as long as the product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distrain.kernels.checks.comparison import Comparison, noise
from distrain.modules.in_place import extend
from distrain.modules.layers import linear_layers

_LEAST_ELEMENTS = 1 << 16  # of a weight; for a smaller one, a call costs more than it saves
_PACKED_FOR_ROWS = 32
_ROWS_AT_ONCE = 128  # where the product must be copied to its place


def is_faster_in_fp32() -> bool:
    features = torch.cpu.get_capabilities()
    return has_dtype(torch.float32) and "AMD" in features.get("cpu_name", "") and bool(features.get("avx512_f"))


def has_dtype(dtype: torch.dtype) -> bool:
    feature = {torch.float32: "avx2", torch.bfloat16: "avx512_bf16"}.get(dtype, "")
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get(feature))


def is_plain_linear(module: Any) -> bool:
    """Also where it is quantized, which keeps its class's name."""
    return isinstance(module, nn.Linear) and type(module).__name__ == nn.Linear.__name__


def suits(module: Any) -> bool:
    return is_plain_linear(module) and module.in_features * module.out_features >= _LEAST_ELEMENTS


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")


def packed_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear layer without gradients, on a copy of the weight that is laid out once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _PACKED_FOR_ROWS)
    dtype = weight.dtype
    bias = None if bias is None else bias.detach().to(dtype)
    return lambda inputs: linear(inputs.to(dtype), packed, bias)


def mm(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """As `torch.mm`. oneDNN takes and gives only whole tensors, so a few rows at a time are copied."""
    for rows, place in zip(left.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE), strict=True):
        place.copy_(linear(rows, right.T))
    return out


def use_in_linear_layers(model: Any) -> None:
    of_vision = linear_layers(model, "tower") | linear_layers(model, "projector")
    for layer in (linear_layers(model) | of_vision).values():
        if suits(layer) and type(layer).forward is nn.Linear.forward:
            extend(layer, OnednnLinear)


def check() -> None:
    cpu = torch.device("cpu")
    inputs = [noise(shape, torch.float32, cpu) for shape in ((2, 19, 96), (72, 96), (72,))]
    Comparison(torch.float32).require_same(_Matmul.apply, nn.functional.linear, inputs)


class OnednnLinear:
    """A linear layer that multiplies by oneDNN."""

    linear = staticmethod(linear)  # for a quantized layer, which has a `forward` of its own

    def forward(self: Any, inputs: torch.Tensor) -> torch.Tensor:
        is_usual = inputs.dtype == self.weight.dtype == torch.float32 and inputs.is_cpu and inputs.numel()
        if not is_usual or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)  # type: ignore[misc]
        return _Matmul.apply(inputs, self.weight, self.bias)


class _Matmul(torch.autograd.Function):
    """It saves what `F.linear` does."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        gradient_TF = gradient.reshape(-1, gradient.shape[-1])
        return (
            linear(gradient, weight.T) if needed[0] else None,
            linear(gradient_TF.T, inputs.reshape(len(gradient_TF), -1).contiguous().T) if needed[1] else None,
            gradient_TF.sum(0) if needed[2] else None,
        )
