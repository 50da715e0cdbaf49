"""Refuses a base whose files lack a weight of its own architecture, which would otherwise start at random."""

import re
from collections.abc import Collection

import transformers

from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.meta import build_meta_model
from distrain.models.mtp_config import written_count
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec, is_native, read_config
from distrain.models.stored_formats import unreadable
from distrain.modules.moe import ROUTER_BIASES
from distrain.modules.mtp import is_mtp, mtp_layers

_INTEGERS = ("I8", "U8", "I32")


def require_weights(lazy_model: LazyModel, source: ModelSource, spec: ModelSpec, missing: Collection[str]) -> None:
    """Of the `missing` tensors, only those that the user's own class or overrides add may start from the seed."""
    _refuse_integer_weights(lazy_model, source)
    missing = [name for name in missing if not _is_optional(lazy_model, name)]
    if mtp_layers(lazy_model.model):
        _require_mtp_layers(lazy_model, source, spec, list(filter(is_mtp, missing)))
        missing = [name for name in missing if not is_mtp(name)]
    if not missing:
        return
    if len(missing) * 2 > len(lazy_model.stock_names):
        raise UserError(
            f"{source.path} has no weights for most of {lazy_model.model_class.__name__}, such as {missing[0]}. "
            "Check model.path, model.config_overrides and model.model_class."
        )
    head, expected = lazy_model.model.get_output_embeddings(), _names_in_the_base(source, spec)
    if head is not None and (name := lazy_model.name_of(head.weight)) in missing:
        raise UserError(
            f"{source.path} has no {name}, so its head would be random: it was saved without its head, or as a "
            "classifier. Name the language model that it was made from. If its embedding is also its head, set "
            "model.config_overrides.tie_word_embeddings=true."
        )
    if lost := [name for name in missing if name in expected]:
        raise UserError(
            f"{source.path} lacks {len(lost):,} of its tensors, which would be random: {', '.join(lost[:5])}. "
            "Download or copy the model again, or correct its config.json."
        )


def _require_mtp_layers(lazy_model: LazyModel, source: ModelSource, spec: ModelSpec, missing: list[str]) -> None:
    """Only whole layers may be new, if an override asks for them and they train in full."""
    if not missing:
        return
    layers = tuple({".".join(name.split(".")[:2]) + "." for name in missing})
    if any(name.startswith(layers) and lazy_model.is_in(lazy_model.base, name) for name in lazy_model.stock_names):
        raise UserError(
            f"{source.path} lacks {missing[0]} of its multi-token prediction layers, which would be random. "
            "Download or copy the model again, or remove objective.mtp_weight."
        )
    if spec.recipe.lora or spec.recipe.quantize or not written_count(spec.recipe.config_overrides):
        raise UserError(
            f"objective.mtp_weight is set, but the files of {source.path} lack multi-token prediction layers. Remove "
            "it; or add a layer that starts at random with model.config_overrides.num_mtp_layers=1, and train without "
            "model.lora and model.quantize."
        )


def _refuse_integer_weights(lazy_model: LazyModel, source: ModelSource) -> None:
    """Quantized weights that no config declares."""
    if base := lazy_model.base:
        weights = [name for name in lazy_model.parameter_names if lazy_model.tensors[name].is_floating_point()]
        for key in (key for name in weights for key in base.stored_names(name)):
            if base.stored.headers[key].dtype in _INTEGERS:
                raise unreadable(source.path, f"stores {key} as integers, in a format that its config does not name")


def _is_optional(lazy_model: LazyModel, name: str) -> bool:
    """Whether the model computes it itself, as it does masks and sinusoidal positions."""
    model = lazy_model.model
    ignored = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    if name not in lazy_model.parameter_names:
        return not name.endswith(ROUTER_BIASES)
    is_head = lazy_model.tensors[name] is getattr(model.get_output_embeddings(), "weight", None)
    return not is_head and any(re.search(pattern, name) for pattern in ignored)


def _names_in_the_base(source: ModelSource, spec: ModelSpec) -> Collection[str]:
    """The tensors of the class that the base was saved from, without the recipe's overrides."""
    stored = spec.architecture_at(source)
    model_class = stored.model_class
    if spec.own_class and not is_native(model_class):
        saved = read_config(next(each for each in source.lineage() if not each.is_adapter)).get("architectures") or ()
        if model_class.__name__ not in saved:
            model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(stored.config), None)
    return build_meta_model(model_class, stored.config, with_vision=True).state_dict().keys() if model_class else ()
