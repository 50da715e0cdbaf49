"""Settings that libraries take from the environment only."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def prepare_environment() -> None:
    """For what torch reads once, as it starts. The user's own values stand."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors: fewer faults and TLB misses
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank prints a C++ stack when a peer has gone


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a block, and then puts back what was there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
