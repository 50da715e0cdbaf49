"""Tokenizing processes.

Threads would not do: chat templates are Python. The processes are forked, so they need no `__main__` guard, work
in a notebook, and start with the tokenizer loaded.
"""

import itertools
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from distrain.data.encode.encoder import Located, RecordEncoder
from distrain.data.encode.shapes import Encoded
from distrain.data.read.fields import FieldNames
from distrain.errors import RunError, UserError
from distrain.runtime.environment import variables_set

log = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_encoder: RecordEncoder  # set in a worker only


def usable_cores(ranks: int = 1) -> int:
    """This process's share of the cores, where that many ranks of a node are busy.

    A rank that `srun` or `numactl` bound has its cores to itself, so what is divided is those of its launcher.
    """
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own, shared = len(os.sched_getaffinity(0)), len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    with suppress(OSError, ValueError):  # a container's quota of CPU time, which is "max" if it has none
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        shared = min(shared, math.ceil(quota / period))
    return max(1, min(own, shared // ranks))


def tokenizer_threads(count: int) -> AbstractContextManager[None]:
    return variables_set({"TOKENIZERS_PARALLELISM": str(count > 1).lower(), "RAYON_NUM_THREADS": str(count)})


class Workers:
    """A pool of processes that encode batches of records, started when there is enough data."""

    def __init__(self, encoder: RecordEncoder, count: int) -> None:
        self.encoder = encoder
        self.count = 1 if multiprocessing.current_process().daemon else count  # a daemon may have no children
        self._pool: ProcessPoolExecutor | None = None

    def encode(self, batches: Iterator[list[Located]], names: FieldNames) -> Iterator[Encoded]:
        """The results in order, with only a few batches in memory at a time."""
        for index, batch in enumerate(batches):
            # Little data needs no processes; and what the encoder learns from its first batch, they inherit.
            if self._pool or (index and self.count > 1 and self._start()):
                try:
                    yield from self._encode_in_pool(itertools.chain([batch], batches), names)
                except BrokenProcessPool:
                    raise RunError("A tokenizing process was killed, perhaps for memory. Lower data.workers.") from None
            else:
                yield self.encoder.encode(batch, names)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _encode_in_pool(self, batches: Iterator[list[Located]], names: FieldNames) -> Iterator[Encoded]:
        assert self._pool
        pending: deque[Future[Encoded]] = deque()
        while True:
            try:
                batch = next(batches, None)
            except UserError:
                for earlier in pending:  # the file's first mistake is the one to report
                    earlier.result()
                raise
            if batch is None:
                break
            pending.append(self._pool.submit(_encode, batch, names))
            if len(pending) > 3 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _start(self) -> bool:
        """False if the system refuses: it forks no process whose heap exceeds memory, and may limit their number."""
        before = set(multiprocessing.active_children())
        try:
            context = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(self.count, context, _become_worker, (self.encoder, os.getpid()))
            pool.submit(int)  # the first task forks them all
        except OSError as error:
            for process in set(multiprocessing.active_children()) - before:
                process.kill()
                process.join()
            log.info("tokenizing in this process alone, as no other can be started (%s)", error.strerror)
            self.count = 1
            return False
        self._pool = pool
        return True


def _become_worker(encoder: RecordEncoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    if torch := sys.modules.get("torch"):  # an image processor may use it, and its threads do not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """An orphan would live for ever, and hold the cache locks that it inherited."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _encode(batch: list[Located], names: FieldNames) -> Encoded:
    return _encoder.encode(batch, names)
