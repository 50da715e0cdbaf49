"""Each layer's gradient, weight and update norms in one step, for `log.layers`."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from distrain.recipe.metric_names import LAYER_METRICS
from distrain.runtime.world import World

_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model|transformer|decoder|backbone|gpt_neox)\.)+")


class MasterPart(NamedTuple):
    """A part of a trained tensor that this rank updates, and that no other rank reports."""

    name: str
    weights: torch.Tensor
    gradient: torch.Tensor


def layer_of(tensor_name: str) -> str:
    """`layers.3` for a tensor in a repeated block, and else its module, such as `embed_tokens`."""
    name = _WRAPPERS.sub("", tensor_name)
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name.partition(".")[0]


class LayerNorms:
    """Adds up the squares of each layer's trained tensors while an engine updates them."""

    def __init__(self, tensor_names: Iterable[str]) -> None:
        self._layers = {layer: index for index, layer in enumerate(dict.fromkeys(map(layer_of, tensor_names)))}
        self._squares = torch.zeros(len(self._layers), len(LAYER_METRICS), dtype=torch.float64)

    @contextmanager
    def measuring(self, parts: Iterable[MasterPart]) -> Iterator[None]:
        """Wraps an optimizer step. The weights before it wait on the host, as a GPU may have no room for them."""
        before = [(part, part.weights.detach().to("cpu", copy=True), _square(part.gradient)) for part in parts]
        yield
        for part, old, of_gradient in before:
            new = part.weights.detach()
            squares = torch.stack([of_gradient, _square(new), _square(old.to(new.device).sub_(new))])
            self._squares[self._layers[layer_of(part.name)]] += squares.cpu()

    def metrics(self, world: World, grad_norm: float) -> dict[str, float]:
        """A collective. Engines hand over scaled or clipped gradients, which the whole norm scales back."""
        if not math.isfinite(grad_norm):
            return {}
        squares = world.sum(self._squares.to(world.device)).cpu()
        squares[:, 0] *= grad_norm**2 / (squares[:, 0].sum().item() or 1)
        return {
            f"{metric}/{layer}": norm
            for metric, norms in zip(LAYER_METRICS, squares.sqrt().T.tolist(), strict=True)
            for layer, norm in zip(self._layers, norms, strict=True)
        }


def _square(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1).float()
    return (flat @ flat).double()
