"""Finds how far an architecture's samples can be batched, by comparing logits with one row at a time.

It runs on a dummy model in fp32, as the kernels' checks do, and names no architecture.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from distrain.kernels.base import KernelConfig, Unsupported, reason_of
from distrain.kernels.forward import ModelForward
from distrain.models.dummy import build_dummy_model
from distrain.rollouts.batched import Batching, decode_in_batches
from distrain.rollouts.caches import CacheSize
from distrain.rollouts.drafts import Draft, Extend
from distrain.rollouts.model_calls import ModelCalls
from distrain.rollouts.one_at_a_time import decode_alone
from distrain.rollouts.requests import Request

_FASTEST_FIRST = (Batching(True, True), Batching(False, True), Batching(True, False), Batching(False, False))
_TOLERANCE = 1e-3  # of a token's logits, relative to their norm
# Each prompt's length, samples and new tokens. In three rows, the longest leaves first and the last two join.
# Two are equally long, so that rows also leave a batch that may have no padding.
_PROMPTS, _ROWS = ((13, 1, 2), (11, 2, 4), (11, 1, 2), (3, 1, 3)), 3


@dataclass(frozen=True)
class Decoding:
    """How one architecture is sampled. By default it is one row at a time."""

    batching: Batching | None = None
    cache: CacheSize = field(default_factory=CacheSize)
    longest: float = math.inf  # the tokens of a row, beyond which it must be alone
    reason: str | None = None  # why the fastest way is not used

    @property
    def label(self) -> str:
        if not self.batching:
            return "one row at a time"
        batches = "continuous batching" if self.batching.joins else "static batches"
        return batches if self.batching.pads else f"{batches}, no padded prompts"

    @property
    def notes(self) -> list[str]:
        """For the start-up summary. Prompts that are prefilled apart cost too little to mention."""
        if self.reason is None or (self.batching and self.batching.joins):
            return []
        return [f"running without {'continuous batching' if self.batching else 'batched sampling'}: {self.reason}"]


@torch.no_grad()
def choose_decoding(model_class: type, config: Any, device: torch.device) -> Decoding:
    """The fastest way that gives each row the logits that stock `generate` gives it alone."""
    reasons: list[str] = []
    with torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
        trial = _Trial(model_class, config, device)
        for batching in _FASTEST_FIRST:
            try:
                # A second try, as rounding can tip a token's choice between two experts.
                if not (trial.agrees(batching, seed=0) or trial.agrees(batching, seed=1)):
                    raise Unsupported("a row's results in a batch differ from its results alone")
                return Decoding(batching, trial.cache_size(), _longest_in_a_batch(config), next(iter(reasons), None))
            except Exception as error:
                reasons.append(reason_of(error))
    return Decoding(reason=reasons[-1])


def _longest_in_a_batch(config: Any) -> float:
    """Up to this length, a row's results do not depend on the longest row beside it. No short trial could show that.

    Dynamic RoPE changes only beyond the model's positions, where sampling ends.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    bounds = [text.floor_scale] if getattr(text, "attn_temperature_tuning", False) else []  # it counts the padding
    for keys in [rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))]:
        if keys.get("rope_type") == "longrope":
            bounds.append(keys["original_max_position_embeddings"])
    return min(bounds, default=math.inf) - 1


class _Trial:
    """A few prompts on a dummy model. Their new tokens are fixed, so that no near tie can tip."""

    def __init__(self, model_class: type, config: Any, device: torch.device) -> None:
        self.model_class, self.config, self.device = model_class, config, device
        self._alone: dict[int, list[torch.Tensor]] = {}  # by seed

    @functools.cached_property
    def calls(self) -> ModelCalls:
        model = build_dummy_model(self.model_class, copy.deepcopy(self.config), self.device)
        return ModelCalls(ModelForward(model, KernelConfig(), torch.float32, 0).model, self.device)

    def agrees(self, batching: Batching, seed: int) -> bool:
        decode = functools.partial(decode_in_batches, self.calls, batching, lambda _: _ROWS)
        found = self._logits(decode, seed, has_all_samples=True)
        expected = [
            alone
            for alone, (_, samples, _) in zip(self._logits_alone(seed), _PROMPTS, strict=True)
            for _ in range(samples)
        ]
        found_NV, expected_NV = torch.cat(found), torch.cat(expected)
        return bool(((found_NV - expected_NV).norm(dim=1) <= _TOLERANCE * expected_NV.norm(dim=1)).all())

    def cache_size(self) -> CacheSize:
        request = self._requests(0)[0]
        return CacheSize.of(self.calls.prefill([request])[1], len(request.ids))

    def _logits_alone(self, seed: int) -> list[torch.Tensor]:
        def decode(drafts: Sequence[Draft], extend: Extend) -> None:
            for draft in drafts:
                decode_alone(self.calls.model, self.device, draft, extend)

        if seed not in self._alone:
            self._alone[seed] = self._logits(decode, seed, has_all_samples=False)
        return self._alone[seed]

    def _logits(
        self, decode: Callable[[list[Draft], Extend], None], seed: int, *, has_all_samples: bool
    ) -> list[torch.Tensor]:
        """Of each draft. Each repeats the start of its prompt."""
        logits: dict[Draft, list[torch.Tensor]] = {
            Draft(request, number, request.max_new_tokens): []
            for request in self._requests(seed)
            for number in (request.samples if has_all_samples else [0])
        }

        def extend(logits_BV: torch.Tensor, drafts: Sequence[Draft]) -> None:
            for draft, logits_V in zip(drafts, logits_BV, strict=True):
                logits[draft].append(logits_V.float().nan_to_num(torch.nan, neginf=0).clamp(min=-1e4))  # masked tokens
                draft.ids.append(draft.request.ids[len(draft.ids)])

        decode(list(logits), extend)
        return [torch.stack(of_draft) for of_draft in logits.values()]

    def _requests(self, seed: int) -> list[Request]:
        vocabulary, random = self.calls.model.get_input_embeddings().weight.shape[0], np.random.default_rng(seed)
        return [
            Request(
                random.integers(vocabulary // 4, vocabulary // 2 + 1, length).tolist(), tokens, samples=range(samples)
            )
            for length, samples, tokens in _PROMPTS
        ]
