"""The training loop, which yields a report for each step, and the evaluation loop."""

import gc
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distrain.checkpoint.format import Progress
from distrain.data import EvalSet
from distrain.engines.base import Engine
from distrain.objectives.base import Sums
from distrain.optim import loss_scale
from distrain.runtime import hardware
from distrain.runtime.seeds import derive, seed_device
from distrain.training.batch_loader import BatchLoader, LocalBatch, RankBatch
from distrain.training.setup import Job

_EVAL_ROWS_PER_RANK = 256  # loaded at a time


@dataclass(frozen=True)
class StepReport:
    """What one optimizer step did."""

    step: int
    lr: float
    grad_norm: float
    tokens: int
    flops: float
    metrics: dict[str, Any]  # the objective's

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class _TrainingRows:
    """Reads this rank's rows for the step at a cursor, ahead of time if asked to. It runs no collective."""

    def __init__(self, job: Job, loader: BatchLoader) -> None:
        self.job, self.loader = job, loader
        self._ahead: dict[int, LocalBatch] = {}

    def count(self, cursor: int) -> int:
        return min(self.job.recipe.train.global_batch_size, self.job.length.rows - cursor)

    def read(self, cursor: int) -> LocalBatch:
        rows = self.job.corpus.train
        return self._ahead.pop(cursor, None) or self.loader.read(rows, rows.pick(cursor, self.count(cursor)))

    def prefetch(self, cursor: int) -> None:
        """A row that cannot be read fails its own step, and not the one before, which may yet be saved."""
        if self.count(cursor) > 0:
            with suppress(Exception):
                self._ahead = {cursor: self.read(cursor)}


def training_steps(job: Job, engine: Engine, loader: BatchLoader, progress: Progress) -> Iterator[StepReport]:
    """Advances `progress`. Between two reports, it and the engine's tensors are the run's whole state."""
    rows, objective = _TrainingRows(job, loader), engine.objective
    with _frozen_heap(), hardware.reusing_freed_memory(engine.world.device):
        while progress.step < job.length.steps:
            step, next_cursor = progress.step + 1, progress.cursor + rows.count(progress.cursor)
            batch, lr = loader.exchange(rows.read(progress.cursor)), job.schedule.lr(step)
            grad_norm, sums = _take_step(engine, loader, batch, lr, progress, partial(rows.prefetch, next_cursor))
            metrics = objective.metrics(sums, batch.counts)
            report = StepReport(step, lr, grad_norm, batch.counts["tokens"], batch.flops, metrics)
            if not report.skipped:
                objective.after_update(sums)
            progress.step, progress.cursor, progress.lr = step, next_cursor, lr
            progress.data = job.corpus.train.positions(next_cursor)
            progress.updates += not report.skipped
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if report.skipped else 0
            yield report


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hides the objects of start-up from the garbage collector. A sweep over them on one rank would stall all."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _take_step(
    engine: Engine, loader: BatchLoader, batch: RankBatch, lr: float, progress: Progress, prefetch: Callable[[], None]
) -> tuple[float, Sums]:
    """Gradient accumulation, then the update. After an fp16 overflow both run again at a lower loss scale."""
    world, context = engine.world, engine.context
    for scale in loss_scale.scales_to_try(progress, context.precision):
        for index, micro_batch in enumerate(loader.micro_batches(batch)):
            seed_device(world.device, derive(context.recipe.seed, "dropout", progress.step + 1, world.rank, index))
            engine.accumulate(micro_batch, batch.counts, scale, last=index == len(batch.groups) - 1)
        sums = engine.objective.take_sums(world)
        prefetch()  # while a GPU works through the queued backward
        grad_norm = engine.update(lr, scale)  # the step's one host sync, which the sums arrive before
        if math.isfinite(grad_norm):
            loss_scale.note_success(progress, context.precision, scale)
        if math.isfinite(grad_norm) or not sums.are_finite:  # no lower scale fixes a forward pass
            break
    return grad_norm, sums


def evaluate(
    engine: Engine, loader: BatchLoader, sets: Sequence[EvalSet], between: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """The fields of an evaluation's line in metrics.jsonl.

    All ranks call `between` after each part of the rows but the last; it may raise.
    """
    objective, at_a_time = engine.objective, _EVAL_ROWS_PER_RANK * loader.dims.row_groups
    sums: dict[str | None, Counter[str]] = defaultdict(Counter)  # by source name, and under None for all
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    objective.eval()
    for rows in sets:
        for first in range(0, len(rows), at_a_time):
            if sums:
                between()
            batch = loader.load(rows, np.arange(first, min(first + at_a_time, len(rows))))
            for micro_batch in loader.micro_batches(batch):
                engine.evaluate(micro_batch)
            values = objective.take_sums(engine.world).values
            for name in {None, rows.name}:
                sums[name].update(values)
                counts[name].update(batch.counts)
    objective.train()
    metrics = {name: objective.eval_metrics(sums[name], counts[name]) for name in sums}
    return metrics.pop(None) | {f"eval_loss/{name}": of_source["eval_loss"] for name, of_source in metrics.items()}
