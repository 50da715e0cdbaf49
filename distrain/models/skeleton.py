"""A model without weights, on the meta device, and the parts that it is filled and sharded by."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from distrain.errors import UserError

ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def construct(model_class: Any, config: PreTrainedConfig) -> Any:
    config = copy.deepcopy(config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()  # the language model alone, out of one that also sees or hears
    try:
        return model_class._from_config(config, dtype=torch.float32)
    except (ValueError, AssertionError) as error:
        raise UserError(f"{model_class.__name__} cannot be built from this config: {error}") from error


def build_skeleton(model_class: type, config: PreTrainedConfig) -> Any:
    """Parameters are on the meta device. Buffers are real, so rotary frequencies are the constructor's own."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), no_init_weights():
        model = construct(model_class, config)
    model.tie_weights()
    for module in model.modules():
        for name in ROUTER_BIASES:
            if isinstance(bias := getattr(module, name, None), nn.Parameter) and not bias.requires_grad:
                delattr(module, name)  # as a buffer it stays whole and in fp32 under every engine
                module.register_buffer(name, torch.zeros(bias.shape))
    return model


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks, by name: the members of the outermost module lists."""
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{layer}." for layer in layers)):
            blocks = {f"{name}.{index}": block for index, block in module.named_children()}
            if all(any(block.children()) and not isinstance(block, nn.ModuleList | nn.ModuleDict) for block in module):
                layers |= blocks
    return layers


def parameters_outside_layers(model: nn.Module) -> list[nn.Parameter]:
    inside = {id(parameter) for layer in decoder_layers(model).values() for parameter in layer.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in inside]


def set_value(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """Change a parameter's device, dtype or shape and keep its identity, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=parameter.requires_grad))


def extend(module: Any, mixin: type) -> None:
    """Make one module an instance of a subclass, as `fully_shard` does: parameter names and hooks stay as they are."""
    module.__class__ = _subclass(module.__class__, mixin)


@functools.cache
def _subclass(cls: type, mixin: type) -> type:
    return type(cls.__name__, (mixin, cls), {})
