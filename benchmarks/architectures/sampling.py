"""Checks the sampler on one architecture: a sample from a batch has the log-probabilities that it has alone."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks.architectures import shrink
from distrain.commands.generate import generate
from distrain.rollouts.check import choose_decoding
from tests.support import oracle

TOLERANCE = 1e-3
# They reach past the tiny models' windows, chunks and indexers. There are more samples than a CPU's batch has rows, and
# one token in 16 stops a sample, so rows leave the batch and others join it.
_PROMPT_LENGTHS, _SAMPLES, _NEW_TOKENS = (23, 20, 12, 5, 2), 30, 12
_STOP_TOKENS = list(range(shrink.VOCABULARY - shrink.VOCABULARY // 16, shrink.VOCABULARY))


def _long_rope(keys: dict[str, Any]) -> dict[str, Any]:
    half = (keys.get("head_dim") or keys["hidden_size"] // keys["num_attention_heads"]) // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [4.0] * half, "factor": 4.0}
    length = {"original_max_position_embeddings": 16}
    scales = {"short_mscale": 1.0, "long_mscale": 1.2} if keys["model_type"] == "phimoe" else {}
    return {"rope_parameters": keys["rope_parameters"] | rope | length | scales, "max_position_embeddings": 64} | length


def _dynamic_rope(keys: dict[str, Any]) -> dict[str, Any]:
    rope = keys["rope_parameters"] | {"rope_type": "dynamic", "factor": 4.0}
    return {"rope_parameters": rope, "max_position_embeddings": 26}


# No default config depends on a row's length at so few tokens, so these types are checked again with one that does.
_BY_LENGTH = {
    "llama": [_long_rope, _dynamic_rope],
    "phi3": [_long_rope],
    "phimoe": [_long_rope],
    "llama4_text": [lambda _: {"floor_scale": 16}],
}


def check_sampler(model_type: str, model: Any, base: Path, folder: Path) -> tuple[str, float]:
    """How the type is sampled, and the largest difference from stock `generate`. `model` is the one in `base`."""
    torch.manual_seed(0)
    weights = load_file(shutil.copytree(base, folder) / "model.safetensors")
    for name, weight in weights.items():  # with the usual small ones, attention is too even to show a wrong position
        if weight.ndim > 1 and weight.is_floating_point():
            weights[name] = weight + torch.randn_like(weight) * weight.shape[-1] ** -0.5 / 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    vocabulary = Tokenizer(models.WordLevel({str(id_): id_ for id_ in range(shrink.VOCABULARY)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token=str(_STOP_TOKENS[0])).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": _STOP_TOKENS}))
    decoding = choose_decoding(type(model), model.config, torch.device("cpu"))
    count = _SAMPLES if decoding.batching else 1
    keys, errors = json.loads((folder / "config.json").read_text()), [_largest_error(model_type, folder, count)]
    for change in _BY_LENGTH.get(model_type, ()):
        (folder / "config.json").write_text(json.dumps(keys | change(keys)))
        errors.append(_largest_error(model_type, folder, count))
    return decoding.label, torch.tensor(errors).max().item()


def _largest_error(model_type: str, folder: Path, count: int) -> float:
    """Of each prompt's longest sample."""
    draw = random.Random(0)
    prompts = [draw.choices(range(shrink.FIRST_PLAIN_TOKEN, _STOP_TOKENS[0]), k=length) for length in _PROMPT_LENGTHS]
    model = oracle.load(folder, shrink.model_class(model_type))
    samples = generate(folder, [{"input_ids": ids} for ids in prompts], _NEW_TOKENS, count, temperature=1)
    errors = []
    for place, prompt in enumerate(prompts):
        sample = max(samples[place * count : (place + 1) * count], key=lambda sample: len(sample.ids))
        errors.append((torch.tensor(sample.logprobs) - oracle.logprobs_in_generate(model, prompt, sample.ids)).abs())
    return torch.cat(errors).max().item()
