"""Episodes: what follows a prompt, over one turn or, with tools, several.

Each turn's ids are appended as they were sampled. Only the results of tools are tokenized.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from distrain.data.encode.content import Message
from distrain.rollouts.requests import Completion, Request, Sampler, Sampling
from distrain.rollouts.tools import Tools


@dataclass
class Episode:
    """All tokens after a prompt: the sampled ones, and the results of any tools between the turns."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 for a token that was not sampled
    is_sampled: list[bool] = field(default_factory=list)
    is_cut_off: bool = False  # it ran out of tokens, or of turns, before its last answer
    messages: list[Message] | None = None  # with tools, the turns and the results

    def add_turn(self, completion: Completion) -> None:
        self.ids += completion.ids
        self.logprobs += completion.logprobs
        self.is_sampled += [True] * len(completion.ids)
        self.is_cut_off = completion.is_cut_off

    def add_context(self, ids: list[int]) -> None:
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.is_sampled += [False] * len(ids)


_Running = tuple[Request, Episode]  # the request is that of the episode's latest turn


def run_episodes(
    sampler: Sampler,
    requests: Sequence[Request],
    sampling: Sampling,
    tools: Tools | None = None,
    positions: int | None = None,
) -> list[list[Episode]]:
    """For each request, an episode for each of its samples. All ranks call it alike, and each gets them all.

    `max_new_tokens` is for the whole episode, and `positions` is the most tokens that the model takes.
    """
    episodes = [[Episode(messages=[] if tools else None) for _ in request.samples] for request in requests]
    running = [
        (replace(request, samples=range(number, number + 1)), episode)
        for request, of_request in zip(requests, episodes, strict=True)
        for number, episode in zip(request.samples, of_request, strict=True)
    ]
    for turns in itertools.count(1):
        completions = list(itertools.chain.from_iterable(sampler.sample(requests, sampling)))
        for (_, episode), completion in zip(running, completions, strict=True):
            episode.add_turn(completion)
        running = _after_the_calls(running, completions, tools, turns, positions) if tools else []
        if not (requests := [request for request, _ in running]):
            break
    return episodes


def _after_the_calls(
    running: list[_Running], completions: list[Completion], tools: Tools, turns: int, positions: int | None
) -> list[_Running]:
    """The episodes that go on. No tool runs for one that could not read its result."""
    calling: list[tuple[Request, Episode, Message]] = []
    for (request, episode), completion in zip(running, completions, strict=True):
        said = completion.ids if completion.is_cut_off else completion.ids[:-1]
        answer = tools.call_format.parse(said, request.ids)
        episode.messages = [*(episode.messages or ()), answer]
        if "tool_calls" in answer and not completion.is_cut_off:
            episode.is_cut_off = True  # until it has answered
            after = _followed_by(request, completion.ids, positions)
            calling += [(after, episode, answer)] if turns < tools.max_turns and after.max_new_tokens > 0 else []
    going_on = []
    for (request, episode, _), results in zip(calling, tools.results([answer for *_, answer in calling]), strict=True):
        ids = tools.call_format.ids_after(results, stop=episode.ids[-1])
        if (after := _followed_by(request, ids, positions)).max_new_tokens > 0:
            episode.add_context(ids)
            episode.messages = [*(episode.messages or ()), *results]
            going_on.append((after, episode))
    return going_on


def _followed_by(request: Request, ids: list[int], positions: int | None) -> Request:
    longer = [*request.ids, *ids]
    room = min(request.max_new_tokens - len(ids), (positions or math.inf) - len(longer))
    return replace(request, ids=longer, max_new_tokens=int(room), position=request.position + len(ids))
