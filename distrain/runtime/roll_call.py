"""Waits until every rank has started, and says who is missing. torch's own rendezvous waits in silence."""

import logging
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from distrain.errors import RunError

log = logging.getLogger(__name__)

_SILENT_SECONDS = 15
_LISTED_RANKS = 16


def wait_for_ranks(rank: int, size: int, address: tuple[str, int], timeout: timedelta) -> dist.Store:
    """Returns the store at `address`. Hold on to it until `init_process_group` has run, which shares its server."""
    where = f"{address[0]}:{address[1]}"
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"  # or torchrun's agent is
    if not is_host:
        _wait(lambda: _is_listening(address), lambda: f"Rank {rank} is waiting for rank 0 at {where}", timeout)
    store = dist.PrefixStore(
        f"distrain/started/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}",
        dist.TCPStore(*address, is_master=is_host, timeout=timeout, wait_for_workers=False, multi_tenant=True),
    )
    store.set(str(rank), "")

    def who_is_missing() -> str:
        missing = [str(peer) for peer in range(size) if not store.check([str(peer)])]
        listed = ", ".join(missing[:_LISTED_RANKS]) + (", ..." if len(missing) > _LISTED_RANKS else "")
        return f"Rank 0 is waiting at {where} for {len(missing)} of {size} ranks: {listed}"

    if rank == 0:
        _wait(lambda: store.check([str(peer) for peer in range(size)]), who_is_missing, timeout)
    return store


def _is_listening(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True


def _wait(is_done: Callable[[], bool], describe: Callable[[], str], timeout: timedelta) -> None:
    advice = "Every rank must run the same command, and be able to reach that address."
    started, next_warning = time.monotonic(), _SILENT_SECONDS
    while not is_done():
        waited = time.monotonic() - started
        if waited > timeout.total_seconds():
            raise RunError(f"{describe()}, and layout.timeout_minutes is up. {advice}")
        if waited > next_warning:
            log.warning("%s. %s", describe(), advice)
            next_warning *= 4
        time.sleep(0.05)
