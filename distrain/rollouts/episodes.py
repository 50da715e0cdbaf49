"""Episodes: what follows a prompt, over one turn or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distrain.rollouts.requests import Request, Sampler, Sampling


@dataclass(frozen=True)
class Episode:
    """All tokens after a prompt: the sampled ones, and the results of any tools between the turns."""

    ids: list[int]
    logprobs: list[float]  # the sampler's; 0 for a token that was not sampled
    is_sampled: list[bool]
    is_cut_off: bool
    messages: list[dict[str, Any]] | None = None  # with tools, the turns and the results


def run_episodes(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> list[list[Episode]]:
    """For each request, an episode for each of its samples. All ranks call it alike, and each gets them all."""
    return [
        [Episode(each.ids, each.logprobs, [True] * len(each.ids), each.is_cut_off) for each in completions]
        for completions in sampler.sample(requests, sampling)
    ]
