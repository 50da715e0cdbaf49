"""Rank 0's side of the server: it keeps the server on the current weights, and draws many samples at once."""

import collections
import math
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

from distrain.rollouts.requests import Completion
from distrain.rollouts.server.apis import Api, Draw
from distrain.rollouts.server.weights import Published


class Client:
    """One run's use of a server."""

    def __init__(self, api: Api, concurrency: int, vocabulary: int) -> None:
        self.api, self._concurrency, self._vocabulary = api, concurrency, vocabulary
        self._loaded: Published | None = None

    def unload_leftovers(self, prefix: str) -> None:
        """The adapters that a killed start of this run has left."""
        for name in self.api.adapters_at_start:
            if name.startswith(prefix):
                self.api.unload_adapter(name)

    def load(self, weights: Published) -> None:
        """An adapter's base is loaded once, and again if the server has been restarted."""
        before = self._loaded
        has_kept_its_weights = self.unload()
        if weights.model and not (before and before.model == weights.model and has_kept_its_weights):
            self.api.load_weights(weights.model)
        if weights.adapter:
            self.api.load_adapter(weights.name, weights.adapter)
        self._loaded = weights

    def unload(self) -> bool:
        """Returns whether the server still had the run's adapter."""
        loaded, self._loaded = self._loaded, None
        return bool(loaded and loaded.adapter and self.api.unload_adapter(loaded.name))

    def complete(self, draws: Sequence[Draw]) -> list[Completion]:
        """It ends at the first failure. The threads are daemons, so requests that are under way hold up nothing."""
        waiting, done = collections.deque(enumerate(draws)), queue.SimpleQueue[tuple[int, Completion | Exception]]()

        def work() -> None:
            with suppress(IndexError):
                while True:
                    place, draw = waiting.popleft()
                    try:
                        done.put((place, self._complete(draw)))
                    except Exception as error:
                        waiting.clear()
                        done.put((place, error))

        completions: dict[int, Completion] = {}
        try:
            for _ in range(min(self._concurrency, len(draws))):
                threading.Thread(target=work, name="distrain-sampling", daemon=True).start()
            for _ in draws:
                place, outcome = done.get()
                if isinstance(outcome, Exception):
                    raise outcome
                completions[place] = outcome
        finally:
            waiting.clear()
        return [completions[place] for place in range(len(draws))]

    def _complete(self, draw: Draw) -> Completion:
        if draw.max_new_tokens < 1:
            return Completion([], [], is_cut_off=True)
        assert self._loaded
        found = self.api.complete(draw, self._loaded.name if self._loaded.adapter else None)
        if fault := self._fault_of(found, draw):
            raise self.api.server.error(f"sent a sample {fault}")
        return Completion(found.ids, found.logprobs, found.is_cut_off and found.ids[-1] not in draw.stop_tokens)

    def _fault_of(self, found: Completion, draw: Draw) -> str | None:
        ids, logprobs = found.ids, found.logprobs
        if not 0 < len(ids) <= draw.max_new_tokens or len(ids) != len(logprobs):
            return f"of {len(ids)} ids with {len(logprobs)} log-probabilities, when 1 to {draw.max_new_tokens} were due"
        if not all(isinstance(token, int) and 0 <= token < self._vocabulary for token in ids):
            return f"with an id outside the model's {self._vocabulary:,}. Start it on the model that is being trained"
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in logprobs):
            return "whose log-probabilities are not finite"
        if set(ids[:-1]) & set(draw.stop_tokens):
            return "that goes on after a stop token"
        if found.is_cut_off and len(ids) < draw.max_new_tokens and ids[-1] not in draw.stop_tokens:
            return f"that is cut off after {len(ids)} of {draw.max_new_tokens} tokens. Give it a longer context"
        return None
