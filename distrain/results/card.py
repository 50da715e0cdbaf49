"""The model card of a result. It is meant to be uploaded, so it holds names and never a local path."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from distrain.models.lazy_model import LazyModel
from distrain.models.meta import is_multimodal
from distrain.models.source import ModelSource
from distrain.results.companions import BASE_FOLDER
from distrain.results.history import Facts, name_of
from distrain.results.result_form import Form
from distrain.runtime.secrets import redact

TOKEN_ROWS = (
    "vLLM and llama.cpp reject an adapter with token rows, and SGLang ignores them: serve `distrain export --merge`, "
    "or set `model.lora.train_tokens=false` for a plain adapter."
)
DORA = "vLLM does not load a DoRA adapter: serve `distrain export --merge`."

_OF_PROCESSORS = ("processor_config.json", "preprocessor_config.json")


def model_card(
    notes: dict[str, Any],
    source: ModelSource,
    lazy_model: LazyModel,
    files: Mapping[str, bytes],
    form: Form,
    shortfall: str | None,
) -> str:
    """The card for an export of `source`, whose distrain.json will be `notes` and which will hold `files`.

    `shortfall` is why the adapter alone is not the model that was trained.
    """
    facts = notes["card"]
    adapted = source.base if form is not Form.MODEL else None
    sees = is_multimodal(lazy_model.model_class) and any(
        b"image_processor" in files.get(n, b"") for n in _OF_PROCESSORS
    )
    parts = [
        f"---\n{yaml.safe_dump(_header(facts, adapted, sees), sort_keys=False)}---",
        f"# {_title(facts, adapted) or lazy_model.model_class.__name__}",
        f"Made with distrain{' on ' + _data(facts) if facts.get('data') else ''}.{_first_base(facts)}",
        _table("setting", facts.get("settings", {}) | {"dtype": notes["precision"]}),
        _table("at the end", facts.get("figures", {})),
        *_earlier_stages(facts.get("earlier", [])),
        "## Loading it",
        "\n".join(["```python", *_loading_code(lazy_model, "tokenizer_config.json" in files, form), "```"]),
        *(_adapter_remarks(lazy_model, form, shortfall) if adapted else []),
    ]
    return redact("\n\n".join(filter(None, parts))) + "\n"


def _header(facts: Facts, adapted: ModelSource | None, sees: bool) -> dict[str, Any]:
    stages = facts.get("earlier", [])
    ancestors = [(facts.get("base"), facts.get("commit")), *((stage["name"], stage["commit"]) for stage in stages)]
    nearest_on_hub = next((name for name, commit in reversed(ancestors) if commit), None)
    header = {
        "library_name": "peft" if adapted else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "base_model": adapted.hub_name if adapted else nearest_on_hub,
        "datasets": list(dict.fromkeys(name for stage in [*stages, facts] for name in stage.get("datasets", []))),
        "tags": ["distrain", "lora"] if adapted else ["distrain"],
    } | facts.get("license", {})
    return {key: value for key, value in header.items() if value}


def _title(facts: Facts, adapted: ModelSource | None) -> str | None:
    if adapted:
        return f"LoRA adapter for {_code(name_of(adapted))}"
    parent = facts["earlier"][-1]["name"] if facts.get("earlier") else facts.get("base")
    return f"Fine-tuned {_code(parent)}" if parent else None


def _data(stage: Facts) -> str:
    return ", ".join(map(_code, stage.get("data", [])))


def _first_base(facts: Facts) -> str:
    base, commit = facts.get("base"), facts.get("commit")
    if not facts.get("earlier"):
        return f" The base is commit {_code(commit)}." if commit else ""
    if not base:
        return " The first stage began from scratch."
    return f" The first stage began from {_code(base)}{f', commit {_code(commit)}' if commit else ''}."


def _earlier_stages(stages: list[Facts]) -> list[str]:
    lines = ["| stage | data | objective | steps | tokens |", "| --- | --- | --- | --- | --- |"]
    for stage in stages:
        figures, settings = stage.get("figures", {}), stage.get("settings")
        values = (settings and settings.get("objective.name", "lm"), figures.get("steps"), figures.get("tokens"))
        cells = [_code(stage["name"]), _data(stage) or "unknown", *("" if v is None else _cell(v) for v in values)]
        lines.append(f"| {' | '.join(cells)} |")
    return ["## Earlier stages", "\n".join(lines)] if stages else []


def _adapter_remarks(lazy_model: LazyModel, form: Form, shortfall: str | None) -> list[str]:
    assert lazy_model.adapter
    config, remarks = lazy_model.adapter.config, []
    if form is Form.ADAPTER_WITH_BASE:
        remarks.append(f"`{BASE_FOLDER}/` is the base as it was trained, since {shortfall}.")
    elif shortfall:
        remarks.append(f"On its stock base the adapter is not the model that was trained, since {shortfall}.")
    if shortfall:
        remarks[-1] += " `distrain export --merge` gives that model in one piece."
    if config.trainable_token_indices:
        remarks.append(TOKEN_ROWS)
    if config.use_dora:
        remarks.append(DORA)
    return remarks


def _loading_code(lazy_model: LazyModel, has_tokenizer: bool, form: Form) -> list[str]:
    model_class = lazy_model.model_class
    loader = f"transformers.AutoModelFor{'MultimodalLM' if is_multimodal(model_class) else 'CausalLM'}.from_pretrained"
    trust = ", trust_remote_code=True" if model_class._auto_class else ""
    imports = ["import transformers"] if form is Form.MODEL else ["import peft", "import transformers"]
    if not model_class._auto_class and not model_class.__module__.startswith("transformers."):
        imports.append(f"from your_code import {model_class.__name__}")
        loader = f"{model_class.__name__}.from_pretrained"
    lines = ['folder = "."  # this folder' + ("" if form is Form.ADAPTER_WITH_BASE else ", or its name on the hub")]
    if form is Form.MODEL:
        lines.append(f"model = {loader}(folder{trust})")
        if lazy_model.code_to_find_mtp_layers:
            lines.append(f"{lazy_model.code_to_find_mtp_layers}  # for generate(use_mtp=True)")
    elif form is Form.ADAPTER_WITH_BASE:
        lines.append(f'base = {loader}(f"{{folder}}/{BASE_FOLDER}"{trust})')
    else:
        lines.append("settings = peft.PeftConfig.from_pretrained(folder)")
        lines.append(f"base = {loader}(settings.base_model_name_or_path, revision=settings.revision{trust})")
        config = lazy_model.adapter and lazy_model.adapter.config
        if config and (config.trainable_token_indices or config.modules_to_save):
            lines.append(f"base.resize_token_embeddings({lazy_model.architecture.vocabulary})")
        lines.append("base.generation_config = transformers.GenerationConfig.from_pretrained(folder)")
    if form is not Form.MODEL:
        lines.append("model = peft.PeftModel.from_pretrained(base, folder)")
    if has_tokenizer:
        lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{trust})")
    return [*imports, "", *lines]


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
