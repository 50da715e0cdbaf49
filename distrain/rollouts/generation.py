"""Generates text for many prompts, in batches, with stock `generate` and its KV cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import StopStringCriteria

from distrain.errors import UserError
from distrain.runtime.world import World

_MOST_ROWS, _MOST_TOKENS = 32, 32768  # in a batch; the tokens bound the KV cache
# Whatever generation_config.json says, each prompt stays as it is and gets one row of ids.
_ONE_ROW_EACH = {"num_return_sequences": 1, "return_dict_in_generate": False, "token_healing": False}


class Generated(NamedTuple):
    """The tokens that follow a prompt, without the stop token. As in transformers, a stop string stays."""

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
    model: Any,
    prompts: Sequence[list[int]],
    new_tokens: int,
    positions: int | None,
    world: World,
    tokenizer: Any,
    **sampling: Any,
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
        generated = _generate_batch(model, tokenizer, [prompts[at] for at in batch], world.device, settings)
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


def _generate_batch(
    model: Any, tokenizer: Any, prompts: list[list[int]], device: torch.device, settings: Any
) -> list[Generated]:
    """Each is padded on the left with its own first token, since a repetition penalty counts padding too."""
    width = max(map(len, prompts))
    ids_BL = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts], device=device)
    mask_BL = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
    output_BL = model.generate(
        ids_BL, attention_mask=mask_BL, use_cache=True, tokenizer=tokenizer, **_ONE_ROW_EACH, **settings
    )
    config = model.generation_config
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stop_strings = StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None
    return [_up_to_its_stop(row_L, width, stops, stop_strings) for row_L in output_BL.cpu()]


def _up_to_its_stop(row_L: torch.Tensor, start: int, stops: list[int], stop_strings: Any) -> Generated:
    """A row that stops before the others of its batch goes on with padding."""
    ids = row_L.tolist()
    for at in range(start, len(ids)):
        if ids[at] in stops:
            return Generated(ids[start:at], is_cut_off=False)
        if stop_strings and stop_strings(row_L[None, : at + 1], None).item():
            return Generated(ids[start : at + 1], is_cut_off=False)
    return Generated(ids[start:], is_cut_off=True)
