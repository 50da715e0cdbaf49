"""The share of a step that goes to anything but forward, backward and the update: data, logging and bookkeeping.

python -m benchmarks.overhead RECIPE [key=value ...]

For one process on a CPU, where a call takes as long as its work.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrain import Recipe, load_recipe
from distrain.engines.base import Engine
from distrain.modules.in_place import extend
from distrain.runtime import console
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import join
from distrain.training.run import Run
from distrain.training.start import started
from distrain.training.trainer import take_steps

STEPS = 30


class _TimedEngine(Engine):
    """Adds up the time in an engine's two calls."""

    working: dict[int, float]  # seconds, by how many updates came before
    updates = 0

    def accumulate(self, *args: Any, **kwargs: Any) -> None:
        with self._timed():
            super().accumulate(*args, **kwargs)  # type: ignore[safe-super]

    def update(self, *args: Any, **kwargs: Any) -> Any:
        with self._timed():
            result = super().update(*args, **kwargs)  # type: ignore[safe-super]
        self.updates += 1
        return result

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.working[self.updates] += time.perf_counter() - began


def seconds_in_the_engine(recipe: Recipe) -> list[float]:
    """Trains as `distrain.train` does. Returns each step's."""
    world = join(recipe.layout.timeout_minutes)
    console.log_to(sys.stdout)
    with started(recipe, world, overwrite=False) as start, StopRequest(world.size) as stop:
        assert start
        run = Run(start, world, stop)
        engine: Any = run.module.engine
        extend(engine, _TimedEngine)
        engine.working = Counter()
        with run.watched():
            run.begin()
            take_steps(run)
            run.finish()
    return list(engine.working.values())


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        own = [f"output_dir={out}", f"train.steps={STEPS}", "train.eval_every=null", "checkpoint.every_epoch=false"]
        working = seconds_in_the_engine(load_recipe(sys.argv[1], [*sys.argv[2:], *own]))
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()[1:STEPS]]
    seconds = sum(line["step_time"] for line in lines)
    rest = seconds - sum(working[1:STEPS])
    print(f"{rest / len(lines) * 1000:.1f} ms, or {rest / seconds:.2%} of a step of {seconds / len(lines):.2f} s")


if __name__ == "__main__":
    main()
