"""The decode loop, with continuous batching.

A prompt is prefilled once for all its samples. A finished sample leaves the batch, and waiting ones take its place.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distrain.data.micro_batch import send
from distrain.rollouts import caches
from distrain.rollouts.drafts import Draft, Extend
from distrain.rollouts.model_calls import ModelCalls

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one forward pass, unless it is of one prompt
_MOST_PADDING = {"cpu": 0.2, "cuda": 0.5}  # of a prompt in a prefill. A GPU would rather pad than launch more kernels
_SHORT_PROMPT = 512  # tokens. Fewer of the longer ones share a prefill, as eager attention holds each one's square
_LEAST_FREE_SHARE = 1 / 8  # of the batch, for more rows to join, as that copies the cache

_Group = list[Draft]  # samples of one prompt


@dataclass(frozen=True)
class Batching:
    """What an architecture allows in a batch."""

    pads: bool  # prompts of unequal length can share a prefill
    joins: bool  # rows can join a cache that has others


def decode_in_batches(
    calls: ModelCalls, batching: Batching, most_rows: Callable[[int], int], drafts: Sequence[Draft], extend: Extend
) -> None:
    """Finishes the drafts. `most_rows` says how many fit a batch whose longest row may reach so many tokens."""
    groups = [list(group) for _, group in itertools.groupby(drafts, key=lambda draft: id(draft.request))]
    waiting = deque(sorted(groups, key=lambda group: (-group[0].longest, -len(group[0].request.ids))))
    batch = _Batch(calls, batching, extend)
    while waiting or batch.rows:
        if waiting and (batching.joins or not batch.rows):
            prefills = list(_prefills(_admitted(waiting, batch.drafts, most_rows), batching, calls.device))
            if not batching.joins:  # the one cache of one prefill
                waiting.extendleft(reversed([group for later in prefills[1:] for group in later]))
                prefills = prefills[:1]
            batch.add(prefills)
        if batch.rows:
            batch.step()


def _admitted(waiting: deque[_Group], running: list[Draft], most_rows: Callable[[int], int]) -> list[_Group]:
    """Takes those that there is room for. Only a prompt with more samples than a batch has rows is split."""
    places = most_rows(max(draft.longest for draft in [waiting[0][0], *running]))
    free, admitted = places - len(running), []
    if free < _LEAST_FREE_SHARE * places:
        return []
    while waiting and len(waiting[0]) <= free:
        admitted.append(waiting.popleft())
        free -= len(admitted[-1])
    if waiting and free and len(waiting[0]) > places:
        admitted.append(waiting[0][:free])
        waiting[0] = waiting[0][free:]
    return admitted


def _prefills(groups: list[_Group], batching: Batching, device: torch.device) -> Iterator[list[_Group]]:
    """Prompts of similar length share a forward pass. One with media has its own."""
    padding = 0 if not batching.pads else _MOST_PADDING[device.type] if batching.joins else 1
    shared: list[_Group] = []
    for group in sorted(groups, key=lambda group: -len(group[0].request.ids)):
        request = group[0].request
        width = len(shared[0][0].request.ids) if shared else 0
        tokens = (len(shared) + 1) * width * max(1, width / _SHORT_PROMPT)
        if request.media:
            yield [group]
        elif len(request.ids) >= (1 - padding) * width and tokens <= PREFILL_TOKENS[device.type]:
            shared.append(group)
        else:
            yield shared
            shared = [group]
    if shared:
        yield shared


@dataclass
class _Row:
    """A draft's place in the cache, which holds all its tokens but the last."""

    draft: Draft
    offset: int  # its positions less its indices; images can take fewer positions than tokens

    @property
    def cached(self) -> int:
        return len(self.draft.request.ids) + len(self.draft.ids) - 1


class _Batch:
    """The samples that are being decoded together, and their cache."""

    def __init__(self, calls: ModelCalls, batching: Batching, extend: Extend) -> None:
        self.calls, self.batching, self.extend = calls, batching, extend
        self.rows: list[_Row] = []
        self.cache: Any = None
        self.width = 0  # of the cache, in tokens

    @property
    def drafts(self) -> list[Draft]:
        return [row.draft for row in self.rows]

    def add(self, prefills: list[list[_Group]]) -> None:
        """Each new sample gets its first token, and a row unless that ends it."""
        running = [caches.CacheRows(self.cache, None)] if self.rows else []
        parts = [part for groups in prefills if (part := self._prefill(groups))]
        if parts and self.batching.joins:
            self.width = max(row.cached for row in self.rows)
            self.cache = caches.join(running + parts, self.width)
        elif parts:
            self.width, self.cache = max(len(group[0].request.ids) for group in prefills[0]), parts[0].cache
            self.cache.reorder_cache(parts[0].index_B)

    def _prefill(self, groups: list[_Group]) -> caches.CacheRows | None:
        logits_PV, cache, positions = self.calls.prefill([group[0].request for group in groups])
        prompt_of = {draft: prompt for prompt, group in enumerate(groups) for draft in group}
        self.extend(logits_PV.index_select(0, self._index(list(prompt_of.values()))), list(prompt_of))
        prompt_of = {draft: prompt for draft, prompt in prompt_of.items() if not draft.is_finished}
        self.rows += [_Row(draft, positions[prompt] - len(draft.request.ids)) for draft, prompt in prompt_of.items()]
        return caches.CacheRows(cache, self._index(list(prompt_of.values()))) if prompt_of else None

    def step(self) -> None:
        """One more token for each row."""
        tokens, positions = [row.draft.ids[-1] for row in self.rows], [row.cached + row.offset for row in self.rows]
        padding = [self.width - row.cached for row in self.rows]
        self.extend(self.calls.decode(self.cache, tokens, positions, padding, self.width), self.drafts)
        self.width += 1
        if any(row.draft.is_finished for row in self.rows):
            self._drop_finished()

    def _drop_finished(self) -> None:
        """The last rows move into the gaps, so the others stay where they are."""
        kept = [place for place, row in enumerate(self.rows) if not row.draft.is_finished]
        holes = [place for place, row in enumerate(self.rows[: len(kept)]) if row.draft.is_finished]
        movers = dict(zip(holes, reversed(kept), strict=False))
        order = [movers.get(place, place) for place in range(len(kept))]
        self.rows = [self.rows[place] for place in order]
        if not self.rows:
            self.cache = None
        elif self.batching.joins:
            self.width = max(row.cached for row in self.rows)
            caches.keep_rows(self.cache, self._index(order), self._index(holes), self.width)
        else:
            self.cache.reorder_cache(self._index(order))

    def _index(self, places: list[int]) -> torch.Tensor:
        return send(np.array(places, np.int64), self.calls.device)
