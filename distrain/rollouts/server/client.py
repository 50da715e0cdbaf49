"""Rank 0's side of the server: it keeps the server on the current weights, and draws many samples at once."""

import math
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

from distrain.rollouts.requests import Completion
from distrain.rollouts.server.apis import Api, Draw
from distrain.rollouts.server.connection import PAUSES, Disconnected, ServerError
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
        before = self._loaded
        self.unload()
        if weights.model and weights.model != (before and before.model):
            self.api.load_weights(weights.model)
        if weights.adapter:
            self.api.load_adapter(weights.name, weights.adapter)
        self._loaded = weights

    def unload(self) -> None:
        """A server that cannot be reached is the next request's concern."""
        loaded, self._loaded = self._loaded, None
        if loaded and loaded.adapter:
            with suppress(Disconnected):
                self.api.unload_adapter(loaded.name)

    def complete(self, draws: Sequence[Draw]) -> list[Completion]:
        """After a broken connection the weights are loaded again, and the draws that are left are sent again."""
        weights, done, fruitless_tries = self._loaded, dict[int, Completion](), 0
        assert weights
        while True:
            had = len(done)
            failure = self._send([place for place in range(len(draws)) if place not in done], draws, done)
            if failure is None:
                return [done[place] for place in range(len(draws))]
            fruitless_tries = 0 if len(done) > had else fruitless_tries + 1
            if not isinstance(failure, Disconnected) or fruitless_tries > len(PAUSES):
                raise failure
            self._loaded = None
            self.load(weights)

    def _send(self, places: list[int], draws: Sequence[Draw], done: dict[int, Completion]) -> Exception | None:
        """Fills `done`, and begins no request after one has failed. The threads never keep a process from ending."""
        waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        failures: list[Exception] = []
        for place in places:
            waiting.put(place)

        def work() -> None:
            try:
                while not failures:
                    place = waiting.get_nowait()
                    done[place] = self._complete(draws[place])
            except queue.Empty:
                pass
            except Exception as error:
                failures.append(error)

        count = min(self._concurrency, len(places))
        threads = [threading.Thread(target=work, name="distrain-sampling", daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt:
            failures.append(ServerError("interrupted"))
            raise
        return next((each for each in failures if isinstance(each, Disconnected)), failures[0] if failures else None)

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
