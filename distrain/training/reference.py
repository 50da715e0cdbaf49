"""The reference pass: a frozen model's scores of each row, as DPO needs them, computed once before step 1."""

import gc
import logging
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from distrain.checkpoint import MANIFEST
from distrain.checkpoint.format import Checkpoint
from distrain.data.row import Row
from distrain.errors import UserError
from distrain.objectives.reference_table import ReferenceTable, digests_of
from distrain.recipe import Recipe
from distrain.recipe.code_digest import code_digest
from distrain.runtime.files import remove
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World
from distrain.training import setup
from distrain.training.batch_loader import RowList, RowSource
from distrain.training.fingerprints import first_weights_fingerprint
from distrain.training.resume import ResumePoint
from distrain.training.setup.preparing import REFERENCE_MODEL, Job, prepare_other_model
from distrain.training.train_module import TrainModule

log = logging.getLogger(__name__)

_ROWS_PER_RANK = 32  # at a time
_IDS_AT_A_TIME = 1 << 20
_SHARE_FOR_SAVING = 0.02  # of the pass's time

_Scores = tuple[np.ndarray, np.ndarray]  # the pairs' digests, and their log-probabilities


@dataclass(frozen=True)
class Saving:
    """Where a pass saves its scores as it goes, and the request that ends it early."""

    file: Path
    stop: StopRequest


def reference_pass_of(
    job: Job, world: World, folder: RunFolder, start: ResumePoint, stop: StopRequest
) -> "ReferencePass | None":
    """A training run's, if its objective has a reference."""
    if not start.recipe.objective.has_reference:
        return None
    checkpoint = start.checkpoint
    trained = checkpoint if checkpoint and REFERENCE_MODEL in checkpoint.fingerprints else None
    file, saving = None if start.overwrites else folder.reference_file, Saving(folder.unfinished_reference_file, stop)
    return ReferencePass(job, world, start.recipe, file, trained, is_own=not start.is_branch, saving=saving)


class ReferencePass:
    """Gets the log-probabilities that a job needs: from its run's file or its origin's, else from the reference model.

    Where the job's own model is still the reference, its engine computes them. Any other reference is loaded for the
    pass and freed again, before the job's weights load.
    """

    def __init__(
        self,
        job: Job,
        world: World,
        recipe: Recipe,
        file: Path | None = None,
        trained: Checkpoint | None = None,
        *,
        is_own: bool = False,
        saving: Saving | None = None,
    ) -> None:
        """`recipe` and `file` are the run's. `trained` is a checkpoint with a reference; `is_own`: of this run."""
        self.job, self.world, self.recipe, self.file, self._saving = job, world, recipe, file, saving
        self.stopped_by: str | None = None  # the signal that ended it early
        self._loaded: TrainModule | None = None  # the reference model, once `score` has needed it
        named = recipe.objective.reference
        is_same = trained and trained.recipe["objective"]["reference"] == named
        self.fingerprint = trained.fingerprints[REFERENCE_MODEL] if trained and is_same else None
        self._trained, self._model, self._is_own = trained, job, bool(is_own and trained)
        # A known reference is looked for only if scores are missing, as it may be gone. A branch checks a named one.
        is_known = self.fingerprint and (is_own or not (named and Path(named).expanduser().exists()))
        if not is_known:
            self._find_model()
        self._read_tables(any_precision=False)
        if is_known and self._count:
            try:
                self._find_model()
            except UserError:  # the parent's scores in another precision are better than none
                self._read_tables(any_precision=True)
                if self._count:
                    raise

    @property
    def _count(self) -> int:
        return sum(len(ids) for _, ids in self._missing)

    @property
    def _identity(self) -> str:
        """What the scores depend on. A table of the same identity serves any run."""
        own_class = self.recipe.model.model_class
        code = f" by {code_digest(own_class)}" if own_class else ""
        return f"{self.fingerprint} in {self.job.machine.precision}{code}"

    def _read_tables(self, *, any_precision: bool) -> None:
        own, others = ReferenceTable(), []
        if self.file:
            own = ReferenceTable.read(self.file, None if self._is_own else self._identity)
        if self._saving:
            others.append(ReferenceTable.read(self._saving.file, self._identity))
        origin = self._trained.progress.origin if self._trained else None
        if origin and (parent := RunFolder.around(Path(origin["path"]))):
            model = f"{self.fingerprint} in " if any_precision else self._identity
            others.append(ReferenceTable.read(parent.reference_file, model))
        self.table, self._saved_pairs = own, len(own) if self._is_own else 0
        for other in others:
            self.table.add(other.digests, other.values)
        self._missing = [(rows, self._missing_of(rows, ids)) for rows, ids in _rows_needed(self.job)]

    def _find_model(self) -> None:
        job, recipe, model = self.job, self.recipe, self.job
        if recipe.objective.reference:
            model = prepare_other_model(job, self.world, "reference")
        elif self._trained:
            start = self._trained.progress.reference_checkpoint
            if start and not Path(start, MANIFEST).is_file():
                raise self._lost(f"{start}, where it started, is gone")
            checkpoint = Checkpoint(Path(start)) if start else None
            model = setup.prepare(recipe, self.world, checkpoint=checkpoint, corpus=job.corpus, frozen=True)
        found = first_weights_fingerprint(model)
        if self.fingerprint not in (None, found):
            raise self._lost("the reference model has changed since it started")
        self._model, self.fingerprint = model, found

    def _lost(self, cause: str) -> UserError:
        file = f" or {self.file}" if self._is_own else ""
        return UserError(
            f"The run's reference log-probabilities are missing or damaged for some pairs, and cannot be computed "
            f"again: {cause}. Restore that model{file}, or branch off and set objective.reference."
        )

    def _missing_of(self, rows: RowSource, ids: np.ndarray) -> np.ndarray:
        if not len(self.table):
            return ids
        own = ids[self.world.rank :: self.world.size]
        digests = np.concatenate([digests_of([rows.row(id)]) for id in own.tolist()] or [self.table.digests[:0]])
        return np.sort(np.concatenate(self.world.gather(own[~np.isin(digests, self.table.digests)])))

    def before_building(self) -> None:
        model, self._model = self._model, self.job
        if model is not self.job and self._count:
            self._compute(setup.build(model, setup.plan(model, self.world), self.world))
            del model
            gc.collect()  # an engine's hooks form cycles
            torch.cuda.empty_cache()

    def give_to(self, module: TrainModule) -> None:
        """From now on, the module's loader puts each row's scores on it."""
        if self._count and not self.stopped_by:
            self._compute(module)
        module.loader.annotators.append(partial(self.table.with_scores, names=module.objective.reference_fields))

    def score(self, rows: Sequence[Row]) -> None:
        """A collective that scores rows from outside the job. From the first new one on, the reference stays loaded."""
        missing = np.flatnonzero(~np.isin(digests_of(rows), self.table.digests))
        if not len(missing):
            return
        if self._loaded is None:
            self._find_model()
            model, self._model = self._model, self.job
            if model is self.job:  # its own weights have trained since
                start = self.job.checkpoint
                model = setup.prepare(self.recipe, self.world, checkpoint=start, corpus=model.corpus, frozen=True)
            self._loaded = setup.build(model, setup.plan(model, self.world), self.world)
        self._collect(list(_scores(self._loaded, RowList(rows), missing)), saves=False)

    def save(self, file: Path, run_id: str) -> None:
        """Writes the table as the run's own, in place of the unfinished one."""
        if len(self.table) != self._saved_pairs:
            self.table.write(file, run_id, self._identity)
        if self._saving:
            remove(self._saving.file)

    def _compute(self, module: TrainModule) -> None:
        log.info(f"computing the reference model's log-probabilities of {self._count:,} pairs")
        scored: list[_Scores] = []
        save_at = 0.0
        with tqdm(total=self._count, unit="pair", file=sys.stderr, disable=self.world.rank > 0 or None) as bar:
            for rows, ids in self._chunks(_ROWS_PER_RANK * module.loader.dims.row_groups):
                scored += _scores(module, rows, ids)
                bar.update(len(ids))
                if self._saving and self._agrees_to_save(self._saving.stop, is_due=time.monotonic() >= save_at):
                    began = time.monotonic()
                    self._collect(scored)
                    save_at = began + (time.monotonic() - began) / _SHARE_FOR_SAVING
                if self.stopped_by:
                    return
        self._collect(scored)
        self._missing = []

    def _chunks(self, size: int) -> Iterator[tuple[RowSource, np.ndarray]]:
        for rows, ids in self._missing:
            for first in range(0, len(ids), size):
                yield rows, ids[first : first + size]

    def _agrees_to_save(self, stop: StopRequest, *, is_due: bool) -> bool:
        signal_number, is_due = self.world.exchange([stop.signal_number, is_due]).max(0).tolist()
        if signal_number:
            self.stopped_by = signal.Signals(signal_number).name
        return bool(signal_number or is_due)

    def _collect(self, scored: list[_Scores], *, saves: bool = True) -> None:
        """Moves every rank's scores into the table, and saves it for the next start."""
        shares = [each for share in self.world.gather(scored) for each in share]
        scored.clear()
        if shares:
            self.table.add(*map(np.concatenate, zip(*shares, strict=True)))
        if not np.isfinite(self.table.values).all():
            raise UserError("The reference model gives non-finite log-probabilities. Set train.precision=bf16 or fp32.")
        if saves and shares and self._saving and self.world.rank == 0:
            self.table.write(self._saving.file, "", self._identity)


def _scores(module: TrainModule, rows: RowSource, ids: np.ndarray) -> Iterator[_Scores]:
    for batch in module.loader.micro_batches(module.loader.load(rows, ids)):
        scores_RX = module.engine.run(partial(module.objective.reference_scores, batch))
        count = batch.rows * batch.weight
        yield digests_of(batch.host_rows[:count]), scores_RX[:count].double().cpu().numpy()


def _rows_needed(job: Job) -> list[tuple[RowSource, np.ndarray]]:
    """The evaluation rows, and the training rows that the rest of the run will take."""
    rows, end, ids = (
        job.corpus.train,
        job.length.rows if job.trains and job.recipe.data.train else 0,
        np.empty(0, np.int64),
    )
    for cursor in range(job.checkpoint.progress.cursor if job.checkpoint else 0, end, _IDS_AT_A_TIME):
        ids = np.union1d(ids, rows.pick(cursor, min(_IDS_AT_A_TIME, end - cursor)))
    return [(rows, ids), *((each, np.arange(len(each))) for each in job.corpus.eval)]
