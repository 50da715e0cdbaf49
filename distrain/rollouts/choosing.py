"""Chooses each draft's next token from its logits."""

from collections.abc import Sequence

import torch

from distrain.rollouts.drafts import Draft
from distrain.rollouts.draws import draw, nucleus
from distrain.rollouts.generation_config import GenerationRules
from distrain.runtime.host_copy import HostCopy


def add_next_tokens(rules: GenerationRules, logits_BV: torch.Tensor, drafts: Sequence[Draft]) -> None:
    """Reading the tokens is the one host sync of a decoding step."""
    logits_BV, temperature = logits_BV.float(), rules.temperature
    logprobs_BV = _at_temperature(logits_BV, temperature).log_softmax(1)
    scores_BV = rules.scores(logits_BV, drafts) if rules.changes_logits else logits_BV
    if temperature:
        probabilities_BV = scores_BV.softmax(1) if rules.changes_logits else logprobs_BV.exp()
        token_B = draw(nucleus(probabilities_BV, rules.top_p) if rules.top_p < 1 else probabilities_BV, drafts)
    else:
        token_B = scores_BV.argmax(1)
    logprob_B = logprobs_BV.gather(1, token_B[:, None])[:, 0]
    tokens, logprobs = HostCopy(torch.stack([token_B.double(), logprob_B.double()])).read().tolist()
    for draft, token, logprob in zip(drafts, tokens, logprobs, strict=True):
        draft.ids.append(int(token))
        draft.logprobs.append(logprob)
        draft.has_stopped = rules.stops(draft)


def _at_temperature(logits_BV: torch.Tensor, temperature: float) -> torch.Tensor:
    """The largest is taken off first, so that a tiny temperature does not overflow."""
    if temperature in (0, 1):
        return logits_BV
    return (logits_BV - logits_BV.amax(1, keepdim=True)).div_(max(temperature, torch.finfo(torch.float32).tiny))
