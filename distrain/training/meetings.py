"""Keeps the ranks together while they run the user's code: a callback, or the loop around a `Trainer`."""

import time
from dataclasses import dataclass
from typing import Any

from distrain.engines.base import Engine
from distrain.errors import RunError, UserError
from distrain.runtime import failures
from distrain.training.live_model import LiveModel


@dataclass(frozen=True)
class Arrival:
    """What a rank is about to do."""

    call: str | None  # None: it has come to the end of the user's code
    arguments: object = None  # equal for equal arguments
    value: Any = None  # for the other ranks, and not compared


def are_alike(arrivals: list[Arrival]) -> bool:
    return all((each.call, each.arguments) == (arrivals[0].call, arrivals[0].arguments) for each in arrivals)


def mismatch(arrivals: list[Arrival]) -> UserError:
    """The one error of all ranks, when a script's are not about to do the same."""
    first = arrivals[0]
    rank, other = next((rank, each) for rank, each in enumerate(arrivals) if not are_alike([first, each]))
    if first.call == other.call:
        found = f"Rank {rank} passed other rows or arguments to {first.call} than rank 0"
    else:
        ours, theirs = (f"called {each.call}" if each.call else "closed the trainer" for each in (first, other))
        found = f"Rank 0 {ours}, but rank {rank} {theirs}"
    return UserError(
        f"{found}. Every rank must make the same calls with the same arguments, as distrain divides the work. "
        "Give all ranks the whole batch, and seed any random choice of rows alike."
    )


class Meetings:
    """The ranks meet before each call that takes them all, so that a rank that strays is an error and not a hang."""

    def __init__(self, engine: Engine, model: LiveModel, model_call: str) -> None:
        """Any of the ranks may make the `model_call` alone. The others then take part in its collectives."""
        self._engine, self._model, self._model_call = engine, model, model_call
        self.begin("")

    def begin(self, code: str) -> None:
        """The ranks now start on the user's code, for which `code` has the words."""
        self._code, self._met_at = code, time.monotonic()

    def meet(self, own: Arrival) -> list[Arrival]:
        """Every rank's arrival."""
        while True:
            arrivals = self._gather(own)
            if own.call == self._model_call:
                return [own] * len(arrivals)
            if all(each.call != self._model_call for each in arrivals):
                return arrivals
            self._model.run_idle()

    def _gather(self, own: Arrival) -> list[Arrival]:
        """The timeout comes on top of the time that this rank took, since the others may have as much to do."""
        arrived = time.monotonic()
        seconds = self._engine.timeout.total_seconds() + arrived - self._met_at
        try:
            arrivals = self._engine.world.gather_within(seconds, own)
        except RuntimeError as error:
            if time.monotonic() - arrived < 0.99 * seconds:  # a rank has gone
                raise
            raise RunError(
                f"Timed out waiting for another rank, which has stalled in {self._code}.{failures.who_stalled()} The "
                "same command resumes from the newest checkpoint. If that code can really take this much longer on "
                "one rank than on another, raise layout.timeout_minutes."
            ) from error
        self._met_at = time.monotonic()
        return arrivals
