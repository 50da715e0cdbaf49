"""The reference pass of DPO and IPO: the reference model's log-probabilities, computed once before step 1."""

import gc
import json
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from distrain.checkpoint.format import MANIFEST, Checkpoint
from distrain.engines.base import Engine
from distrain.errors import UserError
from distrain.objectives.reference_table import ReferenceTable, digests_of
from distrain.recipe import Recipe
from distrain.runtime.world import World
from distrain.training import setup
from distrain.training.batch_loader import BatchLoader, RowSource
from distrain.training.setup.preparing import REFERENCE_MODEL, Job, prepare_other_model

log = logging.getLogger(__name__)

_ROWS_PER_RANK = 32  # at a time
_IDS_AT_A_TIME = 1 << 20


class ReferencePass:
    """Gets the log-probabilities that a job needs: from its run's file, or else from the reference model.

    Where the job's own model is still the reference, its engine computes them. Any other reference is loaded for the
    pass and freed again, before the job's weights load.
    """

    def __init__(
        self, job: Job, world: World, recipe: Recipe, file: Path | None, trained: Checkpoint | None, *, is_own: bool
    ) -> None:
        """`recipe` is the run's. `trained` is a checkpoint that was trained with a reference; `is_own`: by this run."""
        self.job, self.world, self.recipe, self.file = job, world, recipe, file
        is_same = trained and trained.recipe["objective"]["reference"] == recipe.objective.reference
        self.fingerprint = trained.fingerprints[REFERENCE_MODEL] if trained and is_same else None
        self._trained, self._model, self._is_changed = trained, job, False
        if not (is_own and self.fingerprint):
            self._find_model()
        self.table = ReferenceTable.read(file, None if is_own else self._identity) if file else ReferenceTable()
        self._missing = [(rows, self._missing_of(rows, ids)) for rows, ids in _rows_needed(job)]
        if is_own and self._count and self._model is job:
            self._find_model()

    @property
    def _count(self) -> int:
        return sum(len(ids) for _, ids in self._missing)

    @property
    def _identity(self) -> str:
        return f"{self.fingerprint} in {self.job.machine.precision}"

    def _find_model(self) -> None:
        job, recipe = self.job, self.recipe
        if recipe.objective.reference:
            self._model = prepare_other_model(job, self.world, "reference")
        elif self._trained:
            start = self._trained.progress.reference_checkpoint
            if start and not Path(start, MANIFEST).is_file():
                raise _lost(f"{start}, where it started, is gone", self.file)
            checkpoint = Checkpoint(Path(start)) if start else None
            self._model = setup.prepare(recipe, self.world, checkpoint=checkpoint, corpus=job.corpus, frozen=True)
        found = _fingerprint(self._model)
        if self.fingerprint not in (None, found):
            raise _lost("the reference model has changed since it started", self.file)
        self.fingerprint = found

    def _missing_of(self, rows: RowSource, ids: np.ndarray) -> np.ndarray:
        if not len(self.table.digests):
            return ids
        own = ids[self.world.rank :: self.world.size]
        digests = np.concatenate([digests_of([rows.row(id)]) for id in own.tolist()] or [self.table.digests[:0]])
        return np.sort(np.concatenate(self.world.gather(own[~np.isin(digests, self.table.digests)])))

    def before_building(self) -> None:
        model, self._model = self._model, self.job
        if model is not self.job and self._count:
            self._compute(*setup.build(model, setup.plan(model, self.world), self.world))
            del model
            gc.collect()  # an engine's hooks form cycles
            torch.cuda.empty_cache()

    def give_to(self, engine: Engine, loader: BatchLoader) -> None:
        if self._count:
            self._compute(engine, loader)
        engine.objective.reference = self.table  # type: ignore[assignment]

    def save(self, file: Path, run_id: str) -> None:
        if self._is_changed:
            self.table.write(file, run_id, self._identity)

    def _compute(self, engine: Engine, loader: BatchLoader) -> None:
        objective: Any = engine.objective
        at_a_time, digests, values = _ROWS_PER_RANK * loader.dims.row_groups, [], []
        log.info(f"computing the reference model's log-probabilities of {self._count:,} pairs")
        with tqdm(total=self._count, unit="pair", file=sys.stderr, disable=self.world.rank > 0 or None) as bar:
            for rows, ids in self._missing:
                for first in range(0, len(ids), at_a_time):
                    for batch in loader.micro_batches(loader.load(rows, some := ids[first : first + at_a_time])):
                        sums_R2 = engine.run(lambda batch=batch: objective.answer_log_probs(batch))  # type: ignore[misc]
                        digests.append(digests_of(batch.host_rows[: batch.rows * batch.weight]))
                        values.append(sums_R2[: batch.rows * batch.weight].cpu().numpy())
                    bar.update(len(some))
        for found in self.world.gather((np.concatenate(digests), np.concatenate(values))):
            self.table.add(*found)
        if not np.isfinite(self.table.values).all():
            raise UserError("The reference model gives non-finite log-probabilities. Set train.precision=bf16 or fp32.")
        self._missing, self._is_changed = [], True


def _rows_needed(job: Job) -> list[tuple[RowSource, np.ndarray]]:
    """The evaluation rows, and the training rows that the rest of the run will take."""
    rows, end, ids = job.corpus.train, job.length.rows if job.trains else 0, np.empty(0, np.int64)
    for cursor in range(job.checkpoint.progress.cursor if job.checkpoint else 0, end, _IDS_AT_A_TIME):
        ids = np.union1d(ids, rows.pick(cursor, min(_IDS_AT_A_TIME, end - cursor)))
    return [(rows, ids), *((each, np.arange(len(each))) for each in job.corpus.eval)]


def _fingerprint(job: Job) -> str:
    """Of all that decides a model's first weights, and not of where they are."""
    spec, model = job.spec, job.spec.recipe
    sources = [source.fingerprint for source in (spec.source, spec.adapter) if source and model.path]
    keys: list[Any] = [model.quantize, model.quantize_skip, model.config_overrides, model.upcycle]
    keys += [sorted(job.checkpoint.files.items()) if job.checkpoint else None, None if sources else job.recipe.seed]
    return xxhash.xxh3_64_hexdigest(json.dumps([sources, keys], sort_keys=True, default=str).encode())


def _lost(cause: str, file: Path | None) -> UserError:
    return UserError(
        f"The run's reference log-probabilities are missing or damaged, and cannot be computed again: {cause}. "
        f"Restore that model{f' or {file}' if file else ''}, or branch off and set objective.reference."
    )
