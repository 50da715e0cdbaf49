"""Answers a prompt with a run's model, through stock `generate`."""

import logging
from contextlib import suppress
from typing import Any

import torch
import transformers

from distrain.commands.saved_runs import open_result
from distrain.data import encode_prompt
from distrain.errors import UserError
from distrain.models import loading
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.runtime import hardware

log = logging.getLogger(__name__)


def answer(path: str, prompt: str, max_new_tokens: int, temperature: float, base: str | None = None) -> str:
    transformers.logging.set_verbosity_error()
    source, spec = open_result(path, base)
    if not spec.model_class.can_generate():
        raise UserError(
            f"{spec.model_class.__name__} has no generate method. Let it inherit from transformers.GenerationMixin too."
        )
    tokenizer, positions = _tokenizer(spec), spec.limits().max_positions
    style = source.notes.get("prompt_style") or {"kind": "chat" if tokenizer.chat_template else "plain"}
    ids = encode_prompt(tokenizer, style, prompt)
    if not ids:
        raise UserError("The prompt is empty, and this model has no BOS to start from. Give it some text.")
    if positions and len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids)} tokens; the model takes from 1 to {positions - 1}.")
    room = min(max_new_tokens, positions - len(ids)) if positions else max_new_tokens
    new, stops = _continue(source, spec, ids, room, temperature)
    if new[-1] in stops:
        new.pop()
    else:
        log.warning("The text is cut off after %d tokens; the model had not stopped.", room)
    return tokenizer.decode(new)


def _tokenizer(spec: ModelSpec) -> Any:
    folder = spec.limits().tokenizer_source
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.recipe.trust_remote_code)
    except (OSError, ValueError, TypeError):
        tokenizer = None
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{folder} has no tokenizer: it was trained on ready-made ids. Save one into that folder.")
    return tokenizer


def _continue(
    source: ModelSource, spec: ModelSpec, ids: list[int], room: int, temperature: float
) -> tuple[list[int], list[int]]:
    """The new tokens, and the stop tokens."""
    device = hardware.default_device()
    dtype = hardware.DTYPES[hardware.choose_precision("auto", device) if device.type == "cuda" else "fp32"]
    lazy_model = loading.reopen(source, spec)
    model = lazy_model.model.requires_grad_(False).eval()
    lazy_model.fill_buffers(device)
    lazy_model.fill(model.parameters(), device, dtype)
    with suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    inputs = torch.tensor([ids], device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=room, **sampling)
    stops = model.generation_config.eos_token_id
    return output[0, len(ids) :].tolist(), stops if isinstance(stops, list) else [stops]
