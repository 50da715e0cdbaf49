"""Builds a model on the meta device, where it has shapes and no weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from distrain.errors import UserError
from distrain.modules.moe import ROUTER_BIASES
from distrain.modules.mtp import add_mtp_layers
from distrain.modules.towers import find_towers, remove_towers
from distrain.modules.vision import is_for_sound, mark_parts

_LARGE = 2**26  # elements; more than any buffer that a constructor fills in


def multimodal_class(config_class: Any) -> Any:
    """The class of transformers that has both towers and a text decoder for this kind of config, if there is one."""
    name = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(getattr(config_class, "model_type", ""))
    return name and getattr(transformers, name)


def is_multimodal(model_class: Any) -> bool:
    return multimodal_class(model_class.config_class) is model_class


def towers_of(model_class: type, config: PreTrainedConfig) -> list[str]:
    """The attribute names of what text passes by."""
    return [name.rpartition(".")[2] for name in find_towers(_without_weights(model_class, config))]


def construct(model_class: Any, config: PreTrainedConfig) -> Any:
    config = copy.deepcopy(config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()  # the language model alone, out of one that also sees or hears
    try:
        return model_class._from_config(config, dtype=torch.float32)
    except (ValueError, AssertionError) as error:
        raise UserError(f"{model_class.__name__} cannot be built from this config: {error}") from error


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Accelerate moves a parameter to the meta device only once it exists, and experts can exceed the memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            on_meta = func(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() >= _LARGE:
                return on_meta
        return func(*args, **(kwargs or {}))


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), no_init_weights(), _LargeTensorsOnMeta():
        yield


def _without_weights(model_class: type, config: PreTrainedConfig) -> Any:
    with _parameters_on_meta():
        model = construct(model_class, config)
    model.tie_weights()
    return model


def build_meta_model(
    model_class: type,
    config: PreTrainedConfig,
    *,
    with_towers: bool = False,
    with_vision: bool = False,
    with_mtp: bool = False,
) -> Any:
    """Parameters are on the meta device. Buffers are real, so rotary frequencies are the constructor's own.

    A multimodal model has all of its towers, or those for images, or none.
    """
    model = _without_weights(model_class, config)
    if is_multimodal(model_class):
        towers = find_towers(model)
        kept = [name for name in towers if with_towers or (with_vision and not is_for_sound(name))]
        remove_towers(model, [name for name in towers if name not in kept])
        if kept:
            mark_parts(model, kept)
    if with_mtp:  # after the towers are found, as the model's forward passes these layers by too
        with _parameters_on_meta():
            add_mtp_layers(model)
    for module in model.modules():
        for name in ROUTER_BIASES:
            if isinstance(bias := getattr(module, name, None), nn.Parameter) and not bias.requires_grad:
                delattr(module, name)  # as a buffer it stays whole and in fp32 under every engine
                module.register_buffer(name, torch.zeros(bias.shape))
    return model
