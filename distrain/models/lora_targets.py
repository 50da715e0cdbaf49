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
from distrain.recipe import LoraConfig


def peft_settings(
    model: Any, lora: LoraConfig, token_ids: Sequence[int], saved: Collection[str] = ()
) -> dict[str, Any]:
    """Arguments for `peft.LoraConfig`. Names are full: PEFT would let a short one catch routers and experts.

    `saved` names the tensors of the checkpoint that the run goes on from, whose adapters stay.
    """
    also_train = _modules_to_train(model, lora.also_train)
    layers = {name: layer for name, layer in _targets(model, lora, saved).items() if not _inside(name, also_train)}
    fused = _fused_experts(model, lora) if lora.experts else []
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


def _targets(model: Any, lora: LoraConfig, saved: Collection[str]) -> dict[str, Any]:
    routed = [f"{block.name}.experts" for block in moe_blocks(model)]
    layers = {name: layer for name, layer in linear_layers(model).items() if lora.experts or not _inside(name, routed)}
    layers = {name: layer for name, layer in layers.items() if _is_one_matmul(layer) and _peft_accepts(model, name)}
    if layers and not (layers := {name: layers[name] for name in _found_again_by_peft(model, layers)}):
        raise UserError("PEFT would misname this model's layers as it loads an adapter for it. Remove model.lora.")
    passed_by = {name for name in read_directly(model) if f"base_model.model.{name}.lora_A.weight" not in saved}
    layers = {name: layer for name, layer in layers.items() if name not in passed_by}
    if lora.targets in (None, ("all-linear",)):
        return layers
    _refuse_passed_by(lora.targets or (), layers, passed_by & linear_layers(model).keys())
    if not _is_tied(model):  # the head can be named, unless merging its adapter would change the embedding too
        layers |= {name: model.get_submodule(name) for name in _token_layers(model)[1:]}
    matched = patterns.select(lora.targets or (), layers, "model.lora.targets", "linear layer")
    return {name: layer for name, layer in layers.items() if name in matched}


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


def unlearnable_stops(stop_ids: Sequence[int], config: Any, read_head: Callable[[], torch.Tensor]) -> list[int]:
    """Stop tokens that adapters could not teach while their row in the head is frozen.

    The model was never trained to give a token that is not its own EOS, or whose row is like an unused neighbour's.
    """
    if not stop_ids:
        return []
    own = getattr(config.get_text_config(), "eos_token_id", None)
    own = own if isinstance(own, list) else [own]
    head_VD = read_head().float()
    return [token for token in stop_ids if token not in own or token >= len(head_VD) or _has_twin(head_VD, token)]


def _has_twin(head_VD: torch.Tensor, token: int) -> bool:
    distance_V = torch.cdist(head_VD[token][None], head_VD, compute_mode="donot_use_mm_for_euclid_dist")[0]
    typical = distance_V.median()
    distance_V[token] = torch.inf
    return bool(distance_V.min() <= 0.1 * typical)
