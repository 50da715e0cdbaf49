"""The fp16 loss scale. It lives in a run's progress, so that every engine uses the same one."""

from distrain.checkpoint.format import Progress

INITIAL = 2.0**16
STEPS_BEFORE_GROWTH = 1000


def scales_to_try(progress: Progress, precision: str) -> list[float]:
    """An overflow costs a second try at half the scale, never the step's rows."""
    if precision != "fp16":
        return [1.0]
    scales = [progress.loss_scale or INITIAL]
    while scales[-1] > 1:
        scales.append(scales[-1] / 2)
    return scales


def note_success(progress: Progress, precision: str, scale: float) -> None:
    if precision != "fp16":
        return
    progress.steps_at_scale = progress.steps_at_scale + 1 if scale == progress.loss_scale else 1
    progress.loss_scale = scale
    if progress.steps_at_scale >= STEPS_BEFORE_GROWTH:
        progress.loss_scale, progress.steps_at_scale = scale * 2, 0
