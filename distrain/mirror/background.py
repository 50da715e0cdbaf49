"""The thread that uploads. Training only ever wakes it, so no store can stall or fail a step."""

import logging
import threading
import time
from collections.abc import Callable

from distrain.errors import UserError
from distrain.runtime.object_store import SILENT_SECONDS, Remote, StoreError

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0  # after a failure; it doubles
_LONGEST_PAUSE_SECONDS = 60
_SECONDS_BETWEEN_WARNINGS = 600
_LAST_TRIES = 3


class BackgroundUploads:
    """Calls `upload` after each `wake`, and again after each failure."""

    def __init__(self, remote: Remote, upload: Callable[[], None]) -> None:
        self._remote, self._upload = remote, upload
        self._is_wanted, self._is_ending = threading.Event(), threading.Event()
        self._failure: str | None = None  # of the latest upload
        self._warned_at: float | None = None
        self._is_uploading = self._is_abandoned = False
        self._is_wanted.set()
        self._thread = threading.Thread(target=self._work, name="distrain-mirror", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if self._is_uploading and self._remote.is_silent:
            self._warn(f"it has not answered for {SILENT_SECONDS} s")
        self._is_wanted.set()

    def finish(self, seconds: float) -> str | None:
        """Waits for one more upload. Returns why the copy is not up to date, if it is not."""
        self._is_ending.set()
        self._is_wanted.set()
        try:
            self._remote.unless_silent(self._thread.join, seconds)
        except StoreError as error:
            return self._failure or str(error)
        finally:
            self.abandon()
        return self._failure

    def abandon(self) -> None:
        """The thread begins no other upload."""
        self._is_abandoned = True
        self._is_ending.set()
        self._is_wanted.set()

    def _work(self) -> None:
        pause, last_tries = FIRST_PAUSE_SECONDS, 0
        while last_tries < _LAST_TRIES:
            self._is_wanted.wait()
            self._is_wanted.clear()
            if self._is_abandoned:
                return
            is_last = self._is_ending.is_set()
            try:
                self._upload_once()
            except UserError as error:  # the copy is another run's
                self._failure = str(error).rstrip(".")
                log.warning("This run is no longer mirrored: %s", error)
                return
            except Exception as error:
                self._failure, last_tries = str(error), last_tries + is_last
                if not self._is_ending.is_set():
                    self._warn(self._failure)
                    self._is_ending.wait(pause)
                elif last_tries < _LAST_TRIES:
                    time.sleep(FIRST_PAUSE_SECONDS * last_tries)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._is_wanted.set()
            else:
                if self._warned_at:
                    log.info("The mirror %s works again.", self._remote.label)
                self._failure, self._warned_at, pause = None, None, FIRST_PAUSE_SECONDS
                if is_last:
                    return

    def _upload_once(self) -> None:
        self._remote.note_answer()  # it has been asked nothing since the last one
        self._is_uploading = True
        try:
            self._upload()
        finally:
            self._is_uploading = False

    def _warn(self, reason: str) -> None:
        if not self._warned_at or time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning(
                "Could not copy to %s: %s. Training goes on, and it is tried again.", self._remote.label, reason
            )
