"""Changes the keys of a config.json so that only what an override names changes.

One setting can have several spellings, which differ between transformers 4 and 5. An override is written in the one
that the config uses already: a second spelling would hide the first, and the base's other readers might not know it.
"""

import copy
from typing import Any

from distrain.errors import UserError

Keys = dict[str, Any]

ROPE_KEYS = ("rope_parameters", "rope_scaling")
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # transformers 5 moved these into rope_parameters


def overridden(keys: Keys, overrides: Keys, config: Any) -> Keys:
    """`config` was built from `keys`. A key of a multimodal model's text model needs no `text_config.` before it."""
    keys, overrides, text = copy.deepcopy(keys), dict(overrides), config.get_text_config()
    if getattr(config, "text_config", None) is text and isinstance(keys.get("text_config"), dict):
        outer = {*keys, *vars(config)}
        for_text = {key: value for key, value in overrides.items() if key not in outer or _is_text_key(key, text)}
        overrides = {key: value for key, value in overrides.items() if key in outer}
        overrides["text_config"] = for_text | overrides.get("text_config", {})
    for key, value in overrides.items():
        if key in ROPE_KEYS or (key in _BESIDE_SCALING and keys.get("rope_parameters")):
            _set_rope(keys, value if key in ROPE_KEYS else {key: value})
        elif isinstance(value, dict) and key in config.sub_configs and getattr(config, key, None) is not None:
            keys[key] = overridden(keys.get(key) or {}, value, getattr(config, key))
        else:
            for spelling in _spellings(key, keys, config.attribute_map):
                keys[spelling] = _merged(keys.get(spelling), value)
    if "num_hidden_layers" in overrides:
        for key in {"layer_types", "mlp_layer_types"} - overrides.keys():
            if pattern := keys.get(key):
                keys[key] = [pattern[layer % len(pattern)] for layer in range(overrides["num_hidden_layers"])]
    return keys


def _is_text_key(key: str, text: Any) -> bool:
    return key in vars(text) and key not in ("architectures", "model_type")


def _spellings(key: str, keys: Keys, aliases: dict[str, str]) -> list[str]:
    aliases = aliases | {"torch_dtype": "dtype"}
    return [name for name in keys if aliases.get(name, name) == aliases.get(key, key)] or [key]


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _set_rope(keys: Keys, changes: Keys | None) -> None:
    """None turns the scaling off."""
    if changes is not None and not isinstance(changes, dict):
        raise UserError('rope_scaling and rope_parameters take a dict, such as {"rope_type": "yarn", "factor": 4.0}.')
    spelling = "rope_parameters" if keys.get("rope_parameters") else "rope_scaling"
    rope, changes = keys.get(spelling) or {}, changes and dict(changes)
    if changes and any(isinstance(value, dict) for value in changes.values()):  # by layer type
        keys["rope_parameters"] = _merged(keys.get("rope_parameters"), changes)
        return
    if changes and spelling == "rope_scaling":
        keys |= {key: changes.pop(key) for key in _BESIDE_SCALING if key in changes}
    part = rope.get("full_attention") or rope  # sliding windows never see a long context
    if changes is None:
        for key in [key for key in part if key not in _BESIDE_SCALING and "mrope" not in key]:
            del part[key]
        changes = {"rope_type": "default"} if part else {}
    if kind := changes.get("rope_type", changes.get("type")):
        changes |= {key: kind for key in ("rope_type", "type") if key in part}
    part |= changes
    keys[spelling] = rope or None
    if spelling == "rope_parameters" and keys.get("rope_scaling"):  # it has both spellings
        keys["rope_scaling"] = {key: value for key, value in part.items() if key not in _BESIDE_SCALING}
    keys |= {key: changes[key] for key in _BESIDE_SCALING if key in changes and key in keys}
