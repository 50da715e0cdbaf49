"""The training loop: takes each step's rows from a batch source to the train module, and yields a report."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from distrain.checkpoint.format import Progress
from distrain.optim.schedule import Schedule
from distrain.runtime import hardware
from distrain.training.batch_loader import BatchLoader, LocalBatch
from distrain.training.sources import BatchSource, GlobalBatch
from distrain.training.train_module import StepReport, TrainModule


def training_steps(
    module: TrainModule,
    source: BatchSource,
    schedule: Schedule,
    progress: Progress,
    making_a_batch: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Generator[StepReport, None, None]:
    """Advances `progress`. Between two reports, it and the engine's tensors are the run's whole state."""
    reader = _Reader(source, module.loader, schedule.steps)
    with _frozen_heap(), hardware.reusing_freed_memory(module.world.device):
        while progress.step < schedule.steps:
            step = progress.step + 1
            if module.passes_over(step):
                progress.taken = source.size(step, progress.cursor)
                progress.cursor += progress.taken
                report = module.pass_over(schedule.lr(step), progress)
            else:
                with making_a_batch():
                    whole, own = reader.read(step, progress.cursor)
                prefetch = partial(reader.prefetch, step + 1, progress.cursor + whole.taken)
                if module.loader.images:  # threads then have this whole step to decode the next one's
                    prefetch()
                report = take_step(module, whole, own, schedule.lr(step), progress, prefetch)
            progress.data = source.position(progress.cursor)
            yield report


def take_step(
    module: TrainModule,
    whole: GlobalBatch,
    own: LocalBatch,
    lr: float,
    progress: Progress,
    meanwhile: Callable[[], None] = lambda: None,
) -> StepReport:
    """One step of any loop, on a global batch of which this rank has read its `own` rows."""
    batch = module.loader.exchange(own)
    report = module.step(replace(batch, counts={**batch.counts, **whole.counts}), lr, progress, meanwhile)
    progress.cursor, progress.taken = progress.cursor + whole.taken, whole.taken
    return replace(report, metrics={**report.metrics, **whole.metrics})


class _Reader:
    """Reads this rank's rows of a step, ahead of time where the source allows it."""

    def __init__(self, source: BatchSource, loader: BatchLoader, last_step: int) -> None:
        self.source, self.loader, self.last_step = source, loader, last_step
        self._ahead: dict[int, tuple[GlobalBatch, LocalBatch]] = {}

    def read(self, step: int, cursor: int) -> tuple[GlobalBatch, LocalBatch]:
        if step in self._ahead:
            return self._ahead.pop(step)
        whole = self.source.batch(step, cursor)
        return whole, self.loader.read(whole.rows, whole.ids)

    def prefetch(self, step: int, cursor: int) -> None:
        """A row that cannot be read fails its own step, and not the one before, which may yet be saved."""
        if self.source.may_read_ahead and step <= self.last_step and step not in self._ahead:
            with suppress(Exception):
                self._ahead = {step: self.read(step, cursor)}


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hides the objects of start-up from the garbage collector. A sweep over them on one rank would stall all."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
