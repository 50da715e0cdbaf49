"""Finds the config and class that a recipe asks for, or that a stored model has."""

import difflib
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
import xxhash
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from distrain.data import ModelLimits
from distrain.errors import UserError
from distrain.models.architecture import Architecture, build_config, in_both_spellings
from distrain.models.continued_adapter import locate_adapter, with_settings_of
from distrain.models.hub import Hub
from distrain.models.meta import multimodal_class
from distrain.models.overrides import Keys, refuse_unknown_keys
from distrain.models.source import ModelSource, locate
from distrain.models.stored_formats import declared_format
from distrain.models.upcycle import upcycled_keys
from distrain.models.weights import FileWeights
from distrain.recipe import ModelConfig
from distrain.recipe.classes import find_code
from distrain.runtime.files import read_json

VOCABULARY_MULTIPLE = 64
_SET_BY_A_SAVE = ("dtype", "torch_dtype", "transformers_version")
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_TOKEN_ROWS = re.compile(r".*\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.base_layer)?\.weight")


def model_limits(model: ModelConfig) -> ModelLimits:
    return ModelSpec(model).limits()


class ModelSpec:
    """A recipe's model before any weight is read: its config, its class and where it is stored."""

    def __init__(
        self, model: ModelConfig, moved_base: str | None = None, hub: Hub | None = None, key: str = "model.path"
    ) -> None:
        self.hub = hub or Hub()
        self.adapter = locate_adapter(model, self.hub, moved_base)  # the stored one that goes on training
        self.recipe = model = with_settings_of(self.adapter, model) if self.adapter else model
        self.own_class = _own_class(model.model_class)
        self.source: ModelSource | None = None
        self.changes: Keys = {}  # to a pretrained model's config, by `fit_to`
        if isinstance(model.config, dict):
            self.architecture = self._from_keys(model.config, model.config_overrides)
        else:
            key = key if model.path else "model.config"
            source = self.adapter and self.adapter.base
            source = source or locate(model.path or str(model.config), model.revision, key, self.hub)
            self.source = replace(source, moved_base=moved_base)
            self.source.lineage()
            self.architecture = self.architecture_at(self.adapter or self.source).changed(model.config_overrides)
        if model.upcycle is not None:
            self.architecture = self._from_keys(upcycled_keys(self.architecture, model.upcycle), {})
        written = (model.config if isinstance(model.config, dict) else {}) | model.config_overrides
        self._vocabulary_is_fixed = "vocab_size" in written
        if model.revision and not self.source:
            raise UserError("model.revision picks a version on the hub, but model.config is a dict. Remove it.")

    @property
    def config(self) -> PreTrainedConfig:
        return self.architecture.config

    @property
    def model_class(self) -> Any:
        return self.architecture.model_class

    def limits(self) -> ModelLimits:
        text = self.config.get_text_config()
        pretrained = self.recipe.path is not None
        positions = next((getattr(text, key) for key in _POSITION_KEYS if getattr(text, key, None)), None)
        return ModelLimits(
            tokenizer_source=_tokenizer_folder(self.adapter or self.source) if self.source else None,
            vocab_size=text.vocab_size if pretrained or self._vocabulary_is_fixed else None,
            max_positions=positions if positions and positions > 0 else None,
            growable=pretrained,
        )

    def fit_to(self, tokenizer: Any) -> None:
        """Gives the config the tokenizer's vocabulary and special tokens."""
        if self.recipe.path is None:
            self.architecture = self._as_new_model(tokenizer)
        elif tokenizer is not None:
            if not self.recipe.lora or self.recipe.lora.train_tokens:
                self.architecture = self.architecture.with_vocabulary(max(self.architecture.vocabulary, len(tokenizer)))
            kinds = [kind for kind, token in self.recipe.special_tokens if token and kind != "pad"]
            self.changes = _token_ids(self.config.get_text_config(), tokenizer, kinds)
            self.architecture = self.architecture.changed(self.changes)

    def _as_new_model(self, tokenizer: Any) -> Architecture:
        config, text = self.config, self.config.get_text_config()
        if tokenizer is not None:
            if not self._vocabulary_is_fixed:
                text.vocab_size = math.ceil(len(tokenizer) / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
            if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
                text.pad_token_id = None
            text.update(_token_ids(text, tokenizer, ["bos", "eos"]))
        keys = in_both_spellings(text if self.model_class.config_class is type(text) else config)
        if is_native(self.model_class):
            keys.pop("auto_map", None)
        return Architecture(self.model_class, config, keys | {"architectures": [self.model_class.__name__]}, True)

    def architecture_at(self, source: ModelSource) -> Architecture:
        """As `source` was saved. An adapter has its base's, with the changes that its run made."""
        if source.is_adapter and source.base:
            architecture, notes = self.architecture_at(source.base), source.notes
            architecture = architecture.changed(notes.get("config_overrides", {}))
            vocabulary = notes.get("vocab_size") or _token_rows_in(source) or architecture.vocabulary
            return architecture.with_vocabulary(vocabulary).changed(notes.get("config_changes", {}))
        keys = read_config(source)
        if self.recipe.path:
            declared_format(keys, source.folder, source.path)  # refuses one that cannot be read, before any download
        for part in (keys, keys.get("text_config") or {}):  # weights are dequantized as they are read
            part.pop("quantization_config", None)
        return self._architecture(keys, source)

    @property
    def config_fingerprint(self) -> str:
        """Identifies the stored config by its content, less what a save changes."""
        assert self.source
        keys = read_config(next(source for source in self.source.lineage() if not source.is_adapter))
        return xxhash.xxh3_64_hexdigest(json.dumps(_lasting(keys), sort_keys=True).encode())

    @property
    def notes(self) -> list[str]:
        if hasattr(self.config, "auto_map") and is_native(self.model_class):
            return [
                f"the model brings remote code; the native {self.model_class.__name__} of transformers runs instead"
            ]
        return []

    def _from_keys(self, keys: Keys, overrides: Keys) -> Architecture:
        typed = keys | overrides
        if not self.own_class and not {"architectures", "transformers_version"} & typed.keys():  # typed, not saved
            refuse_unknown_keys(self._config_class(typed, None), typed, {}, "model.config")
            return self._architecture(typed, None)
        return self._architecture(typed, None) if self.own_class else self._architecture(keys, None).changed(overrides)

    def _architecture(self, keys: Keys, source: ModelSource | None) -> Architecture:
        config = build_config(self._config_class(keys, source), keys, source.path if source else "")
        named = (keys.get("architectures") or [""])[0]
        model_class = self.own_class or self._class_for(config, named, source)
        if self.own_class:
            keys = keys | {"model_type": config.model_type}
        # Such as a base saved without its head. A name that transformers lacks is that of the base's remote code.
        if self.own_class or not named or (hasattr(transformers, named) and "ForCausalLM" not in named):
            keys = keys | {"architectures": [model_class.__name__]}
        return Architecture(model_class, config, keys)

    def _class_for(self, config: PreTrainedConfig, named: str, source: ModelSource | None) -> type:
        """The class that the config names. Else a trained model's is the one with towers, and a new model's is not."""
        wrapper = is_native(type(config)) and not config.is_encoder_decoder and multimodal_class(type(config))
        classes = [cls for cls in (wrapper, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) if cls]
        reference = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
        if source and reference and not (classes and is_native(type(config))):
            return self._remote_class(reference, source, "AutoModelForCausalLM")
        if not classes:
            raise UserError(f"{config.model_type} has no causal text decoder. Choose a model that has, such as llama.")
        return next((cls for cls in classes if cls.__name__ == named), classes[0]) if self.recipe.path else classes[-1]

    def _config_class(self, keys: dict[str, Any], source: ModelSource | None) -> type:
        model_type = keys.get("model_type")
        own = getattr(self.own_class, "config_class", None)
        if own and own is not PreTrainedConfig:
            return own
        if model_type == "mistral" and source and "layer_types" in keys:
            return CONFIG_MAPPING["ministral"]  # as AutoConfig does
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

        if not self.recipe.trust_remote_code:
            raise UserError(f"{source.path} needs its own code to run. Read it, then set model.trust_remote_code=true.")
        try:
            found = get_class_from_dynamic_module(reference, source.folder)
        except ImportError as error:
            raise UserError(
                f"The code of {source.path} does not run on transformers {transformers.__version__}: {error}. "
                "Fix a copy of it, and name that in model.path or model.model_class."
            ) from error
        found.register_for_auto_class(auto_class)  # so that the code is saved with the result
        return found


def is_native(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _own_class(reference: Any) -> type | None:
    found = find_code(reference, "model.model_class") if reference else None
    if found and not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UserError(f"model.model_class: {reference} must be a subclass of transformers.PreTrainedModel.")
    return found


def _tokenizer_folder(source: ModelSource) -> str:
    if source.is_adapter and not (Path(source.folder) / "tokenizer_config.json").is_file() and (base := source.base):
        return _tokenizer_folder(base)
    return str(Path(source.folder).parent) if Path(source.folder).is_file() else source.folder


def _token_ids(config: PreTrainedConfig, tokenizer: Any, kinds: list[str]) -> Keys:
    """The pad id is never among them: an embedding's padding row gets no gradient, and it is often the stop token's."""
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in kinds}
    is_valid = {key: getattr(config, key, None) in range(config.vocab_size) for key in ids}
    return {key: value for key, value in ids.items() if value is not None or not is_valid[key]}


def _token_rows_in(adapter: ModelSource) -> int | None:
    """PEFT saves the embeddings with an adapter if they were resized."""
    headers = FileWeights(adapter.weight_files()).headers
    return next((header.shape[0] for name, header in headers.items() if _TOKEN_ROWS.fullmatch(name)), None)


def read_config(source: ModelSource) -> Keys:
    path = Path(source.folder) if Path(source.folder).is_file() else Path(source.folder, "config.json")
    try:
        return dict(read_json(path))
    except FileNotFoundError:
        raise UserError(f"{source.path} has no config.json. Name a model's folder, a run or a checkpoint.") from None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Correct it, or download it again.") from error


def _lasting(keys: Keys) -> Keys:
    kept = {key: value for key, value in keys.items() if not key.startswith("_") and key not in _SET_BY_A_SAVE}
    return {key: _lasting(value) if isinstance(value, dict) else value for key, value in kept.items()}
