"""The train module: one optimizer step, an evaluation, or log-probabilities, on the rows that it is given."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrain.checkpoint.format import Progress
from distrain.data import EvalSet
from distrain.engines.base import Engine
from distrain.objectives.base import Objective, Sums
from distrain.optim import loss_scale
from distrain.runtime.seeds import derive, seed_device
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader, RankBatch

_EVAL_ROWS_PER_RANK = 256  # loaded at a time


@dataclass(frozen=True)
class StepReport:
    """What one optimizer step did."""

    step: int
    lr: float
    grad_norm: float
    tokens: int
    flops: float
    metrics: dict[str, Any]  # the objective's and the batch source's

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class TrainModule:
    """An engine with its objective, and the batch loader. It knows no corpus, folder or schedule.

    Every method is a collective: all ranks call it alike.
    """

    engine: Engine
    loader: BatchLoader

    @property
    def objective(self) -> Objective:
        return self.engine.objective

    @property
    def world(self) -> World:
        return self.engine.world

    def step(
        self, batch: RankBatch, lr: float, progress: Progress, meanwhile: Callable[[], None] = lambda: None
    ) -> StepReport:
        """Takes one optimizer step, and counts it in `progress`. `meanwhile` runs while a GPU is busy with backward."""
        grad_norm, sums = self._accumulate_and_update(batch, lr, progress, meanwhile)
        metrics = self.objective.metrics(sums, batch.counts)
        report = StepReport(progress.step + 1, lr, grad_norm, batch.counts["tokens"], batch.flops, metrics)
        if not report.skipped:
            self.objective.after_update(sums)
        progress.step, progress.lr = report.step, lr
        progress.updates += not report.skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if report.skipped else 0
        return report

    def _accumulate_and_update(
        self, batch: RankBatch, lr: float, progress: Progress, meanwhile: Callable[[], None]
    ) -> tuple[float, Sums]:
        """After an fp16 overflow both run again, on the same rows, at a lower loss scale."""
        engine, world, context = self.engine, self.world, self.engine.context
        for scale in loss_scale.scales_to_try(progress, context.precision):
            for index, micro_batch in enumerate(self.loader.micro_batches(batch)):
                seed_device(world.device, derive(context.recipe.seed, "dropout", progress.step + 1, world.rank, index))
                engine.accumulate(micro_batch, batch.counts, scale, last=index == len(batch.groups) - 1)
            sums = self.objective.take_sums(world)
            meanwhile()
            grad_norm = engine.update(lr, scale)  # the step's one host sync, which the sums arrive before
            if math.isfinite(grad_norm):
                loss_scale.note_success(progress, context.precision, scale)
            if math.isfinite(grad_norm) or not sums.are_finite:  # no lower scale fixes a forward pass
                break
        return grad_norm, sums

    def evaluate(self, sets: Sequence[EvalSet], between: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """The fields of an evaluation's line in metrics.jsonl.

        `between` is called after each part of the rows but the last, and may raise to end the evaluation.
        """
        objective, at_a_time = self.objective, _EVAL_ROWS_PER_RANK * self.loader.dims.row_groups
        sums: dict[str | None, Counter[str]] = defaultdict(Counter)  # by source name, and under None for all
        counts: dict[str | None, Counter[str]] = defaultdict(Counter)
        objective.eval()
        for rows in sets:
            for first in range(0, len(rows), at_a_time):
                if sums:
                    between()
                batch = self.loader.load(rows, np.arange(first, min(first + at_a_time, len(rows))))
                for micro_batch in self.loader.micro_batches(batch):
                    self.engine.evaluate(micro_batch)
                values = objective.take_sums(self.world).values
                for name in {None, rows.name}:
                    sums[name].update(values)
                    counts[name].update(batch.counts)
        objective.train()
        metrics = {name: objective.eval_metrics(sums[name], counts[name]) for name in sums}
        return metrics.pop(None) | {f"eval_loss/{name}": of_source["eval_loss"] for name, of_source in metrics.items()}
