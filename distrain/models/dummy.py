"""A dummy model: the user's architecture at full size, with random weights that take next to no memory.

The kernels are checked on it before any real weight loads. A failure then leaves no sharded engine half way through a
step, and weights of a well-chosen size show a fault that a new model's small ones would hide.
"""

import copy
import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from distrain.models import quantize
from distrain.models.lazy_model import LazyModel
from distrain.models.meta import build_meta_model
from distrain.modules.in_place import set_value
from distrain.modules.layers import decoder_layers

_PERIOD = 1_000_003  # prime, so that no matrix repeats its rows
_EXPERT_STRIDE = 64


def build_dummy_model(
    model_class: type, config: PreTrainedConfig, device: torch.device, with_vision: bool = False, with_mtp: bool = False
) -> Any:
    """All matrices are views of one pool of noise, as large as the largest of them."""
    model = build_meta_model(model_class, config, with_vision=with_vision, with_mtp=with_mtp)
    model.requires_grad_(False).eval()
    parameters = dict(model.named_parameters())
    size = max(_extent(parameter.shape) for parameter in parameters.values()) + _EXPERT_STRIDE * len(parameters)
    noise = torch.randn(min(size, _PERIOD), generator=torch.Generator().manual_seed(0)).to(device)
    pool = noise.mul_(model.get_input_embeddings().weight.shape[1] ** -0.5).repeat(math.ceil(size / len(noise)))
    for index, (name, parameter) in enumerate(parameters.items()):
        value = pool.as_strided(parameter.shape, _strides(parameter.shape), _EXPERT_STRIDE * index)
        set_value(parameter, value + 1 if parameter.ndim < 2 and "bias" not in name else value)
    return model.to(device)


def copy_with_one_layer(lazy_model: LazyModel, device: torch.device, dtype: torch.dtype, name: str) -> Any:
    """The run's model, of which one layer has random weights: adapted, frozen and quantized as it will train."""
    layers, generator = decoder_layers(lazy_model.model), torch.Generator(device).manual_seed(0)
    layer = layers.pop(name)
    copies: dict[int, Any] = {id(other): nn.Sequential(nn.Identity()) for other in layers.values()}
    model = copy.deepcopy(lazy_model.model, copies).eval()  # dropout would differ between the passes to compare
    for parameter in layer.parameters():
        key, shape = lazy_model.name_of(parameter), parameter.shape
        value = torch.randn(shape, generator=generator, device=device)
        value = value.mul_(shape[-1] ** -0.5) if len(shape) > 1 else value / 50 + ("bias" not in key)
        if lazy_model.quantization and key in lazy_model.quantized:
            quantize.install(value, lazy_model.quantization, copy.deepcopy(lazy_model.quantized[key], copies), dtype)
        else:
            set_value(copies[id(parameter)], value.to(lazy_model.dtype_of(key, dtype)))
    for module in model.get_submodule(name).modules():
        if hasattr(module, "lora_B"):  # at their own scale random adapters may saturate attention, which hides faults
            module.scaling = dict.fromkeys(module.scaling, 0.5)
    for buffer in layer.buffers():
        value = torch.zeros(buffer.shape) if buffer.is_meta else buffer
        torch.utils.swap_tensors(copies[id(buffer)], value.to(device, copy=True))
    return model


def _strides(shape: torch.Size) -> list[int]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [min(_EXPERT_STRIDE, strides[0]), *strides[1:]] if len(shape) == 3 else strides  # experts overlap


def _extent(shape: torch.Size) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, _strides(shape), strict=True))
