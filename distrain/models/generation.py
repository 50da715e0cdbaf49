"""Generates text for many prompts, in batches, with stock `generate` and its KV cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distrain.errors import UserError
from distrain.runtime.world import World

_MOST_ROWS, _MOST_TOKENS = 32, 32768  # in a batch; the tokens bound the KV cache


class Generated(NamedTuple):
    """The tokens that follow a prompt, without the stop token."""

    ids: list[int]
    is_cut_off: bool


def check_prompts(model_class: Any, prompts: Sequence[list[int]], positions: int | None) -> None:
    if not model_class.can_generate():
        raise UserError(
            f"{model_class.__name__} has no generate method. Let it inherit from transformers.GenerationMixin too."
        )
    for number, ids in enumerate(prompts, 1):
        prompt = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
        if not ids:
            raise UserError(f"{prompt} is empty, and this model has no BOS to start from. Give it some text.")
        if positions and len(ids) >= positions:
            raise UserError(f"{prompt} has {len(ids)} tokens; the model takes from 1 to {positions - 1}.")


def generate(
    model: Any, prompts: Sequence[list[int]], new_tokens: int, positions: int | None, world: World, **sampling: Any
) -> list[Generated]:
    """Greedy, unless `sampling` says otherwise. The ranks share the prompts, and each gets all the results.

    They run the model equally often, as a sharded one needs: a rank without a batch repeats a prompt.
    """
    rooms = [min(new_tokens, (positions or math.inf) - len(ids)) for ids in prompts]
    batches = _batches(prompts, rooms, min(_MOST_ROWS, math.ceil(len(prompts) / world.size)))
    results: dict[int, Generated] = {}
    for first in range(0, len(batches), world.size):
        is_own = first + world.rank < len(batches)
        batch = batches[first + world.rank] if is_own else batches[0][:1]
        settings = {"do_sample": False, "max_new_tokens": rooms[batch[0]], "synced_gpus": world.size > 1} | sampling
        generated = _generate_batch(model, [prompts[at] for at in batch], world.device, settings)
        results |= zip(batch, generated, strict=True) if is_own else ()
    results = {at: each for of_rank in world.gather(results) for at, each in of_rank.items()}
    return [results[at] for at in range(len(prompts))]


def _batches(prompts: Sequence[list[int]], rooms: Sequence[float], most_rows: int) -> list[list[int]]:
    """Prompts of like length go together, and only those with equally much room."""
    batches: list[list[int]] = []
    for at in sorted(range(len(prompts)), key=lambda at: len(prompts[at])):
        rows = len(batches[-1]) + 1 if batches and rooms[batches[-1][0]] == rooms[at] else math.inf
        if rows > most_rows or rows * (len(prompts[at]) + rooms[at]) > _MOST_TOKENS:
            batches.append([])
        batches[-1].append(at)
    return batches


def _generate_batch(model: Any, prompts: list[list[int]], device: torch.device, settings: Any) -> list[Generated]:
    """Each is padded on the left with its own first token, since a repetition penalty counts padding too."""
    width = max(map(len, prompts))
    ids_BL = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts], device=device)
    mask_BL = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
    output_BL = model.generate(ids_BL, attention_mask=mask_BL, use_cache=True, **settings)
    stops = model.generation_config.eos_token_id
    stops, results = stops if isinstance(stops, list) else [stops], []
    for new in output_BL[:, width:].tolist():
        end = next((at for at, token in enumerate(new) if token in stops), None)
        results.append(Generated(new[:end], is_cut_off=end is None))
    return results
