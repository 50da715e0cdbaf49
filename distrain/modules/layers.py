"""Finds the decoder layers and the linear layers of any architecture."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from distrain.modules.moe import moe_blocks
from distrain.modules.vision import Part, part_of


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The text model's repeated blocks, by name."""
    return {name: layer for name, layer in _repeated_blocks(model).items() if not part_of(model, name)}


def tower_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in _repeated_blocks(model).items() if part_of(model, name) == "tower"}


def _repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the outermost module lists."""
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{layer}." for layer in layers)):
            blocks = {f"{name}.{index}": block for index, block in module.named_children()}
            if all(any(block.children()) and not isinstance(block, nn.ModuleList | nn.ModuleDict) for block in module):
                layers |= blocks
    return layers


def parameters_outside_layers(model: nn.Module) -> list[nn.Parameter]:
    """A tower's are among them. Sharded engines gather these together, so ranks may run it unequally often."""
    inside = {id(parameter) for layer in decoder_layers(model).values() for parameter in layer.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in inside]


def linear_layers(model: Any, part: Part | None = None) -> dict[str, Any]:
    """The linear layers of the text model or of another part, by name, but for the head and the routers."""
    apart = {id(module) for block in moe_blocks(model) for module in block.router.modules()}
    apart.add(id(model.get_output_embeddings() or getattr(model, "lm_head", None)))
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and id(module) not in apart and not name.endswith("expert_gate")
        if part_of(model, name) == part
    }
