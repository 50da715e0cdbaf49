"""Starts ranks on this machine and waits for them.

torchrun would do, but it turns a clean stop into a failure and an explained mistake into a traceback, and it kills
its workers 30 s after a signal, in the middle of a save if need be.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil
import yaml

from distrain.errors import RunError, UserError
from distrain.runtime.failures import one_line
from distrain.runtime.rendezvous import shared_gpu_environment
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.signals import SUPERVISED, launcher_is_gone, stop_signals

_SECONDS_TO_FOLLOW_A_FAILURE = 30
_HINTS: dict[int, str] = {
    signal.SIGKILL: " If memory ran out, lower layout.micro_tokens or set layout.recompute=true.",
    signal.SIGABRT: " NCCL aborts a rank when another has stalled for longer than layout.timeout_minutes.",
}


def supervise(arguments: list[str], ranks: int, output_dir: str, shared_gpus: int = 0) -> int:
    """Runs `python -m distrain ARGUMENTS` as each rank, and returns the exit status.

    `shared_gpus` is the number of GPUs, if the ranks are to share them.
    """
    command = [sys.executable, "-m", "distrain", *arguments]
    processes = [subprocess.Popen(command, env=os.environ | own) for own in _rank_variables(ranks, shared_gpus)]
    interrupted = False

    def forward(number: int, _: FrameType | None = None) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        for process in processes:
            process.send_signal(number)

    for number in stop_signals():
        signal.signal(number, forward)
    try:
        while all(process.poll() in (None, 0) for process in processes) and any(p.poll() is None for p in processes):
            if launcher_is_gone():
                forward(signal.SIGTERM)
            time.sleep(0.05)
        return _outcome(processes)
    except (KeyboardInterrupt, RunError) as error:
        _kill(processes)
        _mark_failed(output_dir, one_line(error))
        raise
    finally:
        _kill(processes)


def _rank_variables(ranks: int, shared_gpus: int) -> Iterator[dict[str, str]]:
    common = {SUPERVISED: "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    for rank in range(ranks):
        sharing = shared_gpu_environment(rank, ranks, shared_gpus) if 0 < shared_gpus < ranks else {}
        yield common | sharing | {"RANK": str(rank), "LOCAL_RANK": str(rank)}


def _kill(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _mark_failed(output_dir: str, reason: str) -> None:
    """Ranks that were killed cannot say so themselves."""
    folder = RunFolder(output_dir)
    if folder.status().get("status") == "running":
        with suppress(UserError):  # then the status is another run's
            folder.lock()
            folder.mark_failed(reason)


def _outcome(processes: list[subprocess.Popen[bytes]]) -> int:
    failed = [(rank, status) for rank, process in enumerate(processes) if (status := process.poll())]
    if not failed:
        return 0
    rank, status = min(failed, key=lambda failure: failure[1])
    deadline = time.monotonic() + (_SECONDS_TO_FOLLOW_A_FAILURE if status > 0 else 5)
    while time.monotonic() < deadline and any(process.poll() is None for process in processes):
        time.sleep(0.05)
    if status > 0:
        return 2 if status == 2 else 1
    hint = _HINTS.get(-status, "")
    raise RunError(f"Rank {rank} was killed by {signal.Signals(-status).name}.{hint}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ranks_that_accelerate_dropped() -> int:
    """How many processes `accelerate launch` was asked for when it started only this one, as it does without GPUs."""
    if "WORLD_SIZE" in os.environ or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return 1
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--num_processes", "--num-processes", type=int)
    parser.add_argument("--num_machines", "--num-machines", type=int)
    parser.add_argument("--config_file", "--config-file")
    words = psutil.Process(os.getppid()).cmdline()
    if not any("accelerate" in word for word in words[:3]):
        return 1
    flags, _ = parser.parse_known_args(words)
    config = _accelerate_config(flags.config_file)
    if (flags.num_machines or config.get("num_machines", 1)) > 1:
        raise UserError(
            "accelerate was asked for several machines but started a lone process. Add --multi_gpu, also on CPUs."
        )
    return max(1, flags.num_processes or config.get("num_processes", 1))


def _accelerate_config(file: str | None) -> dict[str, int]:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    path = Path(file or Path(home) / "accelerate" / "default_config.yaml").expanduser()
    return yaml.safe_load(path.read_bytes()) if path.is_file() else {}
