"""`train.best`: follows the best value of a metric, and stops early. Its state is in `Progress`, and so is saved."""

import math
from collections.abc import Collection

from distrain.checkpoint.format import Progress
from distrain.errors import UserError
from distrain.recipe import BestConfig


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


def require_mode(settings: BestConfig) -> None:
    if settings.mode is None:
        raise UserError(
            f"train.best.metric is {settings.metric}, and its name does not say whether higher is better. "
            "Set train.best.mode to max or min."
        )
