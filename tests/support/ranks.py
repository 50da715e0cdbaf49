"""Real ranks: processes with real collectives, over NCCL where there is a GPU and over gloo elsewhere.

Ranks share GPUs where there are too few, as under `distrain train --share-gpus`.

They are forked from one server that has done the slow imports, so every case has fresh ranks at little cost.
"""

import importlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from distrain.runtime.rendezvous import shared_gpu_environment

DEADLINE = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(function, arguments, environment, folder, cwd):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    log = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    result = getattr(importlib.import_module(function[0]), function[1])(*arguments)
    (folder / environment.get("RANK", "0")).write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(result if isinstance(result, int) else 0)


class Ranks:
    """Calls `function(*arguments)` on each of `count` ranks. An int that it returns is the rank's exit status."""

    only_on_gpus = False

    def __init__(self, count, function, *arguments, env=None):
        gpus = torch.cuda.device_count()
        if self.only_on_gpus and not gpus:
            pytest.skip("needs a GPU")
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "output").touch()
        shared = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
        if count > 1:
            shared |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank in range(count):
            own = shared | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {})
            if 0 < gpus < count:
                own |= shared_gpu_environment(rank, count, gpus)
            call = ((function.__module__, function.__name__), arguments, own, self.folder, Path.cwd())
            self.processes.append(_context.Process(target=_rank_main, args=call))
            self.processes[-1].start()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def signal(self, number, ranks=None):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            if self.processes[rank].is_alive():
                os.kill(self.processes[rank].pid, number)

    def wait_until(self, condition, deadline=DEADLINE):
        end = time.monotonic() + deadline
        while not condition():
            if time.monotonic() > end or not self.alive:
                self.kill()
                raise AssertionError(f"the ranks never got there:\n{self.output}")
            time.sleep(0.005)

    def wait(self, deadline=DEADLINE):
        """The exit status of each rank."""
        end = time.monotonic() + deadline
        for process in self.processes:
            process.join(max(0, end - time.monotonic()))
        if self.alive:
            self.kill()
            raise AssertionError(f"the ranks were still running after {deadline} s:\n{self.output}")
        return [process.exitcode for process in self.processes]

    def results(self, deadline=DEADLINE):
        assert not any(self.wait(deadline)), self.output
        return [pickle.loads((self.folder / str(rank)).read_bytes()) for rank in range(len(self.processes))]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
