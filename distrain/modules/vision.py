"""The parts of a multimodal model that only images pass through: its tower, and its projector into the text model.

No architecture is named here. `modules.towers` finds what text passes by, and this tells those modules apart by shape.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

Part = Literal["tower", "projector", "audio"]
TRAINED_PARTS: dict[bool | str, tuple[Part, ...]] = {  # by `model.train_vision`
    False: (),
    "projector": ("projector",),
    True: ("projector", "tower"),
}
_FOR_SOUND = re.compile("audio|speech|sound|acoustic|semantic|talker|wav")


def is_for_sound(name: str) -> bool:
    return bool(_FOR_SOUND.search(name))


def mark_parts(model: Any, names: Collection[str]) -> None:
    """Notes on the model which part each of these modules and parameters is. Text passes through none of them."""
    modules, encoder = dict(model.named_modules()), model.get_encoder(modality="image")
    parts: dict[str, Part] = {}
    for name in names:
        is_tower = isinstance(modules.get(name), PreTrainedModel) or modules.get(name) is encoder
        parts[name] = "audio" if is_for_sound(name) else "tower" if is_tower else "projector"
    if not any(part == "projector" and name in modules for name, part in parts.items()):
        width = model.get_input_embeddings().weight.shape[1]
        for tower in [name for name, part in parts.items() if part == "tower"]:
            parts |= {f"{tower}.{child}": "projector" for child in _projectors_within(modules[tower], width)}
    vars(model)["vision_parts"] = parts


def _projectors_within(tower: nn.Module, width: int) -> Iterator[str]:
    """The modules that end at the text model's width, other than the tower's embedding and its own layers."""
    for name, child in tower.named_children():
        has_attention = any("Attention" in type(module).__name__ for module in child.modules())
        linear = [module for module in child.modules() if isinstance(module, nn.Linear)]
        if "embed" not in name and not has_attention and any(layer.out_features == width for layer in linear):
            yield name


def part_of(model: nn.Module, name: str) -> Part | None:
    """The part that a module or tensor lies in, by its name in the model or in an adapter. None for the text model."""
    parts, name = vars(model).get("vision_parts", {}), name.removeprefix("base_model.model.")
    return parts.get(max((root for root in parts if f"{name}.".startswith(f"{root}.")), key=len, default=""))


def has_vision(model: nn.Module) -> bool:
    return any(part != "audio" for part in vars(model).get("vision_parts", {}).values())


def vision_modules(model: nn.Module) -> set[nn.Module]:
    return {module for name, module in model.named_modules() if part_of(model, name)}


def vision_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if part_of(model, name)]


def patch_pixels(model: nn.Module) -> float:
    """The pixels that become one of the tower's tokens: what its first layer takes, in three colours."""
    layers = (module for name, module in model.named_modules() if part_of(model, name) in ("tower", "projector"))
    first = next((layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)), None)
    return first.weight[0].numel() / 3 if first else 1
