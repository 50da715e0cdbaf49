"""Runs several of the user's functions at once, as far as that is safe for code that was not written for threads."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

_SECONDS_OF_WAITING = 0.05  # a function that waits longer in a call is worth a thread


class ConcurrentCalls:
    """Awaits async functions together, and gives a thread to each plain one that has been seen to wait.

    Any other stays on the calling thread: it would gain nothing, and only the main thread can set an alarm signal,
    with which graders bound their time. No function ever runs beside itself.
    """

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        """`functions` are those that the calls will run, by name. The async ones among them are started first."""
        self._async = {name for name, function in (functions or {}).items() if _is_async(function)}
        self._waiting: set[str] = set()

    def run(self, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each call's result, or the exception that it raised."""
        outcomes: dict[str, Future[Any]] = {name: Future() for name in calls}
        waiting = [name for name in calls if name in self._waiting]
        with _running(_event_loop()):
            for name in waiting[1:]:
                threading.Thread(target=_settle, args=(outcomes[name], calls[name]), daemon=True).start()
            others = sorted((name for name in calls if name not in waiting), key=lambda name: name not in self._async)
            for name in [*others, *waiting[:1]]:
                idle = time.monotonic() - time.thread_time()
                _settle(outcomes[name], calls[name])
                if time.monotonic() - time.thread_time() - idle > _SECONDS_OF_WAITING:
                    self._waiting.add(name)
            return {name: outcome.result() for name, outcome in outcomes.items()}


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _settle(outcome: Future[Any], call: Callable[[], Any]) -> None:
    """Returns as soon as the call does. What has to be awaited is settled later, by the event loop."""
    try:
        result = call()
    except (Exception, SystemExit) as error:
        result = error
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(_settle_when_done(outcome, result), _event_loop())
    else:
        outcome.set_result(result)


async def _settle_when_done(outcome: Future[Any], awaitable: Awaitable[Any]) -> None:
    try:
        outcome.set_result(await awaitable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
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
