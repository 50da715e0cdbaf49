"""The model card of a result. It is meant to be uploaded, so it holds names and never a local path."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml

from distrain.checkpoint.format import Checkpoint
from distrain.models.lazy_model import LazyModel
from distrain.models.meta import is_multimodal
from distrain.models.source import ModelSource
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact

CARD = "README.md"
TOKEN_ROWS = (
    "vLLM and llama.cpp reject an adapter with token rows, and SGLang ignores them: serve `distrain export --merge`, "
    "or set `model.lora.train_tokens=false` for a plain adapter."
)
_SETTINGS = (
    *("model.quantize", "model.config_overrides", "model.lora.rank", "model.lora.alpha", "model.lora.targets"),
    *("model.freeze", "model.upcycle", "optim.groups", "objective.beta"),
    *("data.max_length", "train.global_batch_size", "optim.name", "optim.lr", "optim.schedule", "optim.weight_decay"),
    "seed",
)


def origin_of(base: ModelSource) -> dict[str, Any]:
    """What the card says of the model that a run starts from."""
    fields = {}
    with suppress(OSError, ValueError, yaml.YAMLError):
        fields = huggingface_hub.metadata_load(Path(base.folder, CARD)) or {}
    run = RunFolder.around(Path(base.path))
    return {
        "base": base.hub_name or (run.path if run else Path(base.path)).name,
        "commit": base.revision,
        "license": {key: str(value) for key, value in fields.items() if key.startswith("license")},
    }


def facts_of(source: ModelSource) -> dict[str, Any]:
    """What the card says of the run that saved `source`. A result keeps them in its notes, for later exports."""
    if source.checkpoint is None:
        return source.notes.get("card") or (origin_of(source.base) if source.base else {})
    checkpoint, run = Checkpoint(source.checkpoint), RunFolder.around(source.checkpoint)
    recipe, step, pins = checkpoint.recipe, checkpoint.progress.step, source.notes.get("hub", {})
    sources = recipe["data"]["train"]
    on_hub = [each["path"] for each in sources if any(key.startswith(f"datasets/{each['path']}@") for key in pins)]
    lines = run.metrics(step) if run else []
    figures = {
        key: line[key]
        for line in lines
        for key in line
        if re.match("loss$|eval_loss|eval_reward_accuracy|perplexity", key)
    }
    return (source.notes.get("origin") or {"base": Path(recipe["model"]["path"] or "").name}) | {
        "datasets": list(dict.fromkeys(on_hub)),
        "data": [each["path"] if each["path"] in on_hub else _local_name(each) for each in sources],
        "settings": {key: value for key in _SETTINGS if (value := _value_at(recipe, key)) not in (None, {}, [])}
        | _objective(recipe.get("objective") or {}),
        "figures": {"steps": step, "tokens": sum(line.get("tokens", 0) for line in lines) or None} | figures,
    }


def _objective(keys: dict[str, Any]) -> dict[str, str]:
    """A function and a model are named without the folders that they are in."""
    names = {key: keys.get(key) for key in ("name", "teacher", "reference")}
    return {f"objective.{key}": Path(name).name for key, name in names.items() if name not in (None, "lm")}


def _value_at(recipe: Any, key: str) -> Any:
    for part in key.split("."):
        recipe = (recipe or {}).get(part)
    return recipe


def _local_name(source: dict[str, Any]) -> str:
    name = source["name"] or Path(source["path"]).name
    return "a Dataset object" if re.fullmatch("[0-9a-f]{32}", name) else name


def model_card(
    notes: dict[str, Any], source: ModelSource, lazy_model: LazyModel, files: Collection[str], *, is_adapter: bool
) -> str:
    """The card for an export of `source`, whose distrain.json will be `notes` and which will hold `files`."""
    facts, quantize = notes["card"], source.notes.get("quantize")
    base, commit = facts.get("base"), facts.get("commit")
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": commit and base,
        "datasets": facts.get("datasets"),
        "tags": ["distrain", *["lora"] * is_adapter],
    } | facts.get("license", {})
    title = "LoRA adapter for" if is_adapter else "Fine-tuned"
    data = f" on {', '.join(map(_code, facts['data']))}" if facts.get("data") else ""
    parts: list[Any] = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {title} {_code(base)}" if base else f"# {lazy_model.model_class.__name__}",
        f"Made with distrain{data}." + (f" The base is commit {_code(commit)}." if commit else ""),
        _table("setting", facts.get("settings", {}) | {"dtype": notes["precision"]}),
        _table("at the end", facts.get("figures", {})),
        "## Loading it",
        "\n".join(
            ["```python", *_loading_code(source, lazy_model, "tokenizer_config.json" in files, is_adapter), "```"]
        ),
        is_adapter and lazy_model.adapter and lazy_model.adapter.config.trainable_token_indices and TOKEN_ROWS,
        is_adapter and quantize and f"It was trained on its base in {quantize}; a merged export is exactly that model.",
    ]
    return redact("\n\n".join(filter(None, parts))) + "\n"


def _loading_code(source: ModelSource, lazy_model: LazyModel, has_tokenizer: bool, is_adapter: bool) -> list[str]:
    model_class, base, notes = lazy_model.model_class, source.base, source.notes
    loader = f"transformers.AutoModelFor{'MultimodalLM' if is_multimodal(model_class) else 'CausalLM'}.from_pretrained"
    trust = ", trust_remote_code=True" * bool(model_class._auto_class)
    lines = ["import transformers", "", 'folder = "."  # this folder, or its name on the hub']
    if not model_class._auto_class and not model_class.__module__.startswith("transformers."):
        lines[1], loader = f"from your_code import {model_class.__name__}\n", f"{model_class.__name__}.from_pretrained"
    if is_adapter and base and (base.checkpoint or base.base or notes.get("config_overrides")):
        lines[2] = 'folder = "merged"  # its base is no stock model, so first run: distrain export . merged --merge'
    elif is_adapter:
        lines = ["import peft", *lines, "settings = peft.PeftConfig.from_pretrained(folder)"]
        lines.append(f"base = {loader}(settings.base_model_name_or_path, revision=settings.revision{trust})")
        config = lazy_model.adapter and lazy_model.adapter.config
        if notes.get("vocab_size") and config and (config.trainable_token_indices or config.modules_to_save):
            lines.append(f"base.resize_token_embeddings({notes['vocab_size']})")
        lines.append("base.generation_config = transformers.GenerationConfig.from_pretrained(folder)")
        loader = ""
    lines.append(
        f"model = {loader}(folder{trust})" if loader else "model = peft.PeftModel.from_pretrained(base, folder)"
    )
    return lines + [f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{trust})"] * has_tokenizer


def _table(heading: str, values: dict[str, Any]) -> str:
    rows = [f"| {_code(key)} | {_cell(value)} |" for key, value in values.items() if value is not None]
    return "\n".join([f"| {heading} | value |", "| --- | --- |", *rows]) if rows else ""


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:.5g}" if isinstance(value, float) else str(value)
    return _code(value if isinstance(value, str) else json.dumps(value))


def _code(text: str) -> str:
    """As a code span, in which a user's text stays text."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"
