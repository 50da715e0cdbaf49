"""`train.best`: follows the best value of a metric, and stops early. Its state is in `Progress`, and so is saved."""

import math
from collections.abc import Collection
from dataclasses import replace

from distrain.checkpoint.format import Progress
from distrain.errors import UserError
from distrain.objectives.base import Objective
from distrain.recipe import BestConfig
from distrain.training.eval_tasks import EvalTasks
from distrain.training.setup import Job


def note_value(settings: BestConfig, progress: Progress, value: float) -> bool:
    """Returns whether this step is the best so far. Of equal values, the earliest is."""
    sign, best = 1 if settings.mode == "min" else -1, progress.best
    if math.isfinite(value) and (best is None or sign * value < sign * best["value"]):
        progress.best, progress.evaluations_since_best = {"step": progress.step, "value": value}, 0
        return True
    progress.evaluations_since_best += 1
    if progress.evaluations_since_best >= (settings.patience or math.inf):
        progress.finished_by = progress.finished_by or "train.best.patience"
    return False


def unknown_metric(settings: BestConfig, names: Collection[str]) -> UserError:
    known = ", ".join(name for name in names if name != "step")
    return UserError(
        f"train.best.metric is {settings.metric}, which no evaluation or callback gives. "
        + (f"They give: {known}." if known else "Set data.eval or data.eval_rows, or return it from a callback.")
    )


def with_mode_from(job: Job, tasks: EvalTasks | None) -> Job:
    """Where `train.best` has no mode yet, a task may state its metric's direction."""
    settings = job.recipe.train.best
    if not (settings and tasks and not settings.mode and (mode := tasks.modes.get(settings.metric))):
        return job
    train = job.recipe.train.model_copy(update={"best": settings.model_copy(update={"mode": mode})})
    return replace(job, recipe=job.recipe.model_copy(update={"train": train}))


def check_metric(job: Job, objective: Objective, tasks: EvalTasks | None) -> None:
    """Refuses an unknown `train.best.metric` before step 1, unless user code might return it, or one without a mode."""
    settings, sets = job.recipe.train.best, job.corpus.eval
    if not settings:
        return
    usual = job.recipe.objective.traits.best_metric
    is_absent = settings.metric.startswith("eval/") or (
        settings.metric.startswith("eval_loss") and usual != "eval_loss"
    )
    may_be_unknown = sets and not objective.knows_its_metrics and not is_absent
    if not (job.recipe.callbacks or may_be_unknown):
        names = objective.eval_metric_names() if sets and objective.knows_its_metrics else [usual] if sets else []
        names += [*(f"{usual}/{rows.name}" for rows in sets if rows.name), *(tasks.modes if tasks else ())]
        if settings.metric not in names:
            raise unknown_metric(settings, names)
    if settings.mode is None:
        raise UserError(
            f"train.best.metric is {settings.metric}, and its name does not say whether higher is better. "
            "Set train.best.mode to max or min."
        )
