"""Runs the recipe's callbacks on every rank, and keeps the ranks together while they do."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from distrain.engines.base import Engine
from distrain.errors import RunError
from distrain.recipe.classes import UserFunction
from distrain.training.callbacks import Step
from distrain.training.live_generation import LiveGenerator
from distrain.training.live_model import LiveModel
from distrain.training.meetings import Arrival, Meetings, are_alike

_RUN_THE_MODEL = "step.model"


class CallbackRunner:
    """The ranks meet after each callback, and before each call in it that takes them all, so that they act alike."""

    def __init__(self, functions: Sequence[UserFunction], engine: Engine, generator: LiveGenerator) -> None:
        self.functions, self._engine, self._generator = functions, engine, generator
        self._model = LiveModel(engine, lambda name: self._meet(_RUN_THE_MODEL + name))
        self._meetings, self._running = Meetings(engine, self._model, _RUN_THE_MODEL), ""

    def run(self, metrics: dict[str, Any]) -> tuple[dict[str, float], set[str]]:
        """Returns rank 0's numbers, and what any rank has asked for."""
        numbers: dict[str, float] = {}
        requests: set[str] = set()
        if not self.functions:
            return numbers, requests
        metrics = {key: value for key, value in metrics.items() if key != "expert_load"}
        with self._engine.objective.language_model.as_stock():
            for function in self.functions:
                self._running = function.name
                self._meetings.begin(f"the callback {function.name}")
                seen, rank = MappingProxyType(metrics | numbers), self._engine.world.rank
                returned = function(Step(metrics["step"], seen, rank, self._model.view, self._generate, requests))
                by_rank = self._meet(None, value=(_numbers(returned, function.name, seen), requests))
                numbers |= by_rank[0][0]
                requests = set().union(*(asked for _, asked in by_rank))
        return numbers, requests

    def _generate(self, prompts: Sequence[Any], new_tokens: int) -> list[str]:
        self._meet("step.generate", repr((prompts, new_tokens)))
        return self._generator.answer(self._engine, prompts, new_tokens)

    def _meet(self, call: str | None, arguments: str = "", value: Any = None) -> Sequence[Any]:
        """Every rank's value. `call` is what this rank is about to do; None when its callback has returned."""
        arrivals = self._meetings.meet(Arrival(call, arguments, value))
        if not are_alike(arrivals):
            called = next(each.call for each in arrivals if each.call)
            alike = ", with the same prompts" if called == "step.generate" else ", as the model is sharded"
            raise RunError(f"callbacks: {self._running} must call {called} on every rank{alike}.")
        return [each.value for each in arrivals]


def _numbers(returned: Any, name: str, taken: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(returned, Mapping | None):
        raise RunError(f'callbacks: {name} returned a {type(returned).__name__}. Return None, or {{"name": number}}.')
    for key, value in (returned or {}).items():
        if not isinstance(key, str) or key in (*taken, "loss", "eval_loss"):
            raise RunError(f"callbacks: {name} returned {key!r}, which is taken or is no name. Choose another.")
        if not hasattr(value, "__float__") or getattr(value, "ndim", None):
            raise RunError(f"callbacks: {name} returned a {type(value).__name__} for {key!r}. Return a number.")
    return {key: float(value) for key, value in (returned or {}).items()}
