"""The user's architecture, at full width and depth, with random weights that take next to no memory.

The fast paths are tried on it before any real weight loads: a failure then leaves no sharded engine half way
through a pass, and weights of a well-chosen size show a fault that a fresh model's small ones would hide.
"""

import math
from typing import Any

import torch
from transformers import PreTrainedConfig

from distrain.models.meta import build_meta_model
from distrain.modules.in_place import set_value

_PERIOD = 1_000_003  # prime, so that no matrix repeats its rows
_EXPERT_STRIDE = 64


def build_dummy_model(model_class: type, config: PreTrainedConfig, device: torch.device) -> Any:
    """All matrices are views of one pool of noise, as large as the largest of them."""
    model = build_meta_model(model_class, config).requires_grad_(False).eval()
    parameters = dict(model.named_parameters())
    size = max(_extent(parameter.shape) for parameter in parameters.values()) + _EXPERT_STRIDE * len(parameters)
    noise = torch.randn(min(size, _PERIOD), generator=torch.Generator().manual_seed(0)).to(device)
    pool = noise.mul_(model.get_input_embeddings().weight.shape[1] ** -0.5).repeat(math.ceil(size / len(noise)))
    for index, (name, parameter) in enumerate(parameters.items()):
        value = pool.as_strided(parameter.shape, _strides(parameter.shape), _EXPERT_STRIDE * index)
        set_value(parameter, value + 1 if parameter.ndim < 2 and "bias" not in name else value)
    return model.to(device)


def _strides(shape: torch.Size) -> list[int]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [min(_EXPERT_STRIDE, strides[0]), *strides[1:]] if len(shape) == 3 else strides  # experts overlap


def _extent(shape: torch.Size) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, _strides(shape), strict=True))
