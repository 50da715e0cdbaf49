"""Which layers get adapters, and which tokens' rows train beside them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from distrain.errors import UserError
from distrain.models.direct_reads import read_directly
from distrain.modules import patterns
from distrain.modules.layers import linear_layers
from distrain.modules.moe import expert_matrices, is_fused, moe_blocks
from distrain.modules.vision import Part, part_of
from distrain.recipe import LoraConfig


def peft_settings(
    model: Any, lora: LoraConfig, token_ids: Sequence[int], saved: Collection[str] = (), vision: Sequence[Part] = ()
) -> dict[str, Any]:
    """Arguments for `peft.LoraConfig`. Names are full: PEFT would let a short one catch routers and experts.

    `saved` names the tensors of the checkpoint that the run goes on from, whose adapters stay. `vision` are the
    parts that train besides the text model.
    """
    also_train = _modules_to_train(model, lora.also_train)
    of_vision = {name: layer for part in vision for name, layer in _vision_targets(model, lora, part).items()}
    layers = _targets(model, lora, saved, of_vision)
    layers = {name: layer for name, layer in layers.items() if not _inside(name, also_train)}
    fused = _fused_experts(model, lora) if lora.experts else []
    bare = [name for name in _bare_projections(model, vision) if not _inside(name, also_train)]
    if lora.dropout or lora.dora:  # PEFT has neither for a bare matrix, so its module trains in full
        also_train += sorted({name.rpartition(".")[0] for name in bare})
    else:
        fused += bare
    if not layers and not fused:
        raise UserError("model.lora.also_train covers every layer that would get an adapter. Remove model.lora.")
    ends = _token_layers(model)
    tied = _is_tied(model)
    frozen_ends = [name for name in ends[: 1 if tied else 2] if name not in also_train]
    trains_tied = tied and any(name in also_train for name in ends)
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": list(layers),
        "target_parameters": fused or None,
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "modules_to_save": also_train or None,
        "ensure_weight_tying": trains_tied,
        "trainable_token_indices": (
            {name: list(token_ids) for name in frozen_ends} if token_ids and frozen_ends and not trains_tied else None
        ),
    }


def _targets(model: Any, lora: LoraConfig, saved: Collection[str], of_vision: dict[str, Any]) -> dict[str, Any]:
    routed = [f"{block.name}.experts" for block in moe_blocks(model)]
    layers = {name: layer for name, layer in linear_layers(model).items() if lora.experts or not _inside(name, routed)}
    layers = {name: layer for name, layer in layers.items() if _is_one_matmul(layer) and _peft_accepts(model, name)}
    if layers and not (layers := {name: layers[name] for name in _found_again_by_peft(model, layers)}):
        raise UserError("PEFT would misname this model's layers as it loads an adapter for it. Remove model.lora.")
    passed_by = {name for name in read_directly(model) if f"base_model.model.{name}.lora_A.weight" not in saved}
    layers = {name: layer for name, layer in layers.items() if name not in passed_by}
    if lora.targets in (None, ("all-linear",)):
        return layers | of_vision
    _refuse_passed_by(lora.targets or (), layers, passed_by & linear_layers(model).keys())
    if not _is_tied(model):  # the head can be named, unless merging its adapter would change the embedding too
        layers |= {name: model.get_submodule(name) for name in _token_layers(model)[1:]}
    matched = patterns.select(lora.targets or (), layers | of_vision, "model.lora.targets", "linear layer")
    return {name: layer for name, layer in layers.items() if name in matched} | of_vision


def _vision_targets(model: Any, lora: LoraConfig, part: Part) -> dict[str, Any]:
    """The layers of a tower or projector that `targets` match. If they match none, as names differ there, all."""
    attention = [name for name, module in model.named_modules() if isinstance(module, nn.MultiheadAttention)]
    passed_by = read_directly(model)
    layers = {
        name: layer
        for name, layer in linear_layers(model, part).items()
        if type(layer).forward is nn.Linear.forward and name not in passed_by and not _inside(name, attention)
    }
    wanted = [target for target in lora.targets or () if not target.startswith("!")]
    excepted = [target[1:] for target in lora.targets or () if target.startswith("!")]
    names = [name for name in layers if any(patterns.matches(target, name) for target in wanted)] or list(layers)
    names = [name for name in names if not any(patterns.matches(target, name) for target in excepted)]
    return {name: layers[name] for name in _found_again_by_peft(model, names)}


def _bare_projections(model: Any, vision: Sequence[Part]) -> list[str]:
    """The matrices of a projector that has no linear layer, such as Gemma 3's."""
    if "projector" not in vision or linear_layers(model, "projector"):
        return []
    in_modules = ((name, p) for name, p in model.named_parameters() if part_of(model, name.rpartition(".")[0]))
    return [name for name, p in in_modules if p.ndim == 2 and part_of(model, name) == "projector"]


def _refuse_passed_by(targets: Sequence[str], layers: Collection[str], passed_by: Collection[str]) -> None:
    for target in targets:
        matched = {name for name in [*layers, *passed_by] if patterns.matches(target, name)}
        if matched and matched.isdisjoint(layers):
            raise UserError(
                f"model.lora.targets: the model reads the weight of {min(matched)} without calling that layer, so an "
                f"adapter there would never train. Remove {target!r}."
            )


def _is_one_matmul(layer: Any) -> bool:
    """A subclass of `nn.Linear` may cut its weight into groups, which LoRA's update would not follow."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    with suppress(RuntimeError, IndexError, TypeError):
        return layer(torch.empty(3, layer.in_features, device="meta")).shape == (3, layer.out_features)
    return False


def _peft_accepts(model: Any, name: str) -> bool:
    """In some model types with Mamba layers, PEFT refuses an adapter on anything named `out_proj`."""
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(SimpleNamespace(peft_type="LORA"), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _found_again_by_peft(model: Any, names: Iterable[str]) -> list[str]:
    """PEFT applies the base's renamings to an adapter as it loads it, and loses a layer that one catches by mistake."""
    import peft
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    keys = {name: [f"base_model.model.{name}.lora_{half}.weight" for half in "AB"] for name in names}
    loaded = convert(model, peft.LoraConfig(), {key: torch.empty(1, 1) for pair in keys.values() for key in pair})
    return [name for name, pair in keys.items() if pair[0] in loaded]


def _modules_to_train(model: Any, wanted: Sequence[str]) -> list[str]:
    names = [name for name, module in model.named_modules() if name and any(True for _ in module.parameters())]
    matched = patterns.select(wanted, names, "model.lora.also_train", "module")
    return [name for name in names if name in matched and name.rpartition(".")[0] not in matched]


def _inside(name: str, modules: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _fused_experts(model: Any, lora: LoraConfig) -> list[str]:
    blocks = moe_blocks(model)
    if not blocks:
        raise UserError("model.lora.experts is set, but this model has no experts. Remove it.")
    fused = [block for block in blocks if is_fused(block.experts)]
    if fused and (lora.dropout or lora.dora):
        raise UserError(
            "PEFT has no dropout or DoRA for fused experts. Remove model.lora.dropout and .dora, or .experts."
        )
    return [f"{block.name}.experts.{matrix}" for block in fused for matrix in expert_matrices(block.experts)]


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is getattr(model.get_output_embeddings(), "weight", None)


def _token_layers(model: Any) -> list[str]:
    """The names of the embedding and the head."""
    names = {id(module): name for name, module in model.named_modules()}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [names[id(end)] for end in ends if isinstance(end, nn.Embedding | nn.Linear)]


def unlearnable_stops(
    stop_ids: Sequence[int], own: Collection[int], read_head: Callable[[], torch.Tensor]
) -> list[int]:
    """Stop tokens that adapters could not teach while their row in the head is frozen.

    The model was never trained to give one that is not its `own`, or whose row is like an unused neighbour's.
    """
    if not stop_ids:
        return []
    head_VD = read_head().float()
    return [token for token in stop_ids if token not in own or token >= len(head_VD) or _has_twin(head_VD, token)]


def _has_twin(head_VD: torch.Tensor, token: int) -> bool:
    distance_V = torch.cdist(head_VD[token][None], head_VD, compute_mode="donot_use_mm_for_euclid_dist")[0]
    typical = distance_V.median()
    distance_V[token] = torch.inf
    return bool(distance_V.min() <= 0.1 * typical)
