"""Runs several of the user's functions at once, as far as that is safe for code that was not written for threads."""

import asyncio
import functools
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

_SECONDS_OF_WAITING = 0.05  # a function that waits longer in a call is worth a thread
_NEVER = 10**7  # seconds


class ConcurrentCalls:
    """Awaits async functions together, and gives a thread to each plain one that has been seen to wait.

    The calling thread keeps the rest, and those that need it: one that sets an alarm, as graders do to bound their
    time, or that has failed in another thread, as with an SQLite connection. No function ever runs beside itself.
    """

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        """`functions` are those that the calls will run, by name. The async ones among them are started first."""
        self._async = {name for name, function in (functions or {}).items() if _is_async(function)}
        self._waiting: set[str] = set()
        self._staying: set[str] = set()  # on the calling thread

    def run(self, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each call's result, or the exception that it raised. One that fails in a thread is made again here."""
        movable = [name for name in calls if name in self._waiting - self._staying]
        in_threads = movable if self._staying.intersection(calls) else movable[1:]
        outcomes = self._run(calls, in_threads)
        failed = {name: calls[name] for name in in_threads if isinstance(outcomes[name], BaseException)}
        self._staying.update(failed)
        return outcomes | self._run(failed, []) if failed else outcomes

    def _run(self, calls: Mapping[str, Callable[[], Any]], in_threads: Sequence[str]) -> dict[str, Any]:
        outcomes: dict[str, Future[Any]] = {name: Future() for name in calls}
        with _running(_event_loop()):
            for name in in_threads:
                threading.Thread(target=_settle, args=(outcomes[name], calls[name]), daemon=True).start()
            here = (name for name in calls if name not in in_threads)
            for name in sorted(here, key=lambda name: name not in self._async):
                with self._watching(name):
                    _settle(outcomes[name], calls[name])
            return {name: outcome.result() for name, outcome in outcomes.items()}

    @contextmanager
    def _watching(self, name: str) -> Iterator[None]:
        """Notes whether a call waits, and whether it sets an alarm: that replaces the timer which is running."""
        other_timer = signal.getitimer(signal.ITIMER_REAL)[0]
        if not other_timer:
            signal.setitimer(signal.ITIMER_REAL, _NEVER)
        began, worked = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            seconds, left = time.monotonic() - began, signal.getitimer(signal.ITIMER_REAL)[0]
            if abs((other_timer or _NEVER) - seconds - left) > 1:
                self._staying.add(name)
            if not other_timer and left > _NEVER / 2:
                signal.setitimer(signal.ITIMER_REAL, 0)
        if seconds - (time.thread_time() - worked) > _SECONDS_OF_WAITING:
            self._waiting.add(name)


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _settle(outcome: Future[Any], call: Callable[[], Any]) -> None:
    """Returns as soon as the call does. What has to be awaited is settled later, by the event loop."""
    try:
        result = call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the timeouts of some libraries are no `Exception`
        result = error
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(_settle_when_done(outcome, result), _event_loop())
    else:
        outcome.set_result(result)


async def _settle_when_done(outcome: Future[Any], awaitable: Awaitable[Any]) -> None:
    try:
        outcome.set_result(await awaitable)
    except BaseException as error:
        outcome.set_result(error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, as a client that a module creates stays bound to the first loop that uses it."""
    return asyncio.new_event_loop()


@contextmanager
def _running(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
