"""The training loop, which yields a report a step, and evaluation."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrain.checkpoint.format import Progress
from distrain.data import EvalSet, TrainRows
from distrain.engines.base import Engine
from distrain.objectives.causal_lm import Divisors, Totals
from distrain.objectives.moe_balance import update_router_biases
from distrain.optim import loss_scale
from distrain.optim.schedule import RunLength, Schedule
from distrain.runtime.seeds import derive, seed_device
from distrain.training.batch_loader import BatchLoader, RankBatch

_EVAL_ROWS_A_RANK = 256  # dealt at a time


@dataclass(frozen=True)
class StepReport:
    step: int
    lr: float
    grad_norm: float
    share: RankBatch
    totals: Totals

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def training_steps(
    engine: Engine, loader: BatchLoader, rows: TrainRows, length: RunLength, schedule: Schedule, progress: Progress
) -> Iterator[StepReport]:
    """Advances `progress`. Between two reports, it and the engine's tensors are the run's whole state."""
    objective, batch_size = engine.context.objective, engine.context.recipe.train.global_batch_size
    while progress.step < length.steps:
        step, count = progress.step + 1, min(batch_size, length.rows - progress.cursor)
        share = loader.share(rows, rows.pick(progress.cursor, count))
        report = _take_step(engine, loader, share, step, schedule.lr(step), progress)
        if objective.balancing.bias_rate and not report.skipped:
            update_router_biases(objective.recorders, report.totals.expert_counts, objective.balancing.bias_rate)
        progress.step, progress.cursor = step, progress.cursor + count
        progress.updates += not report.skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if report.skipped else 0
        yield report


def _take_step(
    engine: Engine, loader: BatchLoader, share: RankBatch, step: int, lr: float, progress: Progress
) -> StepReport:
    world, context = engine.world, engine.context
    divisors = Divisors(max(share.targets, 1), share.tokens)
    for scale in loss_scale.scales_to_try(progress, context.precision):
        for index, batch in enumerate(loader.batches(share)):
            seed_device(world.device, derive(context.recipe.seed, "dropout", step, world.rank, index))
            engine.accumulate(batch, divisors, scale, last=index == len(share.groups) - 1)
        totals = context.objective.take_totals(world)
        report = StepReport(step, lr, engine.update(lr, scale), share, totals)
        if not report.skipped:
            loss_scale.note_success(progress, context.precision, scale)
        if not report.skipped or not math.isfinite(totals.cross_entropy):  # no lower scale mends a forward pass
            break
    return report


def evaluate(engine: Engine, loader: BatchLoader, sets: Sequence[EvalSet]) -> dict[str, Any]:
    """The fields of an evaluation line."""
    objective = engine.context.objective
    losses: dict[str | None, float] = Counter()  # type: ignore[assignment]
    targets: Counter[str | None] = Counter()
    objective.eval()
    for rows in sets:
        at_a_time = _EVAL_ROWS_A_RANK * engine.world.size
        for first in range(0, len(rows), at_a_time):
            share = loader.share(rows, np.arange(first, min(first + at_a_time, len(rows))))
            for batch in loader.batches(share):
                engine.evaluate(batch)
            losses[rows.name] += objective.take_totals(engine.world).cross_entropy
            targets[rows.name] += share.targets
    objective.train()
    loss = sum(losses.values()) / max(targets.total(), 1)
    by_name = {f"eval_loss/{name}": losses[name] / count for name, count in targets.items() if name and count}
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, 700)), "eval_tokens": targets.total(), **by_name}
