"""How long a rank has waited for the others on the host. A slow rank waits least, and a stalled one not at all."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Waits:
    """The main thread's waits in the host's collectives. The thread that saves checkpoints does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.limit: float | None = None  # of the wait that is under way, where it is not `layout.timeout_minutes`
        self._thread, self._is_waiting = threading.current_thread(), False

    @contextmanager
    def timed(self, limit: float | None = None) -> Iterator[None]:
        if threading.current_thread() is not self._thread or self._is_waiting:
            yield
            return
        began, self.limit, self._is_waiting = time.perf_counter(), limit, True
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - began
            self.limit, self._is_waiting = None, False
