"""Reads weights that are stored in FP8, MXFP4 or bitsandbytes' formats, and gives them dequantized."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from distrain.errors import UserError
from distrain.models.quantize import Dequantize
from distrain.models.weights import ALL_ROWS, QUANTIZED, StoredWeights, rows_of
from distrain.runtime.files import json_object_in

Block = tuple[int, int]  # the rows and columns that share a scale

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_BYTE_TO_PAIR = torch.cartesian_prod(*2 * [torch.cat([_E2M1, -_E2M1])]).flip(1)  # the low four bits come first
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# These serve quantized matmuls and caches only.
_FOR_ACTIVATIONS = re.compile(r"[._](activation_scale|input_scale(_ub)?|qscale_act|weight_format)$|\.([kv]|kv)_scale$")
# These change what a quantized weight stands for, in ways that are not read here.
_UNREAD_PARTS = ("weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_g_idx", "pre_quant_scale")

_MX_BLOCK = (1, 32)  # by the definition of the microscaling formats
_FP8_BLOCK = (128, 128)  # in transformers' fp8 where the config leaves the key out, and always in ModelOpt's FP8_PB_WO
_MODELOPT_FILE = "hf_quant_config.json"
_MODELOPT_BLOCKS: dict[str, set[Block]] = {"FP8": set(), "FP8_PER_CHANNEL_PER_TOKEN": set(), "FP8_PB_WO": {_FP8_BLOCK}}


@dataclass(frozen=True)
class StoredFormat:
    """How a model's weights are quantized."""

    name: str  # fp8, mxfp4, nf4, fp4 or int8
    blocks: Collection[Block] = ()  # the sizes that an FP8 weight's blocks may have


def declared_format(config_keys: dict[str, Any], folder: str, model: str) -> StoredFormat | None:
    """What config.json or ModelOpt's file beside it says. None if neither has quantized weights."""
    config = config_keys.get("quantization_config") or (config_keys.get("text_config") or {}).get("quantization_config")
    if not config or config.get("quant_method") == "modelopt":
        return _modelopt_format(json_object_in(Path(folder, _MODELOPT_FILE)).get("quantization") or config or {}, model)
    method = config.get("quant_method", "bitsandbytes")
    if method in ("fp8", "mxfp8", "fbgemm_fp8") or config.get("format") == "float-quantized":
        implied = {_MX_BLOCK} if method == "mxfp8" else {_FP8_BLOCK} if method == "fp8" else set()
        return StoredFormat("fp8", set(_block_sizes(config)) or (() if "weight_block_size" in config else implied))
    if method == "mxfp4":
        return StoredFormat(method)
    if method == "bitsandbytes" and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return StoredFormat(config.get("bnb_4bit_quant_type", "fp4") if config.get("load_in_4bit") else "int8")
    raise unreadable(model, f"is quantized with {config.get('quant_method', 'an unnamed method')}")


def _modelopt_format(config: dict[str, Any], model: str) -> StoredFormat | None:
    if not (algorithm := config.get("quant_algo")):  # it may have quantized the cache alone
        return None
    if algorithm not in _MODELOPT_BLOCKS:
        raise unreadable(model, f"is quantized with ModelOpt's {algorithm}")
    return StoredFormat("fp8", set(_block_sizes(config)) or _MODELOPT_BLOCKS[algorithm])


def _block_sizes(config: dict[str, Any]) -> Iterator[Block]:
    """Those of the weights, under any name and at any depth, as [128, 128] or "128x128"."""
    for key, value in config.items():
        if isinstance(value, dict) and "activation" not in key:
            yield from _block_sizes(value)
        elif "block" in key and (pair := re.fullmatch(r"\[?([1-9]\d*)(?:, |x)([1-9]\d*)\]?", str(value))):
            yield int(pair[1]), int(pair[2])
        elif key == "group_size" and isinstance(value, int) and value > 0:
            yield 1, value


def unreadable(subject: str, cause: str) -> UserError:
    return UserError(
        f"{subject} {cause}; distrain reads only FP8, MXFP4 and bitsandbytes weights. "
        "Name the model that it was made from, and set model.quantize to nf4, fp4 or int8."
    )


def dequantized(files: StoredWeights, declared: StoredFormat | None, transposed: Collection[str]) -> StoredWeights:
    """The files as plain weights. FP8 tensors need their scales whether or not a config declares them."""
    has_fp8 = any(header.dtype.startswith("F8") for header in files.headers.values())
    return DequantizedWeights(files, declared or StoredFormat("fp8"), transposed) if declared or has_fp8 else files


class DequantizedWeights(StoredWeights):
    """A quantized model's tensors, named and shaped as in the same model unquantized. The scales are not among them."""

    def __init__(self, files: StoredWeights, format: StoredFormat, transposed: Collection[str]) -> None:
        """bitsandbytes stores the weights whose names end in one of `transposed` the other way round."""
        self.format, self._files, self._transposed = format.name, files, tuple(transposed)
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
        self._refuse_unused_scales()
        self._blocks = {key: self._block_of(key, format.blocks) for key in self._scales if self._is_fp8(key)}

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

    def _is_fp8(self, key: str) -> bool:
        """Or one of the FP4 experts of an FP8 model, which are stored as int8 pairs."""
        dtype = self._files.headers[key].dtype
        return dtype.startswith("F8") or (dtype == "I8" and not self._scales[key][0].endswith(".SCB"))

    def _refuse_unused_scales(self) -> None:
        for name, header in self.headers.items():
            if header.dtype.startswith("F8"):
                raise UserError(
                    f"{name} is stored in FP8 without a scale that distrain knows. Name the unquantized model."
                )
            parts = [name.removesuffix("weight") + part for part in _UNREAD_PARTS] if header.dtype == QUANTIZED else []
            if unread := next((part for part in parts if part in self.headers), None):
                raise unreadable(name, f"is quantized in a format that needs {unread}")

    def _block_of(self, key: str, declared: Collection[Block]) -> Block:
        """What one scale covers. The shapes alone cannot tell the size of a block, since the last may be partial."""
        dtype, (*_, rows, columns) = self._files.headers[key]
        if dtype == "I8":
            columns, declared = 2 * columns, {*declared, _MX_BLOCK}
        counts = self._scale_shape(key)[-2:]
        whole, a_row, a_column = (rows, columns), (1, columns), (rows, 1)
        for blocks in ([whole], [a_row], [a_column], declared):
            fitting = [
                block for block in blocks if counts == [math.ceil(rows / block[0]), math.ceil(columns / block[1])]
            ]
            if len(fitting) == 1:
                return fitting[0]
        raise UserError(
            f"{key} is stored in FP8 with {counts[0]} x {counts[1]} scales for {rows} x {columns} weights, and the "
            "model's config does not say which block size gives that. Set it in config.json's quantization_config "
            "(weight_block_size, or block_structure for compressed-tensors), or name the unquantized model."
        )

    def _scale_shape(self, key: str) -> list[int]:
        """With as many axes as the weight has."""
        axes, shape = len(self._files.headers[key].shape), self._files.headers[self._scales[key][0]].shape
        if (axes, len(shape)) == (2, 4):  # ModelOpt's are (blocks, 1, blocks, 1)
            return shape[::2]
        return [*shape, *[1] * (axes - len(shape))]

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        key = self._stored_as[name]
        return rows_of(self._dequantized(name, key), rows) if key in self._scales else self._files.read(key, rows)

    def _dequantized(self, name: str, key: str) -> torch.Tensor:
        if four_bit := self.four_bit(name):
            packed, state = four_bit
            return Dequantize((state,), state.shape, name.endswith(self._transposed), torch.float32)(packed)
        packed, scales = self._files.read(key), self._files.read(self._scales[key][0])
        if key in self._blocks:
            return _from_fp8(packed, scales.reshape(self._scale_shape(key)), self._blocks[key])
        if key.endswith("_blocks"):
            return _from_mxfp4(packed, scales)
        weight = packed * (scales[:, None] / 127)
        return weight.T if name.endswith(self._transposed) else weight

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


def _from_fp8(packed: torch.Tensor, scales: torch.Tensor, block: Block) -> torch.Tensor:
    weight, factors = _from_fp4_pairs(packed) if packed.dtype == torch.int8 else packed.float(), _as_factors(scales)
    for axis, length in zip((-2, -1), block, strict=True):
        if factors.shape[axis] > 1:
            factors = factors.repeat_interleave(length, axis).narrow(axis, 0, weight.shape[axis])
    return weight.mul_(factors)
