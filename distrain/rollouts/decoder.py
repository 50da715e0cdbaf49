"""Shares samples among the ranks, and finishes each in a batch or, where it must be, alone."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distrain.rollouts.batched import decode_in_batches
from distrain.rollouts.check import Decoding
from distrain.rollouts.choosing import add_next_tokens
from distrain.rollouts.drafts import Draft
from distrain.rollouts.generation_config import GenerationRules
from distrain.rollouts.inference_model import inference_model
from distrain.rollouts.memory import SamplingMemory
from distrain.rollouts.model_calls import ModelCalls, prompt_inputs
from distrain.rollouts.one_at_a_time import decode_alone
from distrain.rollouts.requests import Completion, Request, Sampling
from distrain.runtime.world import World


@dataclass(frozen=True)
class Decoder:
    """What sampling must know of a model, besides its weights."""

    world: World
    decoding: Decoding
    memory: SamplingMemory
    positions: int | None  # the most tokens that the model takes
    generation_keys: dict[str, Any]  # those of generation_config.json
    tokenizer: Any

    def own_drafts(self, requests: Sequence[Request]) -> list[Draft]:
        """This rank's equal share. A prompt's samples stay together as far as that allows."""
        drafts = [
            Draft(request, number, int(min(request.max_new_tokens, (self.positions or math.inf) - len(request.ids))))
            for request in requests
            for number in request.samples
        ]
        rank, size = self.world.rank, self.world.size
        return drafts[len(drafts) * rank // size : len(drafts) * (rank + 1) // size]

    def view(
        self,
        model: Any,
        dtype: torch.dtype,
        working_weights: Mapping[torch.Tensor, torch.Tensor],
        drafts: Sequence[Draft],
    ) -> Any:
        """The `inference_model` for these drafts."""
        new_tokens = max((draft.budget for draft in drafts), default=0)
        return inference_model(model, dtype, working_weights, has_room=self.memory.copies, new_tokens=new_tokens)

    def finish(self, model: Any, drafts: Sequence[Draft], sampling: Sampling) -> None:
        """Writes the drafts to their ends. Call it without gradients, and under the model's autocast."""
        rules, device = GenerationRules(model, self.generation_keys, sampling, self.tokenizer), self.world.device
        if self.decoding.batching and not rules.searches_beams:
            self._finish_in_batches(model, drafts, rules)
        for draft in (each for each in drafts if not each.is_finished):
            if rules.searches_beams:
                rules.search_beams(draft, prompt_inputs(draft.request, device))
            else:
                decode_alone(model, device, draft, functools.partial(add_next_tokens, rules))

    def _finish_in_batches(self, model: Any, drafts: Sequence[Draft], rules: GenerationRules) -> None:
        """A sample that grows too long for a batch is left empty. Alone, it then draws the same start again."""
        assert self.decoding.batching
        rooms = {draft: int(min(draft.budget, self.decoding.longest - len(draft.request.ids))) for draft in drafts}
        bounded = {draft: replace(draft, budget=room, ids=[], logprobs=[]) for draft, room in rooms.items() if room > 0}
        calls, extend = ModelCalls(model, self.world.device), functools.partial(add_next_tokens, rules)
        decode_in_batches(calls, self.decoding.batching, self.memory.most_rows, list(bounded.values()), extend)
        for draft, written in bounded.items():
            if written.has_stopped or written.budget == draft.budget:
                draft.ids, draft.logprobs, draft.has_stopped = written.ids, written.logprobs, written.has_stopped

    def completions(self, requests: Sequence[Request], own: Sequence[Draft]) -> list[list[Completion]]:
        """Of all ranks, by request."""
        found = itertools.chain.from_iterable(self.world.gather([draft.completion() for draft in own]))
        return [list(itertools.islice(found, len(request.samples))) for request in requests]
