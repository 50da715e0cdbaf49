"""Starts the sides of a job, each in a process of its own, and gives them the device in turn."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.jobs import Job

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Timing:
    """What one run of one side measured."""

    seconds: float  # of the timed steps; for DPO and GRPO, of the whole process
    first_step: float  # seconds from the process's start, less its wait for the device
    peak_gib: float
    losses: list[float]


class Side:
    """The process of distrain or of one peer setting. It does its imports, and then waits for `measure`."""

    def __init__(self, task: dict[str, Any], name: str) -> None:
        self.task, self.name, self.started = task, name, time.time()
        command = [sys.executable, "-m", "benchmarks.sides", json.dumps(task | {"side": name})]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    def measure(self) -> Timing | None:
        """None if it fails, as a peer may for want of memory or of a kernel."""
        shutil.rmtree(self.task["out"], ignore_errors=True)
        _, errors = self.process.communicate("go\n")
        if self.process.returncode:
            last_words = "".join(errors.strip().splitlines()[-1:])
            print(f"{self.name} failed: {last_words[:300]}", file=sys.stderr)
            return None
        result = json.loads(Path(self.task["result"]).read_text())
        ends = result["step_ends"]
        first_step = ends[0] - self.started - result["waited"]
        whole = time.time() - self.started - result["waited"]
        seconds = whole if Job(**self.task["job"]).fixed_steps else ends[-1] - ends[WARM_UP_STEPS - 1]
        return Timing(seconds, first_step, result["peak_memory"] / 2**30, result["losses"])


def in_turn(task: dict[str, Any], names: Sequence[str]) -> Iterator[tuple[str, Timing]]:
    """Beside a GPU all start at once, so their imports overlap. On a CPU that would disturb the one being timed."""
    sides = (Side(task, name) for name in names)
    for side in list(sides) if task["device"] == "cuda" else sides:
        if timing := side.measure():
            yield side.name, timing
