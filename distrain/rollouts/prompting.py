"""From prompts to the sampler's requests, and from its completions to `Sample`s."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from distrain.data.encode.token_ids import SpecialIds, looks_padded
from distrain.data.limits import ModelLimits, past_the_vocabulary
from distrain.data.prompt_rows import Prompt
from distrain.data.row import IGNORE_INDEX
from distrain.errors import UserError
from distrain.rollouts.requests import Completion, Request
from distrain.rollouts.sample import Sample
from distrain.runtime.seeds import derive


def require_generation(model_class: Any) -> None:
    if not model_class.can_generate():
        raise UserError(
            f"{model_class.__name__} has no generate method. Let it inherit from transformers.GenerationMixin too."
        )


def check_prompts(prompts: Sequence[Prompt], limits: ModelLimits, tokenizer: Any) -> None:
    positions, vocabulary = limits.max_positions, limits.vocabulary(tokenizer)
    for number, prompt in enumerate(prompts, 1):
        name = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
        if not prompt.ids:
            raise UserError(f"{name} is empty, and this model has no BOS to start from. Give it some text.")
        if positions and len(prompt.ids) >= positions:
            raise UserError(f"{name} has {len(prompt.ids)} tokens; the model takes from 1 to {positions - 1}.")
        if vocabulary and max(prompt.ids) >= vocabulary:
            raise past_the_vocabulary(name, max(prompt.ids), vocabulary)


def check_counts(max_new_tokens: Any, n: Any) -> None:
    for name, value in {"max_new_tokens": max_new_tokens, "n": n}.items():
        if not isinstance(value, Integral) or value < 1:
            raise UserError(f"{name} must be a whole number of 1 or more, not {value!r}.")


def requests_for(prompts: Sequence[Prompt], max_new_tokens: int, n: int, key: Sequence[Any]) -> list[Request]:
    """`key` is the seed, then whatever tells this call from others. Each prompt adds its place."""
    check_counts(max_new_tokens, n)
    seed, *call = key
    return [
        Request(prompt.ids, int(max_new_tokens), derive(seed, "sampling", *call, place), range(n))
        for place, prompt in enumerate(prompts)
    ]


def samples_of(
    prompts: Sequence[Prompt], completions: Sequence[Sequence[Completion]], tokenizer: Any, stop_tokens: Collection[int]
) -> list[Sample]:
    """Prompt by prompt."""
    special = SpecialIds.of(tokenizer)
    return [
        Sample(
            text_of(each.ids, tokenizer, stop_tokens),
            each.ids,
            each.logprobs,
            each.is_cut_off,
            _row(prompt, each, special),
        )
        for prompt, of_prompt in zip(prompts, completions, strict=True)
        for each in of_prompt
    ]


def text_of(ids: Sequence[int], tokenizer: Any, stop_tokens: Collection[int], *, special: bool = True) -> str:
    """Without the stop token. A head may be wider than the vocabulary, and its other ids have no text."""
    said = ids[:-1] if ids and ids[-1] in stop_tokens else ids
    known = len(tokenizer)
    return tokenizer.decode(
        [each for each in said if each < known or tokenizer.is_fast], skip_special_tokens=not special
    )


def _row(prompt: Prompt, completion: Completion, special: SpecialIds) -> dict[str, Any]:
    """It gets an attention mask only where a run of pad ids or EOS would otherwise be read as padding."""
    ids, labels = [*prompt.ids, *completion.ids], [IGNORE_INDEX] * len(prompt.ids) + completion.ids
    mask = {"attention_mask": [1] * len(ids)} if looks_padded(ids, labels, special) else {}
    return {"input_ids": ids, "labels": labels, **mask, **prompt.image_column}
