"""A LoRA model as its own reference, with no second copy of its base: with its adapter off, or as that started.

Call either pass without a gradient, within the forward pass that an engine wraps.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from distrain.data.micro_batch import MicroBatch
from distrain.models.language_model import LanguageModel, Predictions
from distrain.models.lazy_model import LazyModel
from distrain.modules.layers import decoder_layers, parameters_outside_layers

_Place = tuple[torch.nn.Module, str, Any]  # a module, the name of one of its parameters, and a tensor for it
_ADAPTED = (BaseTunerLayer, AuxiliaryTrainingWrapper)


class BaseModelPass:
    """Predicts with the adapter off, which is how a new one starts."""

    def __init__(self, language_model: LanguageModel) -> None:
        self._language_model = language_model
        self._adapted = [module for module in language_model.modules() if isinstance(module, _ADAPTED)]

    def __call__(self, batch: MicroBatch) -> Predictions:
        self._switch(off=True)
        try:
            predictions = self._language_model.predict(batch)
        finally:
            self._switch(off=False)
        return replace(predictions, head=getattr(predictions.head, "original_module", predictions.head))

    def _switch(self, *, off: bool) -> None:
        """PEFT's own switch also changes which tensors need a gradient, which no engine allows."""
        for module in self._adapted:
            vars(module)["_disable_adapters"] = off


class StartingAdapterPass:
    """Predicts with a frozen copy of the adapter as it started, which takes the trained one's place in each layer."""

    def __init__(self, language_model: LanguageModel, start: LazyModel, device: torch.device) -> None:
        """Create it before the engine, which may replace the parameters."""
        self._language_model = language_model
        self._tensors: dict[torch.nn.Module, list[_Place]] = {}
        for prefix, layer in decoder_layers(language_model.model).items():
            places = self._tensors[layer] = []
            for path in (path for path, tensor in layer.named_parameters() if tensor.requires_grad):
                value = start.value(start.name_of(start.model.get_parameter(f"{prefix}.{path}")))
                holder, _, name = path.rpartition(".")
                places.append((layer.get_submodule(holder), name, value.to(device, language_model.dtype)))

    @staticmethod
    def suits(model: Any) -> bool:
        """Engines gather a layer's tensors together, but each in its own way those outside, and the experts'."""
        trains_outside = any(tensor.requires_grad for tensor in parameters_outside_layers(model))
        return not trains_outside and not any(isinstance(module, ParamWrapper) for module in model.modules())

    def __call__(self, batch: MicroBatch) -> Predictions:
        with ExitStack() as hooks:  # inside an engine's own, which put the gathered tensors in place
            for layer, places in self._tensors.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(_swap, places)))
                hooks.enter_context(layer.register_forward_hook(partial(_swap, places), prepend=True, always_call=True))
            return self._language_model.predict(batch)


def _swap(places: list[_Place], *_: Any) -> None:
    """Exchanges the modules' tensors for those in the list, so that a second call undoes it."""
    for at, (module, name, tensor) in enumerate(places):
        places[at] = (module, name, module._parameters[name])
        module._parameters[name] = tensor
