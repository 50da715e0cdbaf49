"""Steps, evaluations and log-probabilities on the rows that a user's own loop gives."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from distrain.data.row import Row
from distrain.data.row_encoder import EncodedRows
from distrain.errors import UserError
from distrain.objectives.base import TAKEN_NAMES
from distrain.objectives.given_loss import GivenLoss
from distrain.recipe import ObjectiveConfig
from distrain.recipe.classes import reference_to
from distrain.recipe.section import is_function
from distrain.runtime import hardware
from distrain.training.batch_loader import RowList
from distrain.training.loop import take_step
from distrain.training.run import Run
from distrain.training.setup import Job
from distrain.training.sources import GlobalBatch
from distrain.training.train_module import StepReport


@dataclass(frozen=True)
class GivenStep:
    """The checked arguments of `Trainer.step`. Ranks compare those that can be compared."""

    encoded: EncodedRows
    lr: float
    loss_name: str | None
    loss: GivenLoss | None = field(compare=False)
    metrics: dict[str, float] = field(compare=False)


def read_step(run: Run, rows: Any, loss: Any, lr: Any, metrics: Any) -> GivenStep:
    if not (loss is None or is_function(loss)):
        raise UserError(
            f'loss is {loss!r}. Give a function, or "file.py:function"; the recipe names any other objective.'
        )
    if loss and run.job.balancing.method == "model":
        raise UserError("moe.balance=model trains on the model's own loss, in place of loss. Remove one.")
    given_loss = None if loss is None else GivenLoss(run.module.objective, loss)
    encoded = _encoded(run.job, rows, given_loss.settings if given_loss else run.job.recipe.objective)
    name = reference_to(loss) and reference_to(loss).rpartition(":")[2]
    return GivenStep(encoded, _learning_rate(run.job, run.progress.step + 1, lr), name, given_loss, _numbers(metrics))


def read_for_evaluation(run: Run, rows: Any) -> list[Row] | None:
    if rows is not None:
        return _encoded(run.job, rows, run.job.recipe.objective).rows
    if not run.job.is_evaluated:
        raise UserError("There is nothing to evaluate on. Pass rows, or set data.eval.")
    return None


def read_for_logprobs(run: Run, rows: Any) -> list[list[Row]]:
    """Examples, whatever the objective; and pairs, where it takes those."""
    encoder, objective = run.job.corpus.encoder, run.job.recipe.objective
    assert encoder
    if objective.takes_pairs:
        try:
            return encoder.encode(rows, needs_fields=False).by_record
        except UserError as as_pairs:
            try:
                return encoder.for_objective(ObjectiveConfig()).encode(rows, needs_fields=False).by_record
            except UserError:
                raise as_pairs from None
    return encoder.for_objective(ObjectiveConfig()).encode(rows, needs_fields=False).by_record


def _encoded(job: Job, rows: Any, objective: ObjectiveConfig) -> EncodedRows:
    assert job.corpus.encoder
    traits = objective.traits
    needs_fields = traits.reads_data_fields or bool(traits.fields)
    encoded = job.corpus.encoder.for_objective(objective).encode(rows, needs_fields=needs_fields)
    if not encoded.rows:
        found = "None of the rows has anything to learn" if encoded.by_record else "rows is empty"
        raise UserError(f"{found}. Pass at least one row with a learned token, or leave the call out.")
    return encoded


def _learning_rate(job: Job, step: int, given: Any) -> float:
    if given is not None:
        if not (_is_a_number(given) and 0 <= given < math.inf):
            raise UserError(f"lr is {given!r}. Give a number of 0 or more.")
        return float(given)
    optim, train = job.recipe.optim, job.recipe.train
    if optim.schedule != "constant" or optim.warmup_ratio:
        key = f"optim.schedule={optim.schedule}" if optim.schedule != "constant" else "optim.warmup_ratio"
        if not (train.steps or train.epochs or train.tokens):
            raise UserError(
                f"{key} needs the run's length. Set train.steps, set optim.schedule=constant with any warm-up in "
                "optim.warmup_steps, or pass lr."
            )
        if step > job.length.steps and optim.schedule != "constant":
            raise UserError(f"{key} ends at step {job.length.steps}. Finish the run, or pass lr.")
    return job.schedule.lr(step)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _numbers(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise UserError(f'metrics is a {type(metrics).__name__}. Give {{"name": number}}.')
    for name, value in (metrics or {}).items():
        if not isinstance(name, str) or name in TAKEN_NAMES or name.startswith(("eval_", "eval/")):
            raise UserError(f"metrics has {name!r}, which is taken or is no name. Choose another.")
        if not _is_a_number(value):
            raise UserError(f"metrics has a {type(value).__name__} for {name!r}. Give a number.")
    return {name: float(value) for name, value in (metrics or {}).items()}


def take_given_step(run: Run, given: GivenStep) -> dict[str, Any] | None:
    """Returns the step's line. None if the given loss has failed, and the run is as it was."""
    run.go_on()
    try:
        with run.profiling(), torch.enable_grad(), hardware.reusing_freed_memory(run.world.device):
            report = _report(run, given)
    except Exception as error:
        if not (given.loss and error is given.loss.error):
            raise
        return None
    if not run.job.recipe.data.train and given.encoded.styles.keys() - {"ids", "text"}:
        run.progress.prompt_styles = dict(Counter(run.progress.prompt_styles) + given.encoded.styles)
        run.follow_the_prompt_styles()
    return run.after_step(replace(report, metrics=given.metrics | report.metrics))


def _report(run: Run, given: GivenStep) -> StepReport:
    progress, rows = run.progress, given.encoded.rows
    if run.module.passes_over(progress.step + 1):
        progress.taken = 0
        return run.module.pass_over(given.lr, progress)
    with ExitStack() as until_the_update:
        until_the_update.enter_context(run.keeping_the_step())
        if given.loss:
            whole = GlobalBatch(RowList(rows), np.arange(len(rows)), taken=0)
        else:
            _add_reference_scores(run, rows)
            whole = run.source.batch_of(rows, progress.step + 1)
        with run.module.with_loss(given.loss) if given.loss else nullcontext(run.module) as module:
            own = module.loader.read(whole.rows, whole.ids)
            return take_step(module, whole, own, given.lr, progress, until_the_update.close)


def _add_reference_scores(run: Run, rows: list[Row]) -> None:
    if run.reference:
        run.reference.score(rows)


def evaluate_given(run: Run, rows: list[Row] | None) -> dict[str, Any]:
    if rows is None:
        return run.evaluation.of_the_recipe(run.progress.step)
    _add_reference_scores(run, rows)
    return run.evaluation.of([RowList(rows)], run.progress.step)


def logprobs_of(run: Run, by_record: list[list[Row]]) -> list[torch.Tensor]:
    """A record that became several rows, as a long text does, gets theirs in order."""
    found = iter(run.module.logprobs([row for rows in by_record for row in rows]))
    return [torch.cat([torch.empty(0), *(next(found) for _ in rows)]) for rows in by_record]
