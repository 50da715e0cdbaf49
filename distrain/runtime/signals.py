"""Turns signals into a request to stop, which the ranks then agree on between two steps."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, ClassVar, Self

SUPERVISED = "DISTRAIN_SUPERVISED"  # set for the ranks that `distrain train` starts
_FIRST_PARENT = os.getppid()


def stop_signals() -> list[int]:
    """The signals that make a run save and stop. SIGHUP, from a closed terminal, is one unless `nohup` ignores it."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *([] if is_nohup else [signal.SIGHUP])]


def has_launcher() -> bool:
    return any(name in os.environ for name in (SUPERVISED, "TORCHELASTIC_RUN_ID", "ACCELERATE_MIXED_PRECISION"))


def launcher_is_gone() -> bool:
    """Accelerate's one-process launcher dies of SIGTERM without passing it on."""
    return has_launcher() and os.getppid() != _FIRST_PARENT


class StopRequest:
    """A context that records stop signals in place of dying of them.

    Several may be open, as for two trainers. Each then gets every signal, and they may end in any order.
    """

    _open: ClassVar[list["StopRequest"]] = []

    def __init__(self, ranks: int) -> None:
        # Launchers pass a signal on to ranks that the terminal has already given it to, so theirs come twice.
        self._second_interrupt_ends = ranks == 1 and not has_launcher()
        self.interrupts_at_once = False  # set while the user's code runs, which a lone process can leave safely
        self._received: list[int] = []
        self._first_received_at: float | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
            self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self not in self._open:
            return
        later = self._open[self._open.index(self) + 1 :]
        self._open.remove(self)
        if later:
            later[0]._previous = self._previous
            return
        for number, handler in self._previous.items():
            # A late copy of the signal must not turn a clean stop into a kill.
            signal.signal(number, signal.SIG_IGN if self._received and not self._second_interrupt_ends else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        ends_at_once = number in self._received or all(each.interrupts_at_once for each in self._open)
        if number == signal.SIGINT and self._second_interrupt_ends and ends_at_once:
            raise KeyboardInterrupt
        for request in self._open:
            request._received.append(number)
            request._first_received_at = request._first_received_at or time.monotonic()

    @property
    def seconds_waiting(self) -> float:
        return time.monotonic() - self._first_received_at if self._first_received_at else 0

    @property
    def is_interrupt(self) -> bool:
        return signal.SIGINT in self._received

    @property
    def signal_number(self) -> int:
        """0 if there is no request. A launcher that has died counts as one."""
        if self._received:
            return self._received[0]
        return signal.SIGTERM if launcher_is_gone() else 0
