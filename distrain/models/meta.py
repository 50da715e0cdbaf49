"""A model without weights, on the meta device, and the parts that it is filled and sharded by."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from distrain.errors import UserError
from distrain.modules.moe import ROUTER_BIASES


def construct(model_class: Any, config: PreTrainedConfig) -> Any:
    config = copy.deepcopy(config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()  # the language model alone, out of one that also sees or hears
    try:
        return model_class._from_config(config, dtype=torch.float32)
    except (ValueError, AssertionError) as error:
        raise UserError(f"{model_class.__name__} cannot be built from this config: {error}") from error


def build_meta_model(model_class: type, config: PreTrainedConfig) -> Any:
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
