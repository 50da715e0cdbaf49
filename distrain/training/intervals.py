"""After which steps a run evaluates and saves."""

from distrain.checkpoint.format import Progress
from distrain.recipe.stages import step_reaching
from distrain.training.setup import Job

_EVALUATIONS_FOR_BEST = 10  # at least, in a run of that many steps
_MOST_STEPS_BETWEEN_EVALUATIONS = 500


def evaluation_interval(job: Job) -> int | str | None:
    """`train.eval_every`, or where that is unset, what gives `train.best` steps to choose from."""
    settings = job.recipe.train
    if settings.eval_every or not settings.best:
        return settings.eval_every
    epoch = step_reaching(settings.global_batch_size, job.corpus.train.rows_per_epoch)
    return max(1, min(job.length.steps // _EVALUATIONS_FOR_BEST, epoch, _MOST_STEPS_BETWEEN_EVALUATIONS))


def evaluation_is_due(job: Job, progress: Progress) -> bool:
    return progress.step == job.length.steps or _has_passed(evaluation_interval(job), job, progress)


def checkpoint_is_due(job: Job, progress: Progress) -> bool:
    saving = job.recipe.checkpoint
    intervals = (saving.every, saving.keep_every, "epoch" if saving.every_epoch else None)
    return any(_has_passed(interval, job, progress) for interval in intervals)


def _has_passed(interval: int | str | None, job: Job, progress: Progress) -> bool:
    if interval == "epoch":
        return progress.cursor % job.corpus.train.rows_per_epoch < progress.taken
    return isinstance(interval, int) and progress.step % interval == 0
