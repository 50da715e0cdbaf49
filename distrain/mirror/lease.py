"""The right to write to a copy. One start holds it at a time, and a start that is killed loses it.

Each start writes a numbered file, and rewrites it while it lives. The highest number holds the lease. This needs no
conditional write, which some stores lack, and only lists that show what has been written.
"""

import json
import random
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from distrain.errors import UserError
from distrain.runtime.files import json_object_of
from distrain.runtime.object_store import Remote, StoreError

RENEWAL_SECONDS = 10
_FOLDER = ".writers"
_NAME = re.compile(rf"{re.escape(_FOLDER)}/(\d+)-\w+\.json")
_MISSED_RENEWALS = 3  # after which a holder counts as dead
_CLOCK_ERROR_SECONDS = 300  # between two machines


class Lease:
    """This start's claim on a copy. A thread renews it from `take` until `release`."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._name = remote, ""
        self._renewed_at, self._is_lost = 0.0, False
        self._writing, self._is_released = threading.Lock(), threading.Event()

    @property
    def is_taken(self) -> bool:
        return bool(self._name)

    def take(self) -> None:
        """Refuses if another start is alive. To tell that of one on another machine, it waits for its renewal."""
        with self._writing:
            if self._name or self._is_released.is_set():
                return
            while (ended := self._try_to_take()) is None:
                time.sleep(random.SystemRandom().uniform(0, RENEWAL_SECONDS / 5))  # so that two starts do not tie again
        threading.Thread(target=self._keep, name="distrain-lease", daemon=True).start()
        for name in ended:
            self._remote.remove(name)

    def _try_to_take(self) -> list[str] | None:
        """Returns the files of the earlier holders; None if another start has come, or woken, meanwhile."""
        earlier = {name: self._remote.read(name) for name in self._numbers()}
        self._wait_for_the_end_of(earlier)
        number = max(map(_number, earlier), default=0) + 1
        name, began = f"{_FOLDER}/{number}-{uuid.uuid4().hex}.json", time.time()
        self._remote.write(name, _record())
        if any(self._remote.read(other) != earlier.get(other) for other in self._numbers().keys() - {name}):
            self._remote.remove(name)
            return None
        self._name, self._renewed_at = name, began
        return list(earlier)

    def _wait_for_the_end_of(self, holders: dict[str, bytes]) -> None:
        """It updates their records. That of a start which has withdrawn is empty."""
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEWAL_SECONDS
        for name, first in holders.items():
            while not _has_ended(holder := json_object_of(holders[name])) and time.monotonic() < deadline:
                if holders[name] != first:
                    raise UserError(
                        f"Another run is writing to {self._remote.label} (process {holder['pid']} on "
                        f"{holder['host']}). Stop it, or choose another output_dir or checkpoint.mirror."
                    )
                time.sleep(RENEWAL_SECONDS / 20)
                holders[name] = self._remote.read(name)

    def _numbers(self) -> dict[str, int]:
        return {name: _number(name) for name in self._remote.files(_FOLDER) if _NAME.fullmatch(name)}

    def confirm(self) -> None:
        """Call it before each write. Nobody takes over a lease that was renewed lately, so it rarely asks the store."""
        if not self._is_fresh:
            self._renew()
        if self._is_lost:
            raise UserError(f"Another start has taken {self._remote.label} over.")
        self.check()

    def check(self) -> None:
        """As `confirm`, but it never asks the store, so it may be called within a request."""
        if self._is_lost or self._is_released.is_set() or not self._is_fresh:
            raise StoreError("the lease has not been renewed in time")

    @property
    def _is_fresh(self) -> bool:
        """By the wall clock, which also counts the time that a machine was suspended."""
        return abs(time.time() - self._renewed_at) < (_MISSED_RENEWALS - 0.5) * RENEWAL_SECONDS

    def _renew(self) -> None:
        with self._writing:
            if self._is_lost or self._is_released.is_set():
                return
            began = time.time()
            self._remote.write(self._name, _record())  # first, so that a start that is taking over sees it
            self._is_lost = max(self._numbers().values(), default=0) > _number(self._name)
            self._renewed_at = began
            if self._is_lost:
                self._remote.remove(self._name)

    def _keep(self) -> None:
        while not self._is_lost and not self._is_released.wait(RENEWAL_SECONDS):
            with suppress(StoreError):  # the next copy reports it
                self._renew()

    def stop_renewing(self) -> None:
        self._is_released.set()

    def release(self) -> None:
        """Spares the next start its wait. The file stays, so that the next number is higher."""
        self.stop_renewing()
        with self._writing:
            if self._name and not self._is_lost:
                self._remote.write(self._name, _record(is_released=True))


def _number(name: str) -> int:
    return int(name.removeprefix(f"{_FOLDER}/").partition("-")[0])


def _record(*, is_released: bool = False) -> bytes:
    process = psutil.Process()
    place = {"host": socket.gethostname(), "machine": _machine(), "pid": process.pid}
    return json.dumps(place | {"time": time.time(), "is_released": is_released}).encode()


def _machine() -> str | None:
    """Equal for two processes that see the same process ids. Containers can share a host name and still do not."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _has_ended(holder: dict[str, Any]) -> bool:
    """Whether its record alone proves that."""
    if not holder or holder["is_released"] or time.time() - holder["time"] > _CLOCK_ERROR_SECONDS:
        return True
    if not holder["machine"] or holder["machine"] != _machine():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
