"""Answers prompts with a run's model, in the prompt format that it was trained on."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from distrain.checkpoint.store import saved_recipe
from distrain.commands.saved_runs import open_result
from distrain.data.encode.tokenizer import load_tokenizer
from distrain.data.prompt_rows import PromptEncoder
from distrain.errors import UserError
from distrain.models import loading
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.recipe import DataConfig, Recipe
from distrain.results.export import round_as_exported
from distrain.rollouts.generation import check_prompts, generate
from distrain.runtime import hardware
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def answer(
    path: str,
    prompt: str | None,
    *,
    file: str | None,
    system: str | None,
    max_new_tokens: int,
    temperature: float,
    base: str | None,
) -> list[dict[str, str]]:
    """For `prompt`, or for each prompt in `file`: its `prompt`, `generated` and, if it had an answer, `expected`."""
    transformers.logging.set_verbosity_error()
    source, spec = open_result(path, base)
    tokenizer, positions = _tokenizer(spec), spec.limits().max_positions
    style = source.notes.get("prompt_style") or {"kind": "chat" if tokenizer.chat_template else "plain"}
    encoder = PromptEncoder(tokenizer, style, system)
    data = DataConfig(**recipe["data"]) if file and (recipe := saved_recipe(Path(path))) else None
    prompts = encoder.read(file, data) if file else [encoder.encode(prompt)]
    ids = [each.ids for each in prompts]
    check_prompts(spec.model_class, ids, positions)
    device = hardware.default_device()
    dtype = hardware.DTYPES[hardware.choose_precision("auto", device) if device.type == "cuda" else "fp32"]
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        results = generate(
            _model(source, spec, device, dtype), ids, max_new_tokens, positions, World(device), tokenizer, **sampling
        )
    if cut := [len(result.ids) for result in results if result.is_cut_off]:
        which = f"{len(cut):,} of {len(results):,} texts are" if file else "The text is"
        log.info("%s cut off after %d tokens; the model had not stopped. See --max-new-tokens.", which, max(cut))
    return [
        {"prompt": each.text, "generated": tokenizer.decode(result.ids)}
        | ({} if each.expected is None else {"expected": each.expected})
        for each, result in zip(prompts, results, strict=True)
    ]


def _tokenizer(spec: ModelSpec) -> Any:
    limits = spec.limits()
    recipe = Recipe.model_construct(model=spec.recipe, data=DataConfig.model_construct(train=()))
    tokenizer = load_tokenizer(recipe, limits)
    if tokenizer is None:
        raise UserError(
            f"{limits.tokenizer_source} has no tokenizer: it was trained on ready-made ids. Save one into that folder."
        )
    return tokenizer


def _model(source: ModelSource, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    lazy_model = loading.reopen(source, spec)
    round_as_exported(lazy_model, source, dtype)
    model = lazy_model.model.requires_grad_(False).eval()
    lazy_model.fill_buffers(device)
    lazy_model.fill(model.parameters(), device, dtype)
    with suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    return model
