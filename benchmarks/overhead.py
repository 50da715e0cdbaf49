"""The share of a step that goes to anything but forward, backward and the update: data, logging and bookkeeping.

python -m benchmarks.overhead RECIPE [key=value ...]

For one process on a CPU, where a call takes as long as its work.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import distrain
from distrain.engines.ddp import DdpEngine

STEPS = 30


def main() -> None:
    working: list[float] = [0.0]  # seconds, by step

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **kwargs)
            working[-1] += time.perf_counter() - started
            working.extend([0.0] * (method.__name__ == "update"))
            return result

        return call

    timers = {name: timed(getattr(DdpEngine, name)) for name in ("accumulate", "update")}
    with tempfile.TemporaryDirectory() as out, mock.patch.multiple(DdpEngine, **timers):
        own = [f"output_dir={out}", f"train.steps={STEPS}", "train.eval_every=null", "checkpoint.every_epoch=false"]
        distrain.train(distrain.load_recipe(sys.argv[1], [*sys.argv[2:], *own]))
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()[1:STEPS]]
    seconds = sum(line["step_time"] for line in lines)
    rest = seconds - sum(working[1:STEPS])
    print(f"{rest / len(lines) * 1000:.1f} ms, or {rest / seconds:.2%} of a step of {seconds / len(lines):.2f} s")


if __name__ == "__main__":
    main()
