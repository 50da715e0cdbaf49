"""Finds the classes of a model and of its config: those in transformers, the model's own code, or the user's."""

import difflib
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from distrain.errors import UserError
from distrain.models.architecture import Architecture, build_config
from distrain.models.meta import multimodal_class
from distrain.models.overrides import Keys
from distrain.models.source import ModelSource
from distrain.recipe import ModelConfig
from distrain.recipe.classes import find_code

_AUTO_MODEL = "AutoModelForCausalLM"
_CLASS_NAMES = (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)


class ClassFinder:
    """Chooses the classes for a config's keys, as a recipe's `model` keys allow."""

    def __init__(self, recipe: ModelConfig) -> None:
        self.recipe, self.own_class = recipe, _own_class(recipe.model_class)

    def architecture(self, keys: Keys, source: ModelSource | None) -> Architecture:
        is_remote = not self.own_class and self._runs_remote_code(keys)
        config = build_config(self._config_class(keys, source, is_remote), keys, source.path if source else "")
        named = (keys.get("architectures") or [""])[0]
        if source and is_remote:
            model_class = self._remote_class(keys["auto_map"][_AUTO_MODEL], source, _AUTO_MODEL)
        else:
            model_class = self.own_class or self._class_for(config, named)
        if self.own_class:
            keys = keys | {"model_type": config.model_type}
        if self.own_class and is_native(self.own_class):  # or the result would load with code that was not trained
            keys.pop("auto_map", None)
        # Such as a base saved without its head. A name that transformers lacks is that of the base's remote code.
        if self.own_class or not named or (hasattr(transformers, named) and "ForCausalLM" not in named):
            keys = keys | {"architectures": [model_class.__name__]}
        return Architecture(model_class, config, keys)

    def refuse_a_stand_in(self, found: Architecture, source: ModelSource) -> None:
        """A built-in class stands in only for code of the same name."""
        if not self.own_class and is_native(found.model_class) and (code := _other_code(found.keys)):
            raise UserError(
                f"{source.path} brings its own code, {code}. Read it, then set model.trust_remote_code=true; or, for "
                f"the class in transformers, model.model_class=transformers:{found.model_class.__name__}."
            )

    def _runs_remote_code(self, keys: Keys) -> bool:
        """As in transformers, untrusted code gives way to a built-in class; a new run refuses that."""
        return bool(_other_code(keys)) and (self.recipe.trust_remote_code or not _built_in_classes(keys))

    def _class_for(self, config: PreTrainedConfig, named: str) -> type:
        """The class that the config names. Else a trained model's is the one with towers, and a new model's is not."""
        wrapper = is_native(type(config)) and not config.is_encoder_decoder and multimodal_class(type(config))
        classes = [cls for cls in (wrapper, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) if cls]
        if not classes:
            raise UserError(f"{config.model_type} has no causal text decoder. Choose a model that has, such as llama.")
        return next((cls for cls in classes if cls.__name__ == named), classes[0]) if self.recipe.path else classes[-1]

    def _config_class(self, keys: Keys, source: ModelSource | None, is_remote: bool) -> type:
        model_type, reference = keys.get("model_type"), (keys.get("auto_map") or {}).get("AutoConfig")
        own = getattr(self.own_class, "config_class", None)
        if own and own is not PreTrainedConfig:
            return own
        if source and reference and (is_remote or model_type not in CONFIG_MAPPING):
            return self._remote_class(reference, source, AutoConfig.__name__)
        if model_type == "mistral" and source and "layer_types" in keys:
            return CONFIG_MAPPING["ministral"]  # as AutoConfig does
        if model_type in CONFIG_MAPPING:
            return CONFIG_MAPPING[model_type]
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


def _built_in_classes(keys: Keys) -> set[str]:
    """The names of the classes in transformers that train a model of this config's type."""
    return {names[keys["model_type"]] for names in _CLASS_NAMES if keys.get("model_type") in names}


def _other_code(keys: Keys) -> str | None:
    """The class that a config's `auto_map` names, unless transformers has it: its MptForCausalLM is MPTForCausalLM."""

    def folded(name: str) -> str:
        return name.rpartition(".")[2].replace("_", "").lower()

    reference = (keys.get("auto_map") or {}).get(_AUTO_MODEL)
    return reference if reference and folded(reference) not in map(folded, _built_in_classes(keys)) else None


def _own_class(reference: Any) -> type | None:
    found = find_code(reference, "model.model_class") if reference else None
    if found and not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UserError(f"model.model_class: {reference} must be a subclass of transformers.PreTrainedModel.")
    if found and is_native(found) and not any(found.__name__ in names.values() for names in _CLASS_NAMES):
        raise UserError(
            f"model.model_class: {found.__name__} is not a causal language model. "
            "Name one that is, such as LlamaForCausalLM, or remove the key."
        )
    return found
