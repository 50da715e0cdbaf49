"""The config keys that declare MTP layers, under the names that each model family gives them."""

import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig

from distrain.errors import UserError
from distrain.models.overrides import Keys

_COUNT = re.compile(r"num_(mtp|nextn_predict)_(layers|modules)|mtp_num_(hidden_)?layers")
_TYPES = {"mtp_layer_types": "layer_types", "mtp_mlp_layer_types": "mlp_layer_types"}


def is_count(key: str) -> bool:
    return bool(_COUNT.fullmatch(key))


def without_mtp_keys(keys: Keys) -> Keys:
    """Less those that the MTP layers are built from."""
    kept = {key: value for key, value in keys.items() if not is_count(key) and key not in _TYPES}
    return {key: without_mtp_keys(value) if key == "text_config" else value for key, value in kept.items()}


def written_count(keys: Keys) -> int | None:
    """The number of MTP layers in a config's keys, or in overrides."""
    own = (value for key, value in (keys | (keys.get("text_config") or {})).items() if is_count(key))
    return next((value for value in own if value is not None), None)


def with_mtp_layers(config: PreTrainedConfig, model_class: Any, written: Keys) -> Keys:
    """The changes after which transformers builds the MTP layers from a config. `written` are the user's own keys."""
    text = config.get_text_config()
    counts = {key: value for key, value in vars(text).items() if is_count(key)}
    usual = 1 if "mtp" in str(model_class._keys_to_ignore_on_load_unexpected) else 0  # Qwen3-Next's config is silent
    depth = next(count for count in (written_count(written), written_count(counts), usual) if count is not None)
    if type(depth) is not int or depth < 1:
        raise UserError(
            "objective.mtp_weight is set, but this model has no multi-token prediction layers. Remove it, or add a "
            "layer that starts at random with model.config_overrides.num_mtp_layers=1."
        )
    wanted: Keys = dict.fromkeys([*counts, "num_mtp_layers"], depth)
    for key, of_decoder in _TYPES.items():
        if (types := getattr(text, of_decoder, None)) and len(getattr(text, key, None) or ()) != depth:
            wanted[key] = ["full_attention" if "full_attention" in types else types[-1]] * depth
    return {key: value for key, value in wanted.items() if getattr(text, key, None) != value}


def without_mtp_layers(config: PreTrainedConfig) -> Keys:
    """The changes after which a config declares no MTP layers."""
    text = config.get_text_config()
    counts = [key for key, value in vars(text).items() if value and is_count(key)]
    return {key: None if getattr(type(text), key, 0) is None else 0 for key in counts}


def chosen_mtp_keys(saved: Keys, config_class: type) -> Keys:
    """Of a saved config's keys, the counts of MTP layers that are not its class's defaults."""
    defaults = {field.default for field in dataclasses.fields(config_class) if is_count(field.name)}
    return {key: value for key, value in saved.items() if is_count(key) and value not in defaults}
