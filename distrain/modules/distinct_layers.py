"""A copy of a model that runs one layer of each kind, so that trying a large model costs no more than a small one."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distrain.modules.layers import decoder_layers, tower_layers

_LAYER_NUMBER = re.compile(r"(_idx|layer_?(idx|id|index|num|number))$")


class _Repeat(nn.Module):
    """Takes the place of a layer whose kind has already run, and hands on the latest output."""

    def __init__(self, layer: nn.Module, latest: list[Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _latest=latest)  # not as a submodule
        self.add_module("nothing", nn.Identity())  # so that it still counts as a decoder layer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._latest[0]


def copy_with_distinct_layers(
    model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> tuple[Any, dict[nn.Module, int]]:
    """The copy, and for each of its decoder layers that run, how many of the model's it stands for.

    `convert` gives the copy's parameters and buffers.
    """
    kinds: dict[Any, list[nn.Module]] = defaultdict(list)
    for layer in (tower_layers(model) | decoder_layers(model)).values():
        kinds[_kind(layer)].append(layer)
    latest: list[Any] = [None]
    memo: dict[int, Any] = {id(layer): _Repeat(layer, latest) for _, *others in kinds.values() for layer in others}
    modules = [model]
    for module in modules:
        modules += [child for child in module.children() if id(child) not in memo]
        memo |= {id(tensor): convert(tensor) for tensor in (*module.parameters(False), *module.buffers(False))}
    copied = copy.deepcopy(model, memo)
    counts = {memo[id(layers[0])]: len(layers) for layers in kinds.values()}
    for layer in counts:
        layer.register_forward_hook(lambda _, __, output: latest.__setitem__(0, output))
    return copied, {layer: counts[layer] for layer in decoder_layers(copied).values() if layer in counts}


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Classes, shapes, and settings such as a sliding window."""
    settings = tuple(
        (type(module), *(item for item in vars(module).items() if _is_setting(*item))) for module in layer.modules()
    )
    return settings, tuple((parameter.shape, parameter.requires_grad) for parameter in layer.parameters())


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | str) and not _LAYER_NUMBER.search(name)
