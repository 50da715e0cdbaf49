"""A run that is held open for the user's own loop. It keeps the ranks together, and acts on signals and failures."""

import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal, NoReturn, TypeVar

import torch

from distrain.commands.session import session
from distrain.errors import RunError, UserError
from distrain.recipe import Recipe
from distrain.runtime import console, failures
from distrain.runtime.digests import digest_of
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import join
from distrain.training.live_model import LiveModel
from distrain.training.meetings import Arrival, Meetings, are_alike
from distrain.training.run import FINISHED_BY_THE_USER, Run
from distrain.training.start import started

T = TypeVar("T")

FINISHED = "finished"
_RUN_THE_MODEL, _CLOSED = "model", "Trainer.close"


class LeaveBlock(SystemExit):
    """The recipe has ended the run. A trainer's `with` block ends at it, and without one, the script."""


class OpenRun:
    """The `Run` behind a `Trainer`, between the calls of the user's code."""

    def __init__(self, recipe: Recipe, *, overwrite: bool) -> None:
        self.ended_by: str | None = None  # `FINISHED`, or what stopped the run
        # What is held until the trainer is closed, and what only until the run ends: its folder and the signals.
        self._held, self._running = ExitStack(), ExitStack()
        self._run: Run | None = None
        self._held.enter_context(session())
        self._held.enter_context(self._running)
        self._release = weakref.finalize(self, self._held.close)
        self._release.atexit = False  # type: ignore[misc]
        with self._closing_on_failure():
            self.world = join(recipe.layout.timeout_minutes)
            self._stop = StopRequest(self.world.size)
            with self._in_a_call():
                self._open(recipe, overwrite)

    def _open(self, recipe: Recipe, overwrite: bool) -> None:
        start = self._running.enter_context(started(recipe, self.world, overwrite=overwrite, takes_any_rows=True))
        assert start
        self._running.enter_context(self._stop)  # until here a signal ends the process, at no loss
        self._run = run = Run(start, self.world, self._stop)
        self._running.enter_context(run.watched())
        self._model = LiveModel(run.module.engine, lambda name: self._meet(_RUN_THE_MODEL + name))
        self._meetings = Meetings(run.module.engine, self._model, _RUN_THE_MODEL)
        if not start.point.is_finished:  # else it stays as it is, unless the loop takes another step
            run.begin()
        self._meetings.begin("the loop around the Trainer")

    @property
    def run(self) -> Run:
        if self._run is None:
            raise UserError("This Trainer is closed. Create another, which resumes the run from its checkpoint.")
        return self._run

    @property
    def model(self) -> Any:
        return self.run and self._model.view

    @contextmanager
    def call(self, name: str, read: Callable[[Run], T], kind: Literal["reads", "trains", "saves"]) -> Iterator[T]:
        """A call that takes all ranks. It gives the arguments as `read` has checked them, once all have the same.

        An error in `read` leaves the run as it was. One in the block fails the run, as the ranks may have parted.
        A call that `saves` goes ahead after a signal, and only one that `trains` heeds the recipe's own reasons to end.
        """
        run, error = self.run, None
        with self._in_a_call():
            try:
                arguments = read(run)
            except Exception as raised:
                error = raised
            signal_name = self._meet(name, repr(error) if error else digest_of(arguments))
            if error:
                raise error
            if kind != "saves" and (reason := run.stopped_by or signal_name):
                self.stop(reason)
            if kind == "trains":
                self._require_steps_left()
            with self._closing_on_failure(), run.keeping_the_step() if kind == "reads" else nullcontext():
                yield arguments

    def _require_steps_left(self) -> None:
        if self.run.progress.finished_by not in (None, FINISHED_BY_THE_USER):
            self.stop(FINISHED)
        if self.ended_by == FINISHED:
            raise UserError("This Trainer has finished its run. To take more steps, create another.")
        if reason := self.run.reason_to_stop:
            self.stop(reason)

    @contextmanager
    def _in_a_call(self) -> Iterator[None]:
        """Training seeds torch's generators, which the user's code must find as it left them."""
        device = self.world.device
        console.log_to(sys.stdout, silent=self.world.rank > 0)
        self._stop.interrupts_at_once = False
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode(False):
                yield
        finally:
            self._stop.interrupts_at_once = True

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._forget_the_run()
            with self._held:
                raise

    def _meet(self, call: str | None, arguments: object = None, error: BaseException | None = None) -> str | None:
        """Returns the name of a signal that any rank has had. On leaving, `call` is None, and `error` may be why."""
        failure = None if error is None or _is_a_stop(error) else failures.one_line(error)
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else self._stop.signal_number
        with self._closing_on_failure(), self.run.keeping_the_step():
            arrivals = self._meetings.meet(Arrival(call, arguments, (number, failure)))
        numbers, failed = zip(*(each.value for each in arrivals), strict=True)
        if any(failed) or not are_alike(arrivals):
            parting = _parting(arrivals, failed)
            if any(each.call is None for each in arrivals):
                self._save_and_fail(error if error and failure else parting)
            raise parting
        return signal.Signals(max(numbers)).name if any(numbers) else None

    def _save_and_fail(self, error: BaseException) -> NoReturn:
        with self._closing_on_failure():
            if not self.ended_by:
                self.run.save_new_steps()
            raise error

    def end(self, reason: str) -> None:
        """Finishes or stops the run, unless it has ended, and lets go of its folder. Raises after Ctrl-C."""
        if self.ended_by:
            return
        with self._closing_on_failure():
            self.run.finish() if reason == FINISHED else self.run.stop(reason)
            self.ended_by, was_interrupted = reason, any(self.world.gather(self._stop.is_interrupt))
            self._running.close()
        if was_interrupted:
            raise KeyboardInterrupt

    def stop(self, reason: str) -> NoReturn:
        """Ends the run, and takes the user's code out of its loop."""
        self.end(reason)
        if reason == signal.SIGINT.name:
            raise KeyboardInterrupt
        raise SystemExit(0) if reason.startswith("SIG") else LeaveBlock(0)

    def close(self, error: BaseException | None) -> None:
        """`error` is what the user's code has raised, if anything."""
        if self._run is None:
            return
        try:
            with self._in_a_call():
                reason = self._meet(None, error=error) or self._run.stopped_by
                if reason and not (error or self.ended_by):
                    self.stop(reason)
                self.end(reason or _CLOSED)
        finally:
            if self._run:  # after a failure, an engine that closes could wait for ranks that are gone
                self._run.module.engine.close()
            self._forget_the_run()
            self._release()

    def _forget_the_run(self) -> None:
        for name in ("_model", "_meetings"):
            vars(self).pop(name, None)
        self._run = None


def _is_a_stop(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)


def _parting(arrivals: list[Arrival], failed: tuple[str | None, ...]) -> Exception:
    """The one error of all ranks, when they are not about to do the same."""
    for rank, failure in enumerate(failed):
        if failure:
            return RunError(f"Rank {rank} has failed: {failure}")
    first = arrivals[0]
    rank, other = next((rank, each) for rank, each in enumerate(arrivals) if not are_alike([first, each]))
    if first.call == other.call:
        found = f"Rank {rank} passed other rows or arguments to trainer.{first.call} than rank 0"
    else:
        ours, theirs = (f"called trainer.{each.call}" if each.call else "closed the trainer" for each in (first, other))
        found = f"Rank 0 {ours}, but rank {rank} {theirs}"
    return UserError(
        f"{found}. Every rank must make the same calls with the same arguments, as distrain divides the work. "
        "Give all ranks the whole batch, and seed any random choice of rows alike."
    )
