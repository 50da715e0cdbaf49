"""Chooses what a LoRA run's result is, so that stock libraries load the model that was trained.

PEFT takes the weights, the config and the stop tokens from the base that an adapter names, and only the update from it.
"""

import enum
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from distrain.models.architecture import build_config
from distrain.models.lazy_model import LazyModel
from distrain.models.source import ModelSource
from distrain.models.spec import read_config
from distrain.models.stored_formats import DequantizedWeights
from distrain.modules.mtp import is_mtp, mtp_layers
from distrain.recipe.model_keys import CREDENTIAL_KEYS
from distrain.results.companions import BASE_FOLDER, GENERATION_CONFIG, Files
from distrain.runtime.files import json_object_in

# Config keys that PEFT or transformers puts right as it loads, or that make no difference to a model's output.
_HARMLESS_KEYS = re.compile(
    r".*(vocab_size|_token_id|dropout|pdrop|aux_loss|quantization_config).*"
    r"|(.*\.)?(architectures|model_type|use_cache|output_router_logits|initializer_range)"
)


class Form(enum.Enum):
    """What a result's folder holds."""

    MODEL = "a merged model"
    ADAPTER = "the adapter alone"
    ADAPTER_WITH_BASE = f"the adapter, with a copy of its base as it was trained in {BASE_FOLDER}/"


def form_for(lazy_model: LazyModel, base: ModelSource, files: Files, notes: dict[str, Any]) -> tuple[Form, str | None]:
    """The form for an adapted model whose result holds `files` and `notes`, and why the adapter alone would not do.

    An adapter that is of no use on any stock model is merged. One that is of some use on its base stays an adapter.
    """
    assert lazy_model.adapter
    if base.checkpoint or base.base:
        return Form.MODEL, f"its base is {'an adapter' if base.is_adapter else 'a checkpoint'}"
    if mtp_layers(lazy_model.model) and any(map(is_mtp, lazy_model.adapter.tensors)):
        return Form.MODEL, "PEFT loads no adapter on multi-token prediction layers"
    if key := _changed_config_key(lazy_model, base, notes.get("config_overrides", {})):
        return Form.MODEL, f"the config's {key} differs from the base's"
    if reason := _other_weights(lazy_model, base) or _other_stop_tokens(lazy_model, base, files):
        return (Form.MODEL if lazy_model.adapter.adjusts_base else Form.ADAPTER_WITH_BASE), reason
    return Form.ADAPTER, None


def _changed_config_key(lazy_model: LazyModel, base: ModelSource, overrides: dict[str, Any]) -> str | None:
    assert lazy_model.adapter
    before, after = dict(_leaves(read_config(base))), dict(_leaves(lazy_model.architecture.keys))
    keys = [key for key in after | before if not CREDENTIAL_KEYS.fullmatch(key)]
    changed = [key for key in keys if before.get(key) != after.get(key)]
    harmless = {key for key in changed if _HARMLESS_KEYS.fullmatch(key)}
    if not lazy_model.adapter.config.trainable_token_indices:  # PEFT gives a tied head the embedding's rows
        harmless |= {key for key in changed if key.endswith("tie_word_embeddings") and not after.get(key)}
    if any(key.endswith("vocab_size") for key, _ in _leaves(overrides)):  # PEFT grows it only to the tokenizer's size
        harmless -= {key for key in changed if key.endswith("vocab_size")}
    return next((key for key in changed if key not in harmless), None)


def _leaves(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _other_weights(lazy_model: LazyModel, base: ModelSource) -> str | None:
    assert lazy_model.base
    stored = lazy_model.base.stored
    stored_as = stored.format if isinstance(stored, DequantizedWeights) else None
    if lazy_model.quantization and lazy_model.quantization != stored_as:
        return f"it was trained on its base in {lazy_model.quantization}"
    if stored_as and not any("quantization_config" in key for key, _ in _leaves(read_config(base))):
        return f"transformers does not read the scales of its base's {stored_as} weights"
    if missing := lazy_model.missing():
        return f"its base lacks {missing[0]}"
    return None


def _other_stop_tokens(lazy_model: LazyModel, base: ModelSource, files: Files) -> str | None:
    stock = json_object_in(Path(base.folder, GENERATION_CONFIG))
    if not stock:
        config = build_config(type(lazy_model.config), read_config(base), base.path)
        stock = GenerationConfig.from_model_config(config).to_dict()
    ours = json.loads(files.get(GENERATION_CONFIG, b"{}"))
    is_new = set(stop_tokens(ours)) - set(stop_tokens(stock))
    return "it stops at a token that its base does not stop at" if is_new else None


def stop_tokens(generation_keys: dict[str, Any]) -> list[int]:
    ids = generation_keys.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
