"""Reports once why a command failed, and makes sure that every rank exits."""

import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distrain.errors import RunError, UserError
from distrain.runtime import failures
from distrain.runtime.secrets import redact

_KEY = "distrain/failure/" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
_GRACE_SECONDS = 8  # for a rank to hear of a failure in the ordinary way, and to close its trackers


def report(error: BaseException) -> int:
    """Returns the exit status; a rank with peers exits here, because its threads may be waiting for them."""
    status = 2 if isinstance(error, UserError) else 1
    store = _store()
    if _is_first_to_fail(store, status):
        is_explained = isinstance(error, UserError | RunError | KeyboardInterrupt)
        rank = f" on rank {os.environ.get('RANK')}" if store and not is_explained else ""
        text = failures.one_line(error) if is_explained else "\n" + "".join(traceback.format_exception(error)).rstrip()
        print(redact(f"error{rank}: {text}"), file=sys.stderr, flush=True)
    else:
        time.sleep(1)  # a launcher kills the other ranks when one exits; let the one that reports finish
    if store:
        sys.stdout.flush()
        os._exit(status)
    return status


def _store() -> Any:
    """The ranks' shared key-value store, once they have joined."""
    dist = sys.modules.get("torch.distributed")
    has_peers = dist and getattr(dist, "is_initialized", bool)() and dist.get_world_size() > 1
    return dist.group.WORLD.get_group_store() if dist and has_peers else None


def _is_first_to_fail(store: Any, status: int) -> bool:
    if store is None:  # all ranks meet the same mistake, such as a typo, before they join
        is_first_on_node = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
        return is_first_on_node or status != 2
    own = f"{status} {os.environ.get('RANK')}"
    try:
        first = ThreadPoolExecutor(1).submit(store.compare_set, _KEY, "", own)
        return first.result(_GRACE_SECONDS).decode() == own
    except TimeoutError:  # the store is frozen with rank 0, so no rank can tell whether another has spoken
        return True
    except RuntimeError:  # the store has gone with rank 0, which has said why if it could
        return False


def end_when_a_peer_fails(done: threading.Event) -> None:
    """A rank may wait in a collective that never learns of a peer's end, and not every launcher would kill it."""

    def watch() -> None:
        store, status = None, 1
        try:
            while not done.wait(1):
                store = store or ((shared := _store()) and shared.clone())
                if store and store.check([_KEY]):
                    status = int(store.get(_KEY).split()[0])
                    break
        except RuntimeError:
            pass
        if not done.wait(_GRACE_SECONDS):
            os._exit(status)

    threading.Thread(target=watch, name="distrain-peers", daemon=True).start()
