"""The transformers config and class that a recipe asks for."""

import difflib
import inspect
import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
import xxhash
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from distrain.data import ModelLimits
from distrain.errors import UserError
from distrain.models.source import ModelSource, locate
from distrain.recipe import ModelConfig
from distrain.recipe.classes import find_class

log = logging.getLogger(__name__)

VOCABULARY_MULTIPLE = 64


def model_limits(model: ModelConfig) -> ModelLimits:
    return ModelSpec(model).limits()


class ModelSpec:
    """A recipe's model before any weight is read: its config, its class and where it is stored."""

    def __init__(self, model: ModelConfig, moved_base: str | None = None) -> None:
        self.recipe = model
        self.own_class = _own_class(model.model_class)
        self.source: ModelSource | None = None
        if isinstance(model.config, dict):
            self.config = self._config_from_keys(model.config | model.config_overrides)
        else:
            key = "model.path" if model.path else "model.config"
            self.source = replace(locate(model.path or str(model.config), model.revision, key), moved_base=moved_base)
            self.source.lineage()
            self.config = self.config_at(self.source, model.config_overrides)
        self.model_class = self.class_for(self.config)
        written = (model.config if isinstance(model.config, dict) else {}) | model.config_overrides
        self._vocabulary_is_fixed = "vocab_size" in written
        if model.revision and not self.source:
            raise UserError("model.revision picks a version on the hub, but model.config is a dict. Remove it.")

    def limits(self) -> ModelLimits:
        text = self.config.get_text_config()
        pretrained = self.recipe.path is not None
        positions = next((getattr(text, key) for key in _POSITION_KEYS if getattr(text, key, None)), None)
        return ModelLimits(
            tokenizer_source=_tokenizer_folder(self.source) if self.source else None,
            vocab_size=text.vocab_size if pretrained or self._vocabulary_is_fixed else None,
            max_positions=positions if positions and positions > 0 else None,
            growable=pretrained,
        )

    def fit_to(self, tokenizer: Any) -> None:
        """Give the config the tokenizer's vocabulary and special tokens."""
        if tokenizer is None:
            return
        text = self.config.get_text_config()
        if self.recipe.path:
            text.vocab_size = max(text.vocab_size, len(tokenizer))
            changed = [kind for kind, token in self.recipe.special_tokens if token and kind != "pad"]
        else:
            if not self._vocabulary_is_fixed:
                text.vocab_size = math.ceil(len(tokenizer) / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
            if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
                text.pad_token_id = None
            changed = ["bos", "eos"]
        # The pad id stays as it is: an embedding's padding row gets no gradient, and it is often the stop token's.
        for kind in changed:
            token_id = getattr(tokenizer, f"{kind}_token_id")
            if token_id is not None or getattr(text, f"{kind}_token_id", None) not in range(text.vocab_size):
                setattr(text, f"{kind}_token_id", token_id)

    def config_at(self, source: ModelSource, overrides: dict[str, Any]) -> PreTrainedConfig:
        base = source.base if source.is_adapter else None
        if base:
            config = self.config_at(base, source.notes.get("config_overrides", {}) | overrides)
            config.get_text_config().vocab_size = source.notes.get("vocab_size", config.get_text_config().vocab_size)
            return config
        keys = _read_config(source)
        if keys.get("quantization_config"):
            raise UserError(
                f"{source.path} holds weights that are already quantized. Name the unquantized model instead, "
                "and set model.quantize to nf4, fp4 or int8."
            )
        config_class = self._config_class(keys, source)
        _refuse_unknown_keys(config_class, overrides, keys, "model.config_overrides")
        return _build(config_class, _overridden(keys, overrides), source)

    def class_for(self, config: PreTrainedConfig) -> type:
        if self.own_class:
            return self.own_class
        if is_native(type(config)) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if self.source and (reference := getattr(config, "auto_map", {}).get("AutoModelForCausalLM")):
            return self._remote_class(reference, self.source, "AutoModelForCausalLM")
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        raise UserError(f"{config.model_type} is not a causal language model. Choose one that is, such as llama.")

    @property
    def config_fingerprint(self) -> str:
        """Identifies the stored config by its content, less what a save changes."""
        assert self.source
        keys = _read_config(next(source for source in self.source.lineage() if not source.is_adapter))
        lasting = {key: value for key, value in keys.items() if not key.startswith("_") and key not in _SET_BY_A_SAVE}
        return xxhash.xxh3_64_hexdigest(json.dumps(lasting, sort_keys=True, default=str).encode())

    @property
    def notes(self) -> list[str]:
        if hasattr(self.config, "auto_map") and is_native(self.model_class):
            return [
                f"the model brings remote code; the native {self.model_class.__name__} of transformers runs instead"
            ]
        return []

    def _config_from_keys(self, keys: dict[str, Any]) -> PreTrainedConfig:
        config_class = self._config_class(keys, None)
        if not self.own_class and not {"architectures", "transformers_version"} & keys.keys():  # typed, not saved
            _refuse_unknown_keys(config_class, keys, {}, "model.config")
        return _build(config_class, keys, None)

    def _config_class(self, keys: dict[str, Any], source: ModelSource | None) -> type:
        model_type = keys.get("model_type")
        own = getattr(self.own_class, "config_class", None)
        if own and own is not PreTrainedConfig:
            return own
        if model_type in CONFIG_MAPPING:
            return CONFIG_MAPPING[model_type]
        if source and (reference := keys.get("auto_map", {}).get("AutoConfig")):
            return self._remote_class(reference, source, AutoConfig.__name__)
        if not model_type:
            raise UserError('The model\'s config has no model_type. Add one, such as "model_type": "llama".')
        nearest = difflib.get_close_matches(str(model_type).lower(), list(CONFIG_MAPPING.keys()), n=1, cutoff=0)
        raise UserError(f"transformers has no model_type {model_type!r}. The nearest is {nearest[0]}.")

    def _remote_class(self, reference: str, source: ModelSource, auto_class: str) -> type:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        while source.is_adapter and (base := source.base):
            source = base
        if not self.recipe.trust_remote_code:
            raise UserError(f"{source.path} needs its own code to run. Read it, then set model.trust_remote_code=true.")
        try:
            found = get_class_from_dynamic_module(reference, source.folder, revision=source.revision)
        except ImportError as error:
            raise UserError(
                f"The code of {source.path} does not run on transformers {transformers.__version__}: {error}. "
                "Fix a copy of it, and name that in model.path or model.model_class."
            ) from error
        found.register_for_auto_class(auto_class)  # so that the code is saved with the result
        return found


_SET_BY_A_SAVE = ("dtype", "torch_dtype", "transformers_version")
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def is_native(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _own_class(reference: Any) -> type | None:
    found = find_class(reference) if reference else None
    if found and not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UserError(f"model.model_class: {reference} must be a subclass of transformers.PreTrainedModel.")
    return found


def _tokenizer_folder(source: ModelSource) -> str:
    if source.is_adapter and not (Path(source.folder) / "tokenizer_config.json").is_file() and (base := source.base):
        return _tokenizer_folder(base)
    return str(Path(source.folder).parent) if Path(source.folder).is_file() else source.folder


def _read_config(source: ModelSource) -> dict[str, Any]:
    try:
        keys, _ = PreTrainedConfig.get_config_dict(source.folder, revision=source.revision)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the config of {source.folder}: {str(error).splitlines()[0]} Check the name; "
            "a gated model needs HF_TOKEN, and a machine without a network needs a local folder."
        ) from error
    if not keys:
        raise UserError(f"{source.folder} has no config.json. Name a model's folder, a run or a checkpoint.")
    return keys


def _overridden(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(keys)
    for key, value in overrides.items():
        both_dicts = isinstance(value, dict) and isinstance(keys.get(key), dict)
        merged[key] = _overridden(keys[key], value) if both_dicts else value
    if "rope_theta" in overrides and "rope_theta" in (merged.get("rope_parameters") or {}):
        merged["rope_parameters"] = merged["rope_parameters"] | {"rope_theta": merged.pop("rope_theta")}
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and keys.get("layer_types"):
        pattern = keys["layer_types"]
        merged["layer_types"] = [pattern[layer % len(pattern)] for layer in range(overrides["num_hidden_layers"])]
    return merged


def _refuse_unknown_keys(config_class: type, given: dict[str, Any], saved: dict[str, Any], key: str) -> None:
    """transformers keeps any key that it is given, so a typo would train another model than was meant."""
    known = {*saved, *dir(config_class), *inspect.signature(config_class).parameters, *config_class.attribute_map}  # type: ignore[attr-defined]
    for name in given.keys() - known - _READ_BY_MANY:
        if nearest := difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.85):
            raise UserError(f"{key}.{name} is not a key of {config_class.__name__}. The nearest is {nearest[0]}.")
        log.warning("%s.%s is not a key of %s; the model may not read it.", key, name, config_class.__name__)


# Keys that models or the base config read although a config class need not declare them.
_READ_BY_MANY = {
    *("head_dim", "rope_theta", "rope_scaling", "partial_rotary_factor", "tie_word_embeddings", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "num_key_value_heads", "attn_implementation"),
}


def _build(config_class: Any, keys: dict[str, Any], source: ModelSource | None) -> PreTrainedConfig:
    if isinstance(theta := (keys.get("rope_parameters") or {}).get("rope_theta", keys.get("rope_theta")), str):
        raise UserError(f"The model's rope_theta is the text {theta!r}. Write it as a number, without quotes.")
    try:
        config = config_class.from_dict(dict(keys))
    except Exception as error:  # each config validates in its own way, with its own exception
        raise UserError(f"The model's config is not valid: {' '.join(str(error).split())}") from error
    config.name_or_path = source.path if source else ""
    return config
