"""Batch sources, which give the rows of each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from distrain.data import EvalSet
from distrain.data.row import Row
from distrain.errors import UserError
from distrain.recipe.stages import at_step
from distrain.training.batch_loader import RowList, RowSource
from distrain.training.setup import Job
from distrain.training.train_module import TrainModule


@dataclass(frozen=True)
class GlobalBatch:
    """The rows of one step, the same on every rank. Each rank reads only those that it is assigned."""

    rows: RowSource
    ids: np.ndarray
    taken: int  # how far the step moves the run's cursor
    counts: Mapping[str, int] = field(default_factory=dict)  # divisors that the rows alone do not tell
    metrics: Mapping[str, Any] = field(default_factory=dict)  # for the step's line


class BatchSource(Protocol):
    """Where a run's steps come from. It keeps no state: a batch follows from the step and the cursor."""

    @property
    def may_read_ahead(self) -> bool:
        """Whether `batch` may be called before the previous step's update. It must then run no collective."""

    def batch(self, step: int, cursor: int) -> GlobalBatch: ...

    def batch_of(self, rows: Sequence[Row], step: int) -> GlobalBatch:
        """The batch that other rows give, in place of the corpus's."""

    def size(self, step: int, cursor: int) -> int:
        """That batch's `taken`, for a step that is passed over."""

    def position(self, cursor: int) -> dict[str, Any]:
        """What a checkpoint keeps of the source, as JSON values."""

    def evaluate(
        self, module: TrainModule, sets: Sequence[EvalSet], step: int, between: Callable[[], None]
    ) -> dict[str, Any]:
        """As `TrainModule.evaluate`, after that step."""


@dataclass(frozen=True)
class CorpusSource:
    """The rows of `data.train`, in the run's order."""

    job: Job
    may_read_ahead: bool = True

    def batch(self, step: int, cursor: int) -> GlobalBatch:
        rows, count = self.job.corpus.train, self.size(step, cursor)
        return GlobalBatch(rows, rows.pick(cursor, count), count)

    def batch_of(self, rows: Sequence[Row], step: int) -> GlobalBatch:
        return GlobalBatch(RowList(rows), np.arange(len(rows)), 0)

    def size(self, step: int, cursor: int) -> int:
        rows = self.job.corpus.train
        if rows.has_stages and cursor != rows.cursor_before(step):
            raise UserError(
                "The stages of data.train's weights count on every step taking its rows from there, but some steps "
                "took other rows. Branch off with checkpoint.resume_from, which counts the stages anew."
            )
        return min(at_step(self.job.recipe.train.global_batch_size, step), self.job.length.rows - cursor)

    def position(self, cursor: int) -> dict[str, Any]:
        return self.job.corpus.train.positions(cursor)

    def evaluate(
        self, module: TrainModule, sets: Sequence[EvalSet], step: int, between: Callable[[], None]
    ) -> dict[str, Any]:
        return module.evaluate(sets, between)
