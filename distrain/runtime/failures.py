"""Turns known failures (out of memory, a full disk, a lost rank) into messages that name the fix."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distrain.errors import RunError, UserError
from distrain.runtime.recurrent_packages import package_failure

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Read error", re.IGNORECASE)
_COLLECTIVE = re.compile(r"gloo|nccl|c10d|TCPStore|clients joined", re.IGNORECASE)

stall_finders: list[Callable[[], str]] = []  # a run adds one, which says which ranks have stalled it, if any


def who_stalled() -> str:
    """Sentences to add to an error, with a space before them; or nothing."""
    return "".join(f" {verdict}" for find in stall_finders if (verdict := find()))


def explained(error: BaseException) -> BaseException:
    """A `RunError` with the cause and the fix, or else the error itself."""
    text = str(error)
    if isinstance(error, UserError | RunError):
        return error
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(text)):
        return RunError(
            f"Out of memory: {text.partition('. ')[0] or 'no more could be allocated'}. Lower layout.micro_tokens, set "
            "layout.recompute=true for activation checkpointing, shard with layout.engine=fsdp or zero3, or set "
            "layout.offload. None of them changes what is learned, and `distrain plan` shows what fits."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(
            f"The disk is full: {error}. The checkpoints are intact; free some space and run the same command."
        )
    if message := package_failure(error):
        return RunError(message)
    if isinstance(error, RuntimeError) and _COLLECTIVE.search(text + type(error).__name__):
        if "connectFullMesh" in text:
            return RunError(
                "The ranks cannot reach each other over gloo. "
                "Set GLOO_SOCKET_IFNAME to the nodes' shared network interface."
            )
        if (stalled := who_stalled()) or _TIMED_OUT.search(text):
            return RunError(
                f"Timed out waiting for another rank, which has stalled.{stalled} The same command resumes from the "
                "newest checkpoint. If a step can really take this long, raise layout.timeout_minutes."
            )
        if _PEER_GONE.search(text):
            return RunError(
                "Another rank has gone: it was killed, or its node failed. "
                "The same command resumes from the newest checkpoint."
            )
    return error


@contextmanager
def explaining() -> Iterator[None]:
    """Raises an error of the block as it is `explained`."""
    try:
        yield
    except Exception as error:
        if (known := explained(error)) is error:
            raise
        raise known from error


def one_line(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. The same command resumes from the newest checkpoint."
    return str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
