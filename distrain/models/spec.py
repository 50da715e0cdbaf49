"""The model that a recipe asks for, or that is stored somewhere, before any weight is read."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash
from transformers import PreTrainedConfig

from distrain.data import ModelLimits
from distrain.data.images.loading import has_processor
from distrain.data.limits import padded_vocabulary
from distrain.errors import UserError
from distrain.models.architecture import Architecture, in_both_spellings
from distrain.models.classes import ClassFinder, is_native
from distrain.models.config_keys import refuse_idle_keys
from distrain.models.continued_adapter import locate_adapter, with_settings_of
from distrain.models.hub import Hub
from distrain.models.meta import multimodal_class
from distrain.models.mtp_config import chosen_mtp_keys, with_mtp_layers, without_mtp_keys, without_mtp_layers
from distrain.models.overrides import Keys
from distrain.models.source import ModelSource, locate
from distrain.models.stored_formats import declared_format
from distrain.models.upcycle import upcycled_keys
from distrain.models.weights import FileWeights
from distrain.recipe import ModelConfig, Recipe
from distrain.recipe.model_keys import CREDENTIAL_KEYS
from distrain.runtime.files import read_json

_SAVED_WITH = {"architectures", "transformers_version"}  # a config that was typed has neither
_PICK_THE_CLASS = ("model_type", "architectures", "auto_map")
_SET_BY_A_SAVE = ("dtype", "torch_dtype", "transformers_version")
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_TOKEN_ROWS = re.compile(r".*\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.base_layer)?\.weight")


def may_have_mtp_layers(recipe: Recipe) -> bool:
    """Whether its config may ask for them. A branch keeps its origin's keys, also if it stops training the layers."""
    return bool(recipe.objective.mtp_weight or recipe.checkpoint.resume_from)


def model_limits(model: ModelConfig, *, has_mtp: bool = False) -> ModelLimits:
    spec = ModelSpec(model)
    spec.require_as_named(has_mtp=has_mtp)
    return spec.limits()


class ModelSpec:
    """A recipe's model before any weight is read: its config, its class and where it is stored."""

    def __init__(
        self, model: ModelConfig, moved_base: str | None = None, hub: Hub | None = None, key: str = "model.path"
    ) -> None:
        self.hub, self._overrides = hub or Hub(), model.config_overrides  # without those of a stored adapter
        self.adapter = locate_adapter(model, self.hub, moved_base)  # the stored one that goes on training
        self.recipe = model = with_settings_of(self.adapter, model) if self.adapter else model
        self._classes = ClassFinder(model)
        self.own_class = self._classes.own_class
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
        self._named = self.architecture  # as the recipe names it, before upcycling and `fit_to`
        if model.upcycle is not None:
            self.architecture = self._classes.architecture(upcycled_keys(self.architecture, model.upcycle), None)
        written = (model.config if isinstance(model.config, dict) else {}) | model.config_overrides
        self._vocabulary_is_fixed, self._written = "vocab_size" in written, written
        if model.revision and not self.source:
            raise UserError("model.revision picks a version on the hub, but model.config is a dict. Remove it.")

    @property
    def config(self) -> PreTrainedConfig:
        return self.architecture.config

    @property
    def model_class(self) -> Any:
        return self.architecture.model_class

    def require_as_named(self, *, has_mtp: bool = False) -> None:
        """Refuses a recipe that would get another model than it names. A run that has begun keeps the one it has."""
        model, named = self.recipe, self._named
        checked = without_mtp_keys if has_mtp else dict
        if isinstance(model.config, dict):
            refuse_idle_keys(checked(_typed_keys(model.config, named)), "model.config", named.config, named.model_class)
        before = self.architecture_at(self.adapter or self.source).config if self.source else None
        for key in _PICK_THE_CLASS if self.source else ():
            if self._overrides.get(key, old := getattr(before, key, None)) != old:
                raise UserError(
                    f"model.config_overrides.{key} does not change which class runs. Use model.model_class."
                )
        refuse_idle_keys(checked(self._overrides), "model.config_overrides", named.config, named.model_class, before)
        refuse_idle_keys(model.upcycle or {}, "model.upcycle", self.config, self.model_class)
        if self.source:
            self._classes.refuse_a_stand_in(named, self.source)

    def limits(self) -> ModelLimits:
        text = self.config.get_text_config()
        pretrained = self.recipe.path is not None
        positions = next((getattr(text, key) for key in _POSITION_KEYS if getattr(text, key, None)), None)
        return ModelLimits(
            tokenizer_source=_tokenizer_folder(self.adapter or self.source) if self.source else None,
            vocab_size=text.vocab_size if pretrained or self._vocabulary_is_fixed else None,
            max_positions=positions if positions and positions > 0 else None,
            growable=pretrained,
            model_type=self.config.model_type,
            notes=(self.adapter or self.source).notes if self.source and pretrained else {},
            processor_source=self._processor_folder(),
            image_token_id=getattr(self.config, "image_token_id", getattr(self.config, "image_token_index", None)),
            trust_remote_code=self.recipe.trust_remote_code,
        )

    def _processor_folder(self) -> str | None:
        sources = (self.adapter or self.source).lineage() if self.source else ()
        return next((source.folder for source in sources if has_processor(source.folder)), None)

    def fit_to(self, tokenizer: Any, *, has_images: bool = False, has_mtp: bool = False) -> None:
        """Gives the config the tokenizer's vocabulary and special tokens, and the model the parts that a run needs."""
        if has_images:
            self.add_vision()
        if self.recipe.path is None:
            self.architecture = replace(self._as_new_model(tokenizer, has_mtp), has_vision=has_images, has_mtp=has_mtp)
            return
        if has_mtp:
            self._add_mtp_layers()
        if self._has_another_depth:  # multi-token prediction layers are stored as those after the last
            self.changes |= without_mtp_layers(self.config)
        if tokenizer is not None:
            if not self.recipe.lora or self.recipe.lora.train_tokens:
                self.architecture = self.architecture.with_vocabulary(max(self.architecture.vocabulary, len(tokenizer)))
            kinds = [kind for kind, token in self.recipe.special_tokens if token and kind != "pad"]
            self.changes |= _token_ids(self.config.get_text_config(), tokenizer, kinds)
        self.architecture = self.architecture.changed(self.changes)

    def _add_mtp_layers(self) -> None:
        if self.recipe.upcycle is not None or self._has_another_depth:
            key = "model.upcycle" if self.recipe.upcycle is not None else "another num_hidden_layers than the base's"
            raise UserError(f"objective.mtp_weight cannot go with {key}. Train without it, and then from that result.")
        self.changes |= with_mtp_layers(self.config, self.model_class, self._written)
        self.architecture = replace(self.architecture, has_mtp=True)

    def add_vision(self) -> None:
        architecture = self.architecture
        if self.recipe.upcycle is not None:
            raise UserError("model.upcycle makes a model of text alone. Remove it, or the rows with images.")
        if self.recipe.path is None:
            if self.recipe.train_vision is not True:
                raise UserError("A new model's tower starts at random, and has to train. Set model.train_vision=true.")
            with_tower = self.own_class or multimodal_class(type(self.config)) or self.model_class
            architecture = replace(architecture, model_class=with_tower)
        self.architecture = architecture.for_images(self.recipe.path or "model.config")

    @property
    def _has_another_depth(self) -> bool:
        if not (self.source and self.recipe.config_overrides):
            return False
        configs = (self.architecture_at(self.source).config, self.config)
        return len({getattr(config.get_text_config(), "num_hidden_layers", None) for config in configs}) > 1

    def _as_new_model(self, tokenizer: Any, has_mtp: bool) -> Architecture:
        config, text = self.config, self.config.get_text_config()
        if tokenizer is not None:
            if not self._vocabulary_is_fixed:
                text.vocab_size = padded_vocabulary(len(tokenizer))
            if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
                text.pad_token_id = None
            text.update(_token_ids(text, tokenizer, ["bos", "eos"]))
        if has_mtp:
            text.update(with_mtp_layers(config, self.model_class, self._written))
        elif is_native(self.model_class):
            text.update(without_mtp_layers(config))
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
        keys = {key: value for key, value in read_config(source).items() if not CREDENTIAL_KEYS.fullmatch(key)}
        if self.recipe.path:
            declared_format(keys, source.folder, source.path)  # refuses one that cannot be read, before any download
        for part in (keys, keys.get("text_config") or {}):  # weights are dequantized as they are read
            part.pop("quantization_config", None)
        return self._classes.architecture(keys, source)

    @property
    def config_fingerprint(self) -> str:
        """Identifies the stored config by its content, less what a save changes."""
        assert self.source
        keys = read_config(next(source for source in self.source.lineage() if not source.is_adapter))
        return xxhash.xxh3_64_hexdigest(json.dumps(_lasting(keys), sort_keys=True).encode())

    @property
    def notes(self) -> list[str]:
        if self.architecture.keys.get("auto_map") and is_native(self.model_class):
            return [
                f"the model brings remote code; the native {self.model_class.__name__} of transformers runs instead"
            ]
        return []

    def _from_keys(self, keys: Keys, overrides: Keys) -> Architecture:
        if self.own_class or not _SAVED_WITH & (keys | overrides).keys():
            return self._classes.architecture(keys | overrides, None)
        return self._classes.architecture(keys, None).changed(overrides)


def _typed_keys(keys: Keys, built: Architecture) -> Keys:
    """Those that the user chose. A saved config has others too, and a config object has all of its defaults."""
    return chosen_mtp_keys(keys, type(built.config)) if _SAVED_WITH & keys.keys() else keys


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
