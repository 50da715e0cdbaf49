"""What a call from Python borrows of its process, and gives back: log handlers, a process group and memory."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers

from distrain.runtime import console, failures
from distrain.runtime.process_groups import end_lone_process_group


class _Sessions:
    """Sessions may overlap, as when a trainer's block exports a run. The first borrows, and the last gives back."""

    def __init__(self) -> None:
        self._open, self._borrowed = 0, ExitStack()

    def __enter__(self) -> None:
        if not self._open:
            self._borrowed.callback(end_lone_process_group)
            self._borrowed.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            self._borrowed.enter_context(console.restored())
            console.log_to(sys.stderr)
        self._open += 1

    def __exit__(self, *_: object) -> None:
        self._open -= 1
        gc.collect()  # an engine's hooks form cycles, which would keep its weights beside the next one's
        torch.cuda.empty_cache()
        if not self._open:
            self._borrowed.close()


_sessions = _Sessions()


@contextmanager
def session() -> Iterator[None]:
    """A context for each function of the Python API, and for the life of a `Trainer`."""
    with _sessions, failures.explaining():
        yield
