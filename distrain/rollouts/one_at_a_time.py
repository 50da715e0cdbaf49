"""Sampling one row at a time, through the model's own `generate`. It is the batched loop's reference and fallback."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from distrain.rollouts.drafts import Draft, Extend
from distrain.rollouts.generation_config import without_generation_config
from distrain.rollouts.model_calls import prompt_inputs


def decode_alone(model: Any, device: torch.device, draft: Draft, extend: Extend) -> None:
    """Finishes a draft that has no tokens yet."""

    def choose(_: torch.Tensor, logits_BV: torch.Tensor) -> torch.Tensor:
        if not draft.is_finished:  # on a GPU, `generate` may run a step ahead of its stop
            extend(logits_BV, [draft])
        return torch.arange(logits_BV.shape[1], device=device).eq(draft.ids[-1]).float()[None]

    def is_finished(*_: Any, **__: Any) -> torch.Tensor:
        return torch.full((1,), draft.is_finished, device=device)

    with without_generation_config(model):
        model.generate(
            **prompt_inputs(draft.request, device),
            generation_config=GenerationConfig(max_new_tokens=draft.budget, use_cache=True, pad_token_id=0),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([is_finished]),
            synced_gpus=False,
        )
