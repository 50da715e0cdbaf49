"""Refuses config keys that would change nothing.

transformers keeps any key that it is given, so a wrong name would train another model than was meant. A key counts if
the config class declares it, or if the model's source code reads it.
"""

import dataclasses
import difflib
import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from distrain.errors import UserError
from distrain.models.mtp_config import is_count
from distrain.models.overrides import ROPE_KEYS, Keys

# Read by code that all models share, whether or not a config class declares them.
_SHARED = {
    *("model_type", "auto_map", "tokenizer_class", "per_layer_config", "tie_word_embeddings", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}
_ROPE_BESIDE = ("rope_theta", "original_max_position_embeddings")  # transformers moves these into rope_parameters
# Arguments of `from_pretrained`, and what takes their place here.
_OF_FROM_PRETRAINED = {
    **dict.fromkeys(["dtype", "torch_dtype"], "train.precision"),
    **dict.fromkeys(["quantization_config", "load_in_4bit", "load_in_8bit"], "model.quantize"),
    **dict.fromkeys(["attn_implementation", "experts_implementation"], "layout.kernels"),
    **{"trust_remote_code": "model.trust_remote_code", "revision": "model.revision"},
    **{"device_map": "layout.engine", "cache_dir": "HF_HOME", "local_files_only": "HF_HUB_OFFLINE"},
}
_MTP = re.compile(r"(\w+_)?(mtp|nextn)(_\w+)?")


def refuse_idle_keys(given: Keys, label: str, config: Any, model_class: type, before: Any = None) -> None:
    """`config` was built with the keys, and `before` without them. A key may repeat the value that it had."""
    text = _text_config(config)
    for key, value in given.items():
        if key in config.sub_configs and isinstance(value, dict):
            refuse_idle_keys(value, f"{label}.{key}", getattr(config, key), model_class, getattr(before, key, None))
            continue
        pairs = [(config, before), (text, before and _text_config(before))]
        problems = [_problem(key, value, new, old, model_class) for new, old in pairs]
        if all(problems):
            raise UserError(f"{label}.{key} {problems[-1]}.")


def _text_config(config: Any) -> Any:
    return config.text_config if "text_config" in config.sub_configs else config


def _value_in(config: Any, key: str, default: Any) -> Any:
    """A plain `getattr` raises an error for a key that differs between layers."""
    name = "rope_parameters" if key in ROPE_KEYS else config.attribute_map.get(key, key)
    return vars(config)[name] if name in vars(config) else getattr(config, name, default)


def _problem(key: str, value: Any, config: Any, before: Any, model_class: type) -> str | None:
    code, old = _Code(type(config), model_class), before and _value_in(before, key, None)
    if key in _OF_FROM_PRETRAINED:
        return f"is an argument of from_pretrained, and changes nothing here. Use {_OF_FROM_PRETRAINED[key]}"
    if value == old and (before is not None or code.reads(key)):
        return None
    if _MTP.fullmatch(key) and not code.own_code_reads(key):
        fix = "Remove it, or set objective.mtp_weight" if is_count(key) else "Remove it"
        return f"asks for multi-token prediction layers that this run would not build. {fix}" if value else None
    if not code.reads(key):
        return f"is not a key of {type(config).__name__}, and would change nothing. {_advice(key, code)}"
    if key in ROPE_KEYS and isinstance(value, dict):
        return _rope_problem(value, _value_in(config, key, None) or value, old or {}, code)
    built = _value_in(config, key, value)
    if isinstance(value, int | float) and built != value and built in (None, old):
        return f"changes nothing: {type(config).__name__} makes it {built}, from its other keys. Set those too"
    return None


def _advice(key: str, code: "_Code") -> str:
    if nearest := difflib.get_close_matches(key, sorted(code.declared), n=1, cutoff=0.85):
        return f"The nearest is {nearest[0]}"
    if code.reads("rope_parameters") and key in ("rope_type", "type", "factor"):
        return "It belongs inside rope_scaling"
    words = set(key.split("_")) - {"num", "n", "size"}
    related = [name for name in sorted(code.declared) if words & set(name.split("_"))]
    return f"Remove it, or use one of {', '.join(related[:6])}" if related else "Remove it"


def _rope_problem(given: Keys, built: Keys, old: Keys, code: "_Code") -> str | None:
    """Each kind of RoPE reads its own settings. Some models have settings for each type of layer."""
    if any(isinstance(value, dict) for value in given.values()):
        parts = {name: part for name, part in given.items() if isinstance(part, dict)}
        problems = (
            _rope_problem(part, built.get(name) or part, old.get(name) or {}, code) for name, part in parts.items()
        )
        return next(filter(None, problems), None)
    if nested := {name: part for name, part in built.items() if isinstance(part, dict)}:  # one part may take them
        found = [_rope_problem(given, part, old.get(name) or {}, code) for name, part in nested.items()]
        fix = f"Give them by type of layer, as in rope_parameters.{next(iter(nested))}"
        return f"has settings that this model would not read. {fix}" if all(found) else None
    kind = built.get("rope_type") or built.get("type") or "default"
    source = inspect.getsource(ROPE_INIT_FUNCTIONS[kind]) if kind in ROPE_INIT_FUNCTIONS else ""
    for key in {key for key in given if given[key] != old.get(key)} - {"rope_type", "type", "rope_theta"}:
        if (kind, key) == ("default", "factor") or not (f'"{key}"' in source or code.mentions(key)):
            return f"has {key}, which the rope_type {kind!r} does not read. Set another rope_type, or remove it"
    return None


@dataclasses.dataclass(frozen=True)
class _Code:
    """What the source of a model and of its config says about their keys."""

    config_class: Any
    model_class: type

    @property
    def declared(self) -> set[str]:
        cls = self.config_class
        settable = (name for name, member in vars(cls).items() if isinstance(member, property) and member.fset)
        fields = (field.name for field in dataclasses.fields(cls))
        return {*fields, *settable, *inspect.signature(cls).parameters, *cls.attribute_map, *cls.attribute_map.values()}

    def reads(self, key: str) -> bool:
        if key in _SHARED | self.declared or self.own_code_reads(key):
            return True
        if "rope_parameters" in self.declared and key in (*ROPE_KEYS, *_ROPE_BESIDE):
            return True
        if key == "partial_rotary_factor":  # it is read out of rope_parameters, and only by some models
            return self.mentions(key)
        name = re.escape(key)
        undeclared = rf'((get|has)attr\(\s*[\w.]*(config|self),|kwargs\.(get|pop)\()\s*"{name}"|"{name}" in kwargs'
        return bool(re.search(undeclared, _stock_source(self.config_class)))

    def mentions(self, key: str) -> bool:
        return f'"{key}"' in _stock_source(self.config_class) or self.own_code_reads(key)

    def own_code_reads(self, key: str) -> bool:
        """For a user's class or remote code. Where its source cannot be read, as in a notebook, any key may count."""
        try:
            source = "".join(map(inspect.getsource, _own_modules(self.config_class) | _own_modules(self.model_class)))
        except (OSError, TypeError):
            return True
        return bool(re.search(rf"""[."']{re.escape(key)}\b""", source))


@functools.cache
def _stock_source(config_class: type) -> str:
    """The configuration and modeling files of the architectures in transformers that a config class comes from."""
    stock = [cls for cls in config_class.__mro__ if cls.__module__.startswith("transformers.models.")]
    folders = {Path(inspect.getfile(cls)).parent for cls in stock}
    files = [
        file for folder in folders for kind in ("configuration", "modeling") for file in folder.glob(f"{kind}_*.py")
    ]
    return "".join(file.read_text(encoding="utf-8") for file in files)


def _own_modules(cls: type) -> set[Any]:
    """The modules outside the libraries that define a class and its bases, and those that they import from."""
    modules = {sys.modules.get(base.__module__) for base in cls.__mro__ if _is_own(base.__module__)}
    imported = {inspect.getmodule(value) for module in modules if module for value in vars(module).values()}
    return modules | {module for module in imported if module and _is_own(module.__name__) and _is_python(module)}


def _is_own(module: str) -> bool:
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "transformers", "distrain"}


def _is_python(module: Any) -> bool:
    return str(getattr(module, "__file__", "")).endswith(".py")
