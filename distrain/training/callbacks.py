"""Callbacks: the user's functions, which get a read-only `Step`. `distrain` exports it, so no torch is imported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from distrain.errors import RunError
from distrain.recipe.classes import UserFunction

if TYPE_CHECKING:
    from distrain.runtime.world import World

Generate = Callable[[Sequence[Any], int], list[str]]


@dataclass(frozen=True)
class Step:
    """A training step that has just ended, as a callback gets it on every rank."""

    number: int
    metrics: Mapping[str, Any]
    """The step's line in metrics.jsonl, its evaluation's if it had one, and what earlier callbacks returned."""
    rank: int
    model: Any = field(repr=False)
    """The live model, to read. Under FSDP and ZeRO-3 its parameters are this rank's shards."""
    _generate: Generate = field(repr=False)
    _requests: set[str] = field(repr=False)

    def generate(self, prompts: Any, max_new_tokens: int = 256) -> list[str]:
        """Greedy answers, in the training prompt format. A prompt is text, a list of messages, or a row.

        All ranks must call it with the same prompts. They share the work, and each gets all the answers.
        """
        return self._generate([prompts] if isinstance(prompts, str) else list(prompts), max_new_tokens)

    def save(self) -> None:
        """Saves a checkpoint after this step."""
        self._requests.add("save")

    def stop(self) -> None:
        """Finishes the run after this step, with an evaluation and `final/`."""
        self._requests.add("stop")


class Callbacks:
    """The recipe's callbacks. The ranks compare notes after each, so that they act alike."""

    def __init__(self, references: Sequence[Any], world: "World") -> None:
        self.functions, self.world = [UserFunction(each, "callbacks") for each in references], world

    def run(self, metrics: dict[str, Any], model: Any, generate: Generate) -> tuple[dict[str, float], set[str]]:
        """Returns rank 0's numbers, and what any rank has asked for."""
        numbers: dict[str, float] = {}
        requests: set[str] = set()
        for function in self.functions:

            def together(prompts: Sequence[Any], new_tokens: int, name: str = function.name) -> list[str]:
                self._agree(name, repr((prompts, new_tokens)), None)
                return generate(prompts, new_tokens)

            seen = MappingProxyType(metrics | numbers)
            returned = function(Step(metrics["step"], seen, self.world.rank, model, together, requests))
            by_rank = self._agree(function.name, "done", (_numbers(returned, function.name, seen), requests))
            numbers |= by_rank[0][0]
            requests = set().union(*(asked for _, asked in by_rank))
        return numbers, requests

    def _agree(self, name: str, doing: str, value: Any) -> list[Any]:
        """Every rank's value. A rank that generated alone would otherwise wait for the others for ever."""
        doings, values = zip(*self.world.gather((doing, value)), strict=True)
        if len(set(doings)) > 1:
            raise RunError(f"callbacks: {name} must call step.generate on every rank, with the same prompts.")
        return list(values)


def _numbers(returned: Any, name: str, taken: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(returned, Mapping | None):
        raise RunError(f'callbacks: {name} returned a {type(returned).__name__}. Return None, or {{"name": number}}.')
    for key, value in (returned or {}).items():
        if not isinstance(key, str) or key in (*taken, "loss", "eval_loss"):
            raise RunError(f"callbacks: {name} returned {key!r}, which is taken or is no name. Choose another.")
        if not hasattr(value, "__float__") or getattr(value, "ndim", None):
            raise RunError(f"callbacks: {name} returned a {type(value).__name__} for {key!r}. Return a number.")
    return {key: float(value) for key, value in (returned or {}).items()}
