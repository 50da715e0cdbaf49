"""What a call from Python borrows of its process, and gives back: log handlers, a process group and memory."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers

from distrain.recipe import LayoutConfig
from distrain.runtime import console, failures
from distrain.runtime.digests import digest_of
from distrain.runtime.process_groups import end_lone_process_group
from distrain.runtime.world import World, join
from distrain.training.meetings import Arrival, are_alike, mismatch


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


# Each open trainer's world, and its way to meet the ranks, which may be in a call of its own or leaving its block.
open_trainers: list[tuple[World, Callable[[str, int], object]]] = []


def meet_for(call: str, *arguments: object) -> World:
    """Joins any other ranks, and makes sure that they are about to make the same call."""
    world, meet = open_trainers[-1] if open_trainers else (join(LayoutConfig().timeout_minutes), None)
    console.log_to(sys.stderr, silent=world.rank > 0)
    if world.size > 1 and meet:
        meet(call, digest_of(arguments))
    elif world.size > 1 and not are_alike(arrivals := world.gather(Arrival(call, digest_of(arguments)))):
        raise mismatch(arrivals)
    return world
