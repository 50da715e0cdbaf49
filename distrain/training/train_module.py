"""The train module: one optimizer step, an evaluation, or log-probabilities, on the rows that it is given."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from distrain.checkpoint.format import Progress
from distrain.data import EvalSet
from distrain.data.micro_batch import MicroBatch
from distrain.data.row import Row
from distrain.engines.base import Engine
from distrain.engines.layer_norms import LayerNorms
from distrain.objectives.base import Objective, Sums
from distrain.objectives.given_loss import GivenLoss
from distrain.optim import loss_scale, spikes
from distrain.runtime.seeds import derive, seed_device
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader, RankBatch, RowList
from distrain.training.slow_ranks import SlowRankWatch

_EVAL_ROWS_PER_RANK = 256  # loaded at a time
_PLACE = "place in the call"  # a field that finds a row again after balancing and packing


@dataclass(frozen=True)
class StepReport:
    """What one optimizer step did."""

    step: int
    lr: float
    grad_norm: float
    tokens: int
    total_tokens: int  # of all steps so far
    flops: float
    metrics: dict[str, Any]  # the objective's and the batch source's
    skipped_because: str | None = None

    @property
    def skipped(self) -> bool:
        return self.skipped_because is not None


@dataclass(frozen=True)
class TrainModule:
    """An engine with its objective, and the batch loader. It knows no corpus, folder or schedule.

    Every method is a collective: all ranks call it alike.
    """

    engine: Engine
    loader: BatchLoader
    slow_ranks: SlowRankWatch

    @property
    def objective(self) -> Objective:
        return next(iter(self.engine.objective.stand_in), self.engine.objective)

    @property
    def world(self) -> World:
        return self.engine.world

    def step(
        self, batch: RankBatch, lr: float, progress: Progress, meanwhile: Callable[[], None] = lambda: None
    ) -> StepReport:
        """Takes one optimizer step, and counts it in `progress`. `meanwhile` runs while a GPU is busy with backward."""
        recipe, step = self.engine.context.recipe, progress.step + 1
        if self.passes_over(step):
            return self.pass_over(lr, progress)
        limits = spikes.SpikeLimits.after(progress, recipe.optim.skip_spikes)
        grad_norm, sums, layers = self._accumulate_and_update(batch, lr, progress, limits, meanwhile)
        is_finite = math.isfinite(grad_norm)
        is_spike = limits and limits.are_exceeded_by(sums.loss, grad_norm)
        cause = "non-finite" if not is_finite else "spike" if is_spike else None
        metrics = self.objective.metrics(sums, batch.counts) | (layers.metrics(self.world, grad_norm) if layers else {})
        if not cause:
            self.objective.after_update(sums)
        spikes.note_step(progress, sums.loss, grad_norm)
        progress.step, progress.lr = step, lr
        progress.updates += not cause
        progress.total_tokens += batch.counts["tokens"]
        progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
        self.slow_ranks.end_step()
        return StepReport(
            step, lr, grad_norm, batch.counts["tokens"], progress.total_tokens, batch.flops, metrics, cause
        )

    @contextmanager
    def with_loss(self, loss: GivenLoss) -> Iterator["TrainModule"]:
        """The module for a step on another loss. If that loss fails, the gradients are dropped and nothing changes."""
        self.engine.objective.stand_in.append(loss)
        try:
            yield replace(self, loader=replace(self.loader, count=loss.all_counts, annotators=[]))
        except Exception as error:
            if error is loss.error:
                self.engine.update(0.0, 1.0, norm_limit=torch.tensor(-1.0, device=self.world.device))
            raise
        finally:
            self.engine.objective.stand_in.clear()

    def passes_over(self, step: int) -> bool:
        return step in self.engine.context.recipe.train.skip_steps

    def pass_over(self, lr: float, progress: Progress) -> StepReport:
        """Counts a step of `train.skip_steps`. Its rows need not even be readable."""
        progress.step, progress.lr = progress.step + 1, lr
        metrics = {"loss": math.nan}
        return StepReport(progress.step, lr, math.nan, 0, progress.total_tokens, 0.0, metrics, "train.skip_steps")

    def _accumulate_and_update(
        self,
        batch: RankBatch,
        lr: float,
        progress: Progress,
        limits: spikes.SpikeLimits | None,
        meanwhile: Callable[[], None],
    ) -> tuple[float, Sums, LayerNorms | None]:
        """After an fp16 overflow both run again, on the same rows, at a lower loss scale."""
        engine, context, step = self.engine, self.engine.context, progress.step + 1
        logs_layers = context.recipe.log.layers and step % context.recipe.log.layers == 0
        for scale in loss_scale.scales_to_try(progress, context.precision):
            sums = self._accumulate(batch, step, scale)
            with self.slow_ranks.reading():
                meanwhile()
            layers = LayerNorms(engine.lazy_model.trainable) if logs_layers else None
            norm_limit = limits.norm_limit(sums.loss_on_device) if limits else None
            grad_norm = engine.update(lr, scale, norm_limit, layers)  # the step's one host sync
            if math.isfinite(grad_norm):
                loss_scale.note_success(progress, context.precision, scale)
            if math.isfinite(grad_norm) or not sums.are_finite:  # no lower scale fixes a forward pass
                break
        return grad_norm, sums, layers

    def _accumulate(self, batch: RankBatch, step: int, scale: float) -> Sums:
        seed, world = self.engine.context.recipe.seed, self.world
        for index, micro_batch in enumerate(self.loader.micro_batches(batch)):
            seed_device(world.device, derive(seed, "dropout", step, world.rank, index))
            if index == 0:
                self.slow_ranks.time_forward_of(micro_batch)
            self.engine.accumulate(micro_batch, batch.counts, scale, last=index == len(batch.groups) - 1)
        return self.objective.take_sums(world)

    def evaluate(self, sets: Sequence[EvalSet | RowList], between: Callable[[], None] = lambda: None) -> dict[str, Any]:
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

    def logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> list[torch.Tensor]:
        """For each row, the log-probabilities of its learned tokens, on the CPU of every rank."""
        found: dict[int, np.ndarray] = {}

        def add_logprobs(batch: MicroBatch) -> None:
            predictions = self.objective.language_model.predict(batch)
            values_N = batch.of_whole_rows(predictions.log_probs_at(temperature).float()).cpu()
            if batch.weight:
                by_row = np.split(values_N.numpy(), np.cumsum([row.learned for row in batch.host_rows])[:-1])
                found.update(zip(map(place_of, batch.host_rows), by_row, strict=True))

        self.run_on(rows, add_logprobs)
        whole = {place: values for share in self.world.gather(found) for place, values in share.items()}
        return [torch.tensor(whole[place]) for place in range(len(rows))]

    def run_on(self, rows: Sequence[Row], work: Callable[[MicroBatch], None]) -> None:
        """Shares the rows among the ranks, and calls `work` on each micro-batch, without gradients or dropout.

        `work` runs the model once, also on a dummy batch. `place_of` tells where a row stands in `rows`.
        """
        numbered = RowList([replace(row, fields={_PLACE: place}) for place, row in enumerate(rows)])
        loader = replace(self.loader, count=lambda _: {}, annotators=[])  # the rows need not suit the objective
        was_training = self.objective.training
        self.objective.eval()
        for batch in loader.micro_batches(loader.load(numbered, np.arange(len(rows)))):
            self.engine.run(functools.partial(work, batch))
            self.objective.language_model.take_routings(batch)  # so that no later pass takes them for its own
        self.objective.train(was_training)


def place_of(row: Row) -> int:
    """For a row of a micro-batch in `TrainModule.run_on`."""
    return int(row.fields[_PLACE])
