"""Starts the process group, and offers the few collectives that the ranks use outside an engine."""

import os
import resource
import socket
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from distrain.errors import RunError, UserError
from distrain.runtime import hardware
from distrain.runtime.process_groups import made_once, start_lone_process_group
from distrain.runtime.rendezvous import rank_environment
from distrain.runtime.roll_call import wait_for_ranks
from distrain.runtime.signals import has_launcher
from distrain.runtime.waits import Waits

T = TypeVar("T")

# For waits on a disk, which can take long. A peer that dies still ends such a wait at once.
_LONG_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class World:
    """This rank's place among all ranks: its device, its number, and the process groups for small host messages."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    # Groups over gloo, so that agreeing on a number never waits for a GPU. A group serves one thread.
    host_group: Any = None
    patient_group: Any = None
    saving_group: Any = None
    waits: Waits = field(default_factory=Waits, compare=False)

    def exchange(self, numbers: Sequence[int]) -> np.ndarray:
        """Every rank's numbers, one row per rank."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64)
        table[self.rank] = torch.tensor(numbers)
        if self.size > 1:
            with self.waits.timed():
                dist.all_reduce(table, group=self.host_group)
        return table.numpy()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduces a tensor on the device, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T, group: Any = None) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self.waits.timed(None if group else _LONG_TIMEOUT.total_seconds()):
                dist.all_gather_object(values, value, group=group or self.patient_group)
        return values

    def gather_within(self, seconds: float, value: T) -> list[T]:
        """`gather` with a time limit of its own."""
        if self.size == 1:
            return [value]
        self.patient_group.set_timeout(timedelta(seconds=seconds))
        try:
            with self.waits.timed(seconds):
                return self.gather(value, self.patient_group)
        finally:
            self.patient_group.set_timeout(_LONG_TIMEOUT)

    def on_rank0(self, work: Callable[[], T], group: Any = None) -> T:
        """Rank 0 does the work; every rank gets its result, or its explained error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (UserError, RunError) as error:
                outcome = [error]
        if self.size > 1:
            with self.waits.timed(_LONG_TIMEOUT.total_seconds()):
                dist.broadcast_object_list(outcome, src=0, group=group or self.patient_group)
        if isinstance(outcome[0], UserError | RunError):
            raise outcome[0]
        return outcome[0]


def join(timeout_minutes: float) -> World:
    """Join the ranks that the launcher started, or be the only one."""
    os.environ.update(rank_environment(os.environ))
    started = int(os.environ.get("WORLD_SIZE", "1"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", started))
    timeout = timedelta(minutes=timeout_minutes)
    if started > 1 and not dist.is_initialized():
        _start_process_group(timeout)
        # accelerate puts 1 where it was unset, which a later run would read.
        os.environ["LOCAL_WORLD_SIZE"] = str(local_size)
    size = dist.get_world_size() if dist.is_initialized() else 1
    if size < started:
        raise RunError(f"{started} ranks were started but only {size} joined. Check MASTER_ADDR and LOCAL_RANK.")
    device = hardware.default_device()
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    world = World(device) if size == 1 else World(device, dist.get_rank(), size, local_size, *_side_groups(timeout))
    _set_cpu_threads(world)
    return world


def ensure_process_group(world: World) -> None:
    """DeepSpeed and FSDP want a process group, also of one rank."""
    if not dist.is_initialized():
        start_lone_process_group(world.device)


def _start_process_group(timeout: timedelta) -> None:
    from accelerate import PartialState
    from accelerate.utils import check_cuda_p2p_ib_support

    on_cpu = hardware.default_device().type == "cpu"
    if not on_cpu:
        _refuse_shared_gpus()
    if not on_cpu and not check_cuda_p2p_ib_support():  # as `accelerate launch` does for consumer cards
        os.environ.update({"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"} | dict(os.environ))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # gloo opens a socket for each peer in each group
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    store = None
    if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = wait_for_ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), address, timeout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
        PartialState(cpu=on_cpu, timeout=timeout)
    del store  # the process group holds its server from here on


def _refuse_shared_gpus() -> None:
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0")) + 1
    if has_launcher():  # so that the first rank, which reports mistakes, meets this one too
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_ranks))
    elif gpus == 1 and "SLURM_PROCID" in os.environ:
        return  # --gpus-per-task shows each task only its own
    if local_ranks > gpus * hardware.ranks_per_gpu():
        raise UserError(
            f"More ranks were started on {socket.gethostname()} than its {gpus} GPUs. Start {gpus} at most, debug "
            'with `distrain train --ranks N --share-gpus`, or set CUDA_VISIBLE_DEVICES="" to run on CPUs.'
        )


def _side_groups(timeout: timedelta) -> list[Any]:
    waits = (timeout, _LONG_TIMEOUT, _LONG_TIMEOUT)
    groups: list[Any] = made_once("host", lambda: [dist.new_group(backend="gloo", timeout=wait) for wait in waits])
    groups[0].set_timeout(timeout)  # an earlier run may have had another
    return groups


def _set_cpu_threads(world: World) -> None:
    """Gives a rank its share of the cores that it may run on: all of them, if `srun` or `numactl` bound it to its own.

    Launchers set OMP_NUM_THREADS=1, which starves CPU ranks and an offloaded optimizer.
    """
    host, own = socket.gethostname(), hardware.allowed_cores()
    ranks_on = Counter(core for name, cores in world.gather((host, own)) if name == host for core in cores)
    threads = os.environ.get("OMP_NUM_THREADS")
    if (has_launcher() and threads == "1") or (world.size > 1 and threads is None):
        torch.set_num_threads(max(1, len(own) // max(ranks_on[core] for core in own)))
