"""A job's evaluation: its rows, as its batch source scores them, and its tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrain.training.eval_tasks import EvalTasks
from distrain.training.live_generation import LiveGenerator
from distrain.training.setup import Job
from distrain.training.sources import BatchSource
from distrain.training.train_module import TrainModule


@dataclass(frozen=True)
class Evaluation:
    """Gives the fields of an evaluation's line. `between` is called between parts of the work, and may raise."""

    job: Job
    module: TrainModule
    source: BatchSource
    generator: LiveGenerator
    tasks: EvalTasks | None

    def of_the_recipe(self, step: int, between: Callable[[], None] = lambda: None) -> dict[str, Any]:
        line = self.of(self.job.corpus.eval, step, between) if self.job.corpus.eval else {}
        return line | (self.tasks.evaluate(self.module, self.generator, between) if self.tasks else {})

    def of(self, sets: Sequence[Any], step: int, between: Callable[[], None] = lambda: None) -> dict[str, Any]:
        return self.source.evaluate(self.module, sets, step, between)
