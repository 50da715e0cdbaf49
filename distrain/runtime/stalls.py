"""Finds the ranks that stall a run, and writes every rank's Python stack to the run folder.

NCCL ends a process at its timeout without raising an error in it. So each rank has a thread, which calls the roll
through the ranks' key-value store shortly before the timeout, once its rank has started no collective for that long.
"""

import json
import logging
import math
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch.distributed as dist

from distrain.runtime import failures
from distrain.runtime.files import unused_name, write_atomically
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact
from distrain.runtime.world import World

log = logging.getLogger(__name__)

_MOST_SECONDS_AHEAD = 30  # of the timeout
_LISTED_RANKS = 16


@dataclass(frozen=True)
class Answer:
    """Where a rank is at a roll call."""

    collectives: dict[str, int]  # how many it has started, by process group
    is_overdue: bool  # it has started none for almost its time limit
    stacks: str


def absent_ranks(answers: Mapping[int, Answer], size: int) -> list[int]:
    """The ranks that an overdue rank waits for, less those that only wait for another in their turn."""
    if not any(answer.is_overdue for answer in answers.values()):
        return []
    if silent := [rank for rank in range(size) if rank not in answers]:
        return silent
    counts: dict[str, dict[int, int]] = {}
    for rank, answer in answers.items():
        for group, count in answer.collectives.items():
            counts.setdefault(group, {})[rank] = count
    ahead, behind = set[int](), set[int]()
    for by_rank in counts.values():
        least, most = min(by_rank.values()), max(by_rank.values())
        ahead |= {rank for rank, count in by_rank.items() if count > least}
        behind |= {rank for rank, count in by_rank.items() if count < most}
    return sorted(behind - ahead or behind) if any(answers[rank].is_overdue for rank in ahead) else []


class StallWatch:
    """A context for a run. If it ends in a timeout, `failures.explained` then names the ranks that did not arrive."""

    def __init__(self, world: World, folder: RunFolder, timeout_minutes: float) -> None:
        self.world, self.folder, self._timeout = world, folder, 60 * timeout_minutes
        self._ahead = min(_MOST_SECONDS_AHEAD, self._timeout / 2)
        self._poll = min(1, self._ahead / 10)
        self._hosts = world.gather(socket.gethostname())
        self._name = f"distrain/stall/{world.on_rank0(uuid.uuid4)}"
        self._is_over, self._watched = threading.Event(), threading.get_ident()
        self._collectives: dict[str, int] = {}
        self._moved_at = self._polled_at = time.monotonic()
        self._has_answered, self._verdict = False, ""  # since the last collective

    def __enter__(self) -> Self:
        if self.world.size > 1:
            threading.Thread(target=self._watch, name="distrain-stalls", daemon=True).start()
            failures.stall_finders.append(self._who_stalled)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_over.set()
        if self.world.size > 1:
            known = error and failures.explained(error)
            failures.stall_finders.remove(self._who_stalled)
            if known and known is not error:
                raise known from error

    def _who_stalled(self) -> str:
        if not self._verdict and time.monotonic() - self._polled_at > max(self._ahead, self._timeout / 2):
            return f"Rank 0 on {self._hosts[0]} has stalled: the key-value store on its node does not answer."
        return self._verdict

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the store has gone with rank 0
            store = dist.PrefixStore(self._name, dist.group.WORLD.get_group_store().clone())  # type: ignore[union-attr]
            call = 0
            while not self._is_over.wait(self._poll):
                self._note_progress()
                is_called = store.check([f"{call}"])
                if is_called or (self._is_overdue and not self._has_answered):
                    self._take_part(store, call)
                    call += 1
                self._polled_at = time.monotonic()
        self._polled_at = math.inf

    def _note_progress(self) -> None:
        if (collectives := _collectives_started(self.world)) != self._collectives:
            self._collectives, self._moved_at = collectives, time.monotonic()
            self._has_answered, self._verdict = False, ""

    @property
    def _is_overdue(self) -> bool:
        return time.monotonic() - self._moved_at > (self.world.waits.limit or self._timeout) - self._ahead

    def _take_part(self, store: Any, call: int) -> None:
        """Answers a roll call. The first rank to do so reads all the answers, and tells the others what they mean."""
        answer = Answer(self._collectives, self._is_overdue, _stacks(self._watched))
        self._has_answered |= answer.is_overdue
        store.set(f"{call}/{self.world.rank}", json.dumps(asdict(answer)))
        if store.add(f"{call}", 1) == 1:
            store.set(f"{call}/verdict", self._judge(store, call))
        if self._wait_for(store, [f"{call}/verdict"], self._ahead * 2 / 3):
            self._verdict = store.get(f"{call}/verdict").decode() or self._verdict

    def _wait_for(self, store: Any, keys: list[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (are_set := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(self._poll / 2)
        return are_set

    def _judge(self, store: Any, call: int) -> str:
        keys = [f"{call}/{rank}" for rank in range(self.world.size)]
        self._wait_for(store, keys, self._ahead / 2)
        answers = {rank: Answer(**json.loads(store.get(key))) for rank, key in enumerate(keys) if store.check([key])}
        absent = absent_ranks(answers, self.world.size)
        if not absent:
            return ""
        listed = ", ".join(f"{rank} on {self._hosts[rank]}" for rank in absent[:_LISTED_RANKS])
        more = f" and {len(absent) - _LISTED_RANKS} more" if len(absent) > _LISTED_RANKS else ""
        verdict = f"{'Ranks' if len(absent) > 1 else 'Rank'} {listed}{more} did not arrive."
        if self._verdict.startswith(verdict):  # a rank that began to wait later has called the roll again
            return self._verdict
        verdict += self._write_stacks(verdict, answers)
        log.critical("Most of layout.timeout_minutes has passed. %s", verdict)  # a level that every rank prints
        return verdict

    def _write_stacks(self, verdict: str, answers: Mapping[int, Answer]) -> str:
        """Returns a sentence that says where they are."""
        silence = "It gave no answer: it is frozen or gone, or holds Python's interpreter lock.\n"
        sections = [
            f"\n== rank {rank} on {host} ==\n{answers[rank].stacks if rank in answers else silence}"
            for rank, host in enumerate(self._hosts)
        ]
        file = unused_name(self.folder.stacks_file)
        try:
            write_atomically(file, redact(f"{verdict}\n{''.join(sections)}"))
        except Exception as error:  # a disk that has failed may be the very cause
            return f" The stacks could not be written: {error}."
        return f" Each rank's Python stack is in {file}."


def _collectives_started(world: World) -> dict[str, int]:
    """For each process group that this rank is in, but for the one that saves in the background."""
    groups = dict(dist.distributed_c10d._world.pg_group_ranks)
    return {
        f"{group.group_name} from rank {min(ranks)}": group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        for group, ranks in groups.items()
        if isinstance(group, dist.ProcessGroup) and group is not world.saving_group
    }


def _stacks(first: int) -> str:
    """Of every other thread, beginning with the one that trains. On a GPU, backward runs in a thread of its own."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != first)
    return "".join(
        f"Thread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frame))}"
        for thread, frame in frames
        if thread != threading.get_ident()
    )
