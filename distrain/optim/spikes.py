"""Loss spikes, for `optim.skip_spikes`: a step's loss or gradient norm that is far above the recent ones."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from distrain.checkpoint.format import Progress

WINDOW = 128  # finite steps
LEAST_STEPS = 32


@dataclass(frozen=True)
class SpikeLimits:
    """The highest loss and gradient norm with which a step is applied. They are known before the step starts."""

    loss: float
    grad_norm: float

    @classmethod
    def after(cls, progress: Progress, deviations: float | None) -> "SpikeLimits | None":
        if deviations is None or len(progress.recent_steps) < LEAST_STEPS:
            return None
        recent = np.array(progress.recent_steps)
        return cls(*(recent.mean(0) + deviations * recent.std(0, ddof=1)).tolist())

    def norm_limit(self, loss: torch.Tensor) -> torch.Tensor:
        """Both tests as one bound on the gradient norm, on the device, so that skipping needs no host sync."""
        return torch.full_like(loss, self.grad_norm).masked_fill_(loss > self.loss, -1)

    def are_exceeded_by(self, loss: float, grad_norm: float) -> bool:
        """The device's verdict, on the host. Both compare the same fp64 numbers."""
        return loss > self.loss or grad_norm > self.grad_norm


def note_step(progress: Progress, loss: float, grad_norm: float) -> None:
    """A spike joins the window too, so that after a lasting rise the limits soon follow."""
    if math.isfinite(loss) and math.isfinite(grad_norm):
        progress.recent_steps = [*progress.recent_steps[1 - WINDOW :], [loss, grad_norm]]
