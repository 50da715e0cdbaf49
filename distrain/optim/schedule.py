"""A run's length, and its learning rate as a pure function of the step."""

import logging
import math
import operator
from dataclasses import dataclass

from distrain.recipe import OptimConfig, TrainConfig
from distrain.recipe.stages import combined, step_reaching, total_over

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunLength:
    """How many steps a run takes, and how many rows it reads."""

    steps: int
    rows: int  # in all; the last step gets what is left of them


def run_length(
    train: TrainConfig, rows_per_epoch: int, mean_row_length: float | dict[int, float], step: int = 0, cursor: int = 0
) -> RunLength:
    """`step` and `cursor` say where a branched run starts, which may have taken other batches until then.

    The mean row length has stages where the mixture has.
    """
    batch = train.global_batch_size
    if train.steps:
        return RunLength(train.steps, cursor + total_over(batch, step, train.steps))
    if train.tokens:
        rows = total_over(batch, 0, step_reaching(_tokens(train, mean_row_length), train.tokens))
    else:
        rows = math.ceil(round((train.epochs or 1) * rows_per_epoch, 6))
    return RunLength(step_reaching(batch, rows - cursor, step), rows)


def mean_over_the_run(train: TrainConfig, mean_row_length: float | dict[int, float], steps: int) -> float:
    """The mean length of the rows that so many steps take."""
    batch, steps = train.global_batch_size, max(steps, 1)
    return total_over(_tokens(train, mean_row_length), 0, steps) / total_over(batch, 0, steps)


def _tokens(train: TrainConfig, mean_row_length: float | dict[int, float]) -> dict[int, float]:
    """Of one step, by stage."""
    return combined(operator.mul, train.global_batch_size, mean_row_length)


class Schedule:
    """The learning rate schedule: a linear warm-up, then the decay that the recipe names."""

    def __init__(self, optim: OptimConfig, steps: int) -> None:
        self.optim, self.steps = optim, steps
        self.warmup = optim.warmup_steps or math.ceil(round((optim.warmup_ratio or 0) * steps, 6))
        if self.warmup > steps:
            log.warning(
                "The warm-up of %d steps is longer than the run; it is shortened to %d, and no decay follows. "
                "optim.warmup_ratio fits it to a run of any length.",
                *(self.warmup, steps),
            )
            self.warmup = steps
        rest = steps - self.warmup
        if optim.decay_steps and optim.decay_steps > rest:
            log.warning("optim.decay_steps is more than the %d steps after warm-up; it is shortened to those.", rest)
        self.decay = min(rest, optim.decay_steps or (math.ceil(steps / 10) if optim.schedule == "wsd" else rest))
        self.decay_start = steps - self.decay if optim.schedule == "wsd" else self.warmup

    def lr(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last has a learning rate of zero."""
        if step <= self.warmup:
            return self.optim.lr * step / self.warmup
        if self.optim.schedule == "constant" or step <= self.decay_start:
            return self.optim.lr
        fallen = min(1, (step - 1 - self.decay_start) / self.decay)
        height = (1 + math.cos(math.pi * fallen)) / 2 if self.optim.schedule == "cosine" else 1 - fallen
        return self.optim.lr * (self.optim.min_lr_ratio + (1 - self.optim.min_lr_ratio) * height)
