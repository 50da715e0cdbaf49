"""A run that is held open for the user's own loop. It keeps the ranks together, and acts on signals and failures."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, NoReturn, TypeVar

import torch

from distrain.commands.session import open_trainers, session
from distrain.errors import RunError, UserError
from distrain.recipe import Recipe
from distrain.runtime import console, failures
from distrain.runtime.digests import digest_of
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import join
from distrain.training.live_model import LiveModel
from distrain.training.meetings import Arrival, Meetings, are_alike, mismatch
from distrain.training.run import FINISHED_BY_THE_USER, Run
from distrain.training.start import started

T = TypeVar("T")

FINISHED = "finished"
_RUN_THE_MODEL, _CLOSED = "trainer.model", "Trainer.close"


class LeaveBlock(SystemExit):
    """The recipe has ended the run. A trainer's `with` block ends at it, and without one, the script."""


class OpenRun:
    """The `Run` behind a `Trainer`, between the calls of the user's code."""

    def __init__(self, recipe: Recipe, *, overwrite: bool) -> None:
        self.ended_by: str | None = None  # `FINISHED`, or what stopped the run
        self._run: Run | None = None
        self._are_together = False  # in a failure
        # What is held until the trainer is closed, and what only until the run ends: its folder and the signals.
        self._held, self._running = ExitStack(), ExitStack()
        self._held.enter_context(session())
        self._held.push(self._forget_the_run)
        self._held.enter_context(self._running)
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
        open_trainers.append((self.world, self._meet))
        self._held.callback(open_trainers.remove, open_trainers[-1])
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
            signal_name = self._meet(
                f"trainer.{name}", repr(error) if error else self.world.size > 1 and digest_of(arguments)
            )
            if error:
                raise error
            if kind != "saves" and not self.ended_by and (reason := run.stopped_by or signal_name):
                self.stop(reason)
            if kind == "trains":
                self._require_steps_left()
            with self._reading() if kind == "reads" else self._closing_on_failure():
                yield arguments

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """No weight changes, so the step is saved if this fails. Ctrl-C ends it at once on a lone process."""
        with self._closing_on_failure(), self.run.keeping_the_step(), suppress(KeyboardInterrupt):
            self._stop.interrupts_at_once = True
            try:
                yield
                return
            finally:
                self._stop.interrupts_at_once = False
        self.stop(signal.SIGINT.name)

    def _require_steps_left(self) -> None:
        if self.run.progress.finished_by not in (None, FINISHED_BY_THE_USER):
            self.stop(FINISHED)
        if self.ended_by in (FINISHED, signal.SIGINT.name):
            ending = "finished" if self.ended_by == FINISHED else "stopped"
            raise UserError(f"This Trainer has {ending} its run. To take more steps, create another.")
        if reason := self.ended_by or self.run.reason_to_stop:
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
            with self._held:
                raise

    def _meet(self, call: str | None, arguments: object = None, error: BaseException | None = None) -> str | None:
        """Returns the name of a signal that any rank has had. On leaving, `call` is None, and `error` may be why."""
        failure = None if error is None or _is_a_stop(error) else failures.one_line(error)
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else self._stop.signal_number
        with self._closing_on_failure(), self.run.keeping_the_step():
            arrivals = self._meetings.meet(Arrival(call, arguments, (number, failure)))
        numbers, failed = zip(*(each.value for each in arrivals), strict=True)
        failures_by_rank = (RunError(f"Rank {rank} has failed: {each}") for rank, each in enumerate(failed) if each)
        if parting := next(failures_by_rank, None) or (not are_alike(arrivals) and mismatch(arrivals)):
            if any(each.call is None for each in arrivals):
                self._save_and_fail(error if error and failure else parting)
            raise parting
        return signal.Signals(max(numbers)).name if any(numbers) else None

    def _save_and_fail(self, error: BaseException) -> NoReturn:
        with self._closing_on_failure():
            if not self.ended_by:
                self.run.save_new_steps()
            self._are_together = True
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
            self.release()

    def release(self) -> None:
        """Lets go of everything, and saves nothing."""
        self._held.close()

    def _forget_the_run(self, failure: type[BaseException] | None, *_: object) -> None:
        """After a failure, an engine that closes could wait for ranks that are gone."""
        if self._run and (not failure or self.world.size == 1 or self._are_together):
            self._run.module.engine.close()
        self._run = None
        for name in ("_model", "_meetings"):
            vars(self).pop(name, None)


def _is_a_stop(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)
