"""Reads weights that are stored in FP8, MXFP4 or bitsandbytes' formats, and gives them dequantized."""

import re
from collections.abc import Collection
from typing import Any

import torch

from distrain.errors import UserError
from distrain.models.weights import ALL_ROWS, QUANTIZED, StoredWeights, rows_of

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_BYTE_TO_PAIR = torch.cartesian_prod(*2 * [torch.cat([_E2M1, -_E2M1])]).flip(1)  # the low four bits come first
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# These serve quantized matmuls only.
_FOR_ACTIVATIONS = re.compile(r"[._](activation_scale|input_scale(_ub)?|qscale_act|weight_format)$")


def stored_format(quantization_config: dict[str, Any] | None, model: str) -> str | None:
    """fp8, mxfp4, nf4, fp4 or int8; None for unquantized weights."""
    if not (config := quantization_config):
        return None
    method = config.get("quant_method", "bitsandbytes")
    if method in ("fp8", "mxfp8", "fbgemm_fp8") or config.get("format") == "float-quantized":
        return "fp8"
    if method == "mxfp4":
        return method
    if method == "bitsandbytes" and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return config.get("bnb_4bit_quant_type", "fp4") if config.get("load_in_4bit") else "int8"
    raise UserError(
        f"{model} is quantized with {config.get('quant_method', 'an unnamed method')}; distrain reads only FP8, MXFP4 "
        "and bitsandbytes weights. Name the model that it was made from, and set model.quantize to nf4, fp4 or int8."
    )


class DequantizedWeights(StoredWeights):
    """A quantized model's tensors, named and shaped as in the same model unquantized. The scales are not among them."""

    def __init__(self, files: StoredWeights, config: dict[str, Any], transposed: Collection[str]) -> None:
        """bitsandbytes stores the weights whose names end in one of `transposed` the other way round."""
        self.format = stored_format(config, "The model")
        self._files, self._block_size, self._transposed = files, config.get("weight_block_size"), tuple(transposed)
        self._scales = {name: scales for name in files.headers if (scales := self._scales_of(name))}
        hidden = {scale for scales in self._scales.values() for scale in scales}
        self._stored_as = {
            name.removesuffix("_blocks") if name in self._scales else name: name
            for name in files.headers
            if name not in hidden and not _FOR_ACTIVATIONS.search(name)
        }
        headers = {
            name: files.headers[key]._replace(dtype=QUANTIZED) if key in self._scales else files.headers[key]
            for name, key in self._stored_as.items()
        }
        super().__init__(headers)
        if bare := next((name for name, header in self.headers.items() if header.dtype.startswith("F8")), None):
            raise UserError(f"{bare} is stored in FP8 without a scale that distrain knows. Name the unquantized model.")

    def _scales_of(self, name: str) -> list[str]:
        dtype, module = self._files.headers[name].dtype, name.removesuffix("weight")
        wanted = [
            f"{name}.{part}" for part in (*_BNB_PARTS, *(f"quant_state.bitsandbytes__{k}" for k in ("nf4", "fp4")))
        ]
        if name.endswith("_blocks"):
            wanted.append(name.removesuffix("blocks") + "scales")
        if dtype == "I8" or dtype.startswith("F8"):
            wanted += [f"{name}_scale_inv", *(module + scale for scale in ("SCB", *_FP8_SCALES))]
        return [scale for scale in dict.fromkeys(wanted) if scale in self._files.headers]

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        key = self._stored_as[name]
        return rows_of(self._dequantized(name, key), rows) if key in self._scales else self._files.read(key, rows)

    def _dequantized(self, name: str, key: str) -> torch.Tensor:
        if four_bit := self.four_bit(name):
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(*four_bit).view(four_bit[1].shape)
            return weight.T if name.endswith(self._transposed) else weight
        packed, scales = self._files.read(key), self._files.read(self._scales[key][0])
        if key.endswith("_blocks"):
            return _from_mxfp4(packed, scales)
        if self._scales[key][0].endswith(".SCB"):
            weight = packed * (scales[:, None] / 127)
            return weight.T if name.endswith(self._transposed) else weight
        return _from_fp8(packed, scales, self._block_size, name)

    def four_bit(self, name: str) -> tuple[torch.Tensor, Any] | None:
        """The bytes and the `QuantState` of a tensor that bitsandbytes stored in 4 bits."""
        scales = self._scales.get(name, ())
        if f"{name}.absmax" not in scales:
            return None
        from bitsandbytes.functional import QuantState

        state = QuantState.from_dict({scale: self._files.read(scale) for scale in scales}, torch.device("cpu"))
        state.dtype = torch.float32
        return self._files.read(name).view(torch.uint8).view(-1, 1), state


def _from_fp4_pairs(packed: torch.Tensor) -> torch.Tensor:
    return _BYTE_TO_PAIR[packed.view(torch.uint8).int()].flatten(-2)


def _as_factors(scales: torch.Tensor) -> torch.Tensor:
    """A scale in one unsigned byte is an exponent."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _from_mxfp4(blocks_EOGB: torch.Tensor, scales_EOG: torch.Tensor) -> torch.Tensor:
    """An expert at a time, into bf16, which holds every value exactly."""
    experts, outputs, groups, group_bytes = blocks_EOGB.shape
    weight_EIO = torch.empty(experts, 2 * groups * group_bytes, outputs, dtype=torch.bfloat16)
    for weight_IO, blocks_OGB, scales_OG in zip(weight_EIO, blocks_EOGB, scales_EOG, strict=True):
        weight_IO.copy_((_from_fp4_pairs(blocks_OGB) * _as_factors(scales_OG)[..., None]).flatten(1).T)
    return weight_EIO


def _from_fp8(packed: torch.Tensor, scales: torch.Tensor, block_size: list[int] | None, name: str) -> torch.Tensor:
    """A scale covers the tensor, a row or a block. Blocks at the edges may be partial, so the config gives the size."""
    weight = _from_fp4_pairs(packed) if packed.dtype == torch.int8 else packed.float()  # FP4 experts in an FP8 model
    factors = _as_factors(scales).reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    for axis, block in zip((-2, -1), block_size or (1, 1), strict=True):
        size, count = weight.shape[axis], factors.shape[axis]
        if -(-size // block) != count:
            if size % count:
                raise UserError(f"The scales of {name} do not fit its shape. Check weight_block_size in config.json.")
            block = size // count
        if count > 1:
            factors = factors.repeat_interleave(block, axis).narrow(axis, 0, size)
    return weight.mul_(factors)
