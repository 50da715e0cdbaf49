"""Initial weights, seeded by name, so that they are the same however a model is split among ranks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from distrain.models.meta import build_meta_model, construct
from distrain.modules.in_place import set_value
from distrain.modules.layers import decoder_layers
from distrain.modules.mtp import add_mtp_layers, mtp_layers
from distrain.runtime.seeds import seeded


class InitialWeights:
    """A new model's weights, by the architecture's own initialisation. One layer of them is held at a time."""

    def __init__(self, model_class: type, config: PreTrainedConfig, seed: int, *, with_mtp: bool = False) -> None:
        self._model_class, self._config, self._seed = model_class, config, seed
        self._model = build_meta_model(model_class, config, with_towers=True, with_mtp=with_mtp)
        self._layers = tuple(f"{name}." for name in decoder_layers(self._model))
        self._unread: dict[str, torch.Tensor] = {}
        self.names = self._model.state_dict().keys()

    def read(self, name: str) -> torch.Tensor:
        if name not in self._unread:
            self._unread = self._initialise(self._layer_of(name))
        value = self._unread.pop(name)
        # NaN is left where the architecture sets a value in its constructor and not in `_init_weights`.
        return self._constructed[name].clone() if value.isnan().any() else value

    def _layer_of(self, name: str) -> str:
        """The prefix of the layer that holds a name; empty for the embeddings, the head and the like."""
        return next((prefix for prefix in self._layers if f"{name}.".startswith(prefix)), "")

    @torch.no_grad()
    def _initialise(self, layer: str) -> dict[str, torch.Tensor]:
        tensors = {
            name: t for name, t in self._model.state_dict(keep_vars=True).items() if self._layer_of(name) == layer
        }
        parameters = [tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
        for parameter in parameters:
            set_value(parameter, torch.full(parameter.shape, torch.nan))
        for name, module, owner in _children_first(self._model, "", self._model):
            if self._layer_of(name) == layer:
                with seeded(self._seed, "weights", name):
                    owner._init_weights(module)
        values = {name: tensor.data for name, tensor in tensors.items()}
        for parameter in parameters:
            set_value(parameter, parameter.data.to("meta"))
        return values

    @functools.cached_property
    def _constructed(self) -> dict[str, torch.Tensor]:
        with seeded(self._seed, "constructor"):
            model = construct(self._model_class, self._config)
            if mtp_layers(self._model):
                add_mtp_layers(model)
            return model.state_dict()


def _children_first(module: nn.Module, name: str, owner: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module with the model whose `_init_weights` covers it. A parent may overrule its children's values."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        yield from _children_first(child, f"{name}.{child_name}".lstrip("."), owner)
    yield name, module, owner
