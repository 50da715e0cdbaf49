"""`model.adapter`: finds the stored adapter that a run goes on training, and the `model` keys that it implies."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.models.hub import Hub
from distrain.models.source import ADAPTER_CONFIG, ModelSource, locate
from distrain.modules.patterns import matches
from distrain.recipe import LoraConfig, ModelConfig
from distrain.runtime.files import json_object_in
from distrain.runtime.run_folder import RunFolder

_PEFT_NAMES = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "rslora": "use_rslora",
    "dora": "use_dora",
}


def locate_adapter(model: ModelConfig, hub: Hub, moved_base: str | None) -> ModelSource | None:
    if not model.adapter:
        return None
    adapter = locate(model.adapter, None if model.path else model.revision, "model.adapter", hub)
    if not adapter.is_adapter and (run := RunFolder.around(Path(adapter.path))) and (saved := run.result_checkpoint()):
        adapter = locate(str(saved), key="model.adapter", hub=hub)  # a merged final/ has its adapter there
    if not adapter.is_adapter:
        raise UserError(f"model.adapter: {model.adapter} has no {ADAPTER_CONFIG}. A whole model goes in model.path.")
    given_base = locate(model.path, model.revision, hub=hub) if model.path else None
    return replace(adapter, given_base=given_base, moved_base=moved_base)


def with_settings_of(adapter: ModelSource, model: ModelConfig) -> ModelConfig:
    """`model` with the adapter's LoRA settings and, unless it names a base, the adapter's base as that was trained."""
    assert adapter.base
    keys: dict[str, Any] = {"lora": _lora_settings(adapter, model.lora)}
    keys["config_overrides"] = adapter.notes.get("config_overrides", {}) | model.config_overrides
    if not model.path:
        keys |= {"path": adapter.base.path, "revision": adapter.base.revision}
    if not model.path and not model.quantize:
        keys |= {"quantize": adapter.notes.get("quantize"), "quantize_skip": adapter.notes.get("quantize_skip", ())}
    return model.model_copy(update=keys)


def _lora_settings(adapter: ModelSource, written: LoraConfig | None) -> LoraConfig:
    """The recipe that made the adapter can be run again with `model.adapter`, so settings that agree may stay."""
    stored = json_object_in(Path(adapter.folder, ADAPTER_CONFIG))
    own = {ours: stored[theirs] for ours, theirs in _PEFT_NAMES.items() if stored.get(theirs) is not None}
    own["experts"] = bool(stored.get("target_parameters"))
    if written and math.isclose(_plain_alpha(written), _plain_alpha(LoraConfig.model_construct(**own))):
        own |= {"alpha": written.alpha, "rslora": written.rslora}  # rsLoRA is saved as plain LoRA
    differing = [key for key, value in own.items() if written and getattr(written, key) != value]
    for key, theirs in (("targets", "target_modules"), ("also_train", "modules_to_save")):
        wanted = [pattern for pattern in getattr(written, key, None) or () if pattern != "all-linear"]
        names = stored.get(theirs) or []
        if not all(any(matches(pattern, name) for name in names) for pattern in wanted):
            differing.append(key)
    if differing:
        raise UserError(
            f"model.lora.{differing[0]} is not that of model.adapter, whose settings are its own. Remove model.lora; "
            f"or, to train a new adapter on top of it, set model.path={adapter.path} in place of model.adapter."
        )
    return LoraConfig.model_construct(**own)


def _plain_alpha(lora: LoraConfig) -> float:
    return lora.alpha * math.sqrt(lora.rank) if lora.rslora else lora.alpha
