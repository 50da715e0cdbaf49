"""Saves a finished step when code that only observes it fails, on any rank."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
import torch.distributed as dist

from distrain.checkpoint.format import Progress
from distrain.runtime.world import World

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SECONDS_FOR_RANKS_TO_JOIN = 15  # a rank that takes longer is gone


class Rescue:
    """A context for the training loop, within which `covering` wraps each step's evaluation, callbacks and logging.

    When one rank fails, the others may be stuck in a collective or in the user's code. So each has a thread that
    does the saving, and that hears of the failure through the ranks' key-value store. No weight can have changed
    meanwhile, since an update needs the rank that failed.
    """

    def __init__(self, world: World, save: Callable[[Progress], None]) -> None:
        self.world, self._save = world, save
        self._name = f"distrain/rescue/{world.on_rank0(uuid.uuid4)}"
        self.progress: Progress | None = None
        self._updated: Any = None  # a CUDA event that follows the step's update
        self._has_failed, self._is_over = False, threading.Event()
        self._is_saving = False
        self._thread = threading.Thread(target=self._watch, name="distrain-rescue", daemon=True)

    def __enter__(self) -> Self:
        if self.world.size > 1:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        if self.world.size > 1:
            self._thread.join(_SECONDS_FOR_RANKS_TO_JOIN + 2 * _POLL_SECONDS)  # a frozen store would hold it for good
            if self._is_saving:
                self._thread.join()
        elif self._has_failed:
            self._try_to_save()

    @contextmanager
    def covering(self, progress: Progress) -> Iterator[None]:
        """`progress` is what to save if the block fails. A second Ctrl-C still ends the process at once."""
        if self.world.size > 1 and self.world.device.type == "cuda":
            self._updated = torch.cuda.Event()
            self._updated.record()
        self.progress = progress
        try:
            yield
        except (Exception, SystemExit):
            self._has_failed = True
            raise

    def _watch(self) -> None:
        try:
            store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            while not self._is_over.wait(_POLL_SECONDS):
                if self._ranks_ready(store):
                    break
            else:
                if not self._has_failed:
                    return
            if self._all_ranks_join(store):
                self._try_to_save()
        except RuntimeError:
            pass  # the store has gone with rank 0

    def _ranks_ready(self, store: Any, joining: int = 0) -> int:
        """How many ranks are ready to save the step that this one is at."""
        return store.add(f"{self._name}/{self.progress.step}", joining) if self.progress else 0

    def _all_ranks_join(self, store: Any) -> bool:
        deadline = time.monotonic() + _SECONDS_FOR_RANKS_TO_JOIN
        ready = self._ranks_ready(store, joining=1)
        while ready < self.world.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            ready = self._ranks_ready(store)
        return ready == self.world.size

    def _try_to_save(self) -> None:
        assert self.progress
        self._is_saving = True
        try:
            if self._updated:
                self._updated.synchronize()
            # The main stream may be waiting for a collective that will never end.
            with torch.cuda.stream(torch.cuda.Stream(self.world.device)) if self._updated else nullcontext():
                self._save(self.progress)
        except Exception as error:  # the first error is the one to raise
            log.warning("Step %d could not be saved: %s", self.progress.step, error)
