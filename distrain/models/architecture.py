"""A model's class and config, and the config.json that a result gets for them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import transformers
from transformers import PreTrainedConfig

from distrain.errors import UserError
from distrain.models.meta import build_meta_model, is_multimodal, towers_of
from distrain.models.overrides import Keys, overridden
from distrain.modules.mtp import is_mtp
from distrain.modules.vision import has_vision, is_for_sound


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model, without its weights."""

    model_class: Any
    config: PreTrainedConfig
    keys: Keys  # the config as it was stored or typed, with the run's changes
    has_towers: bool = False  # whether a multimodal model is built whole
    has_vision: bool = False  # whether it is built with the parts for images, at least
    has_mtp: bool = False  # whether it is built with the multi-token prediction layers that its config declares

    def changed(self, changes: Keys) -> "Architecture":
        if not changes:
            return self
        keys = overridden(self.keys, changes, self.config)
        return replace(self, keys=keys, config=build_config(type(self.config), keys, self.config.name_or_path))

    def for_images(self, name: str) -> "Architecture":
        """With its tower. `name` is the model's, for the refusal of one that has none."""
        if not (is_multimodal(self.model_class) and has_vision(self.meta_model(with_vision=True))):
            raise UserError(
                f"There are rows with images, but {name} is a {self.model_class.__name__}, which takes none. "
                "Choose a vision-language model of transformers, or leave those rows out."
            )
        return replace(self, has_vision=True)

    def meta_model(self, *, with_vision: bool = False) -> Any:
        return build_meta_model(
            self.model_class,
            self.config,
            with_towers=self.has_towers,
            with_vision=with_vision or self.has_vision,
            with_mtp=self.has_mtp,
        )

    def holding(self, names: Collection[str]) -> "Architecture":
        """The form of the model that has a place for these trained tensors."""
        return replace(self._with_towers_of(names), has_mtp=self.has_mtp or any(map(is_mtp, names)))

    def _with_towers_of(self, names: Collection[str]) -> "Architecture":
        """Tensors may be named for the text class, which `AutoModelForCausalLM` loads, or lie partly in the towers."""
        if not is_multimodal(self.model_class):
            return self
        parts = {part for name in names for part in name.split(".")}
        if held := parts & set(towers_of(self.model_class, self.config)):
            return replace(self, has_vision=True, has_towers=self.has_towers or any(map(is_for_sound, held)))
        if self.has_vision:
            return self
        text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), self.model_class)
        is_whole = parts & {"language_model", "text_model"} or all(map(is_mtp, names))
        return self if is_whole else replace(self, model_class=text_class)

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    def with_vocabulary(self, size: int) -> "Architecture":
        """Per-layer embeddings that covered the whole vocabulary go on covering it."""
        text = self.config.get_text_config()
        keys = [key for key in ("vocab_size", "vocab_size_per_layer_input") if getattr(text, key, 0) == self.vocabulary]
        return self if size == self.vocabulary else self.changed(dict.fromkeys(keys, size))


def build_config(config_class: Any, keys: Keys, name: str) -> PreTrainedConfig:
    if isinstance(theta := (keys.get("rope_parameters") or {}).get("rope_theta", keys.get("rope_theta")), str):
        raise UserError(f"The model's rope_theta is the text {theta!r}. Write it as a number, without quotes.")
    try:
        config = config_class.from_dict(_decoded(keys))
    except Exception as error:  # each config validates in its own way, with its own exception
        raise UserError(f"The model's config is not valid: {' '.join(str(error).split())}") from error
    config.name_or_path = name
    return config


def _decoded(value: Any) -> Any:
    """A copy, with infinities as floats: transformers 5 stores them as `{"__float__": "Infinity"}`."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {k: _decoded(v) for k, v in value.items()}
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def in_both_spellings(config: PreTrainedConfig) -> Keys:
    """The keys of a new model's config, such that transformers 4 reads the same model from them as 5."""
    keys = json.loads(config.to_json_string())
    keys |= {alias: keys[key] for alias, key in config.attribute_map.items() if key in keys and "expert" in key}
    if "rope_theta" in (rope := dict(keys.get("rope_parameters") or {})):
        keys |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        keys |= {"rope_scaling": rope} if rope["rope_type"] != "default" else {}
    return keys
