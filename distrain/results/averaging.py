"""Checkpoint averaging: the mean of a run's last checkpoints, for `export --average`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from distrain.checkpoint import store
from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.source import ModelSource, locate
from distrain.results.history import Facts
from distrain.runtime.run_folder import RunFolder


def last_checkpoints(path: Path, count: int) -> dict[int, Path]:
    """By step: the last `count` of a run, or of those up to the checkpoint that `path` names."""
    run = RunFolder(path) if RunFolder(path).is_run else RunFolder.around(path)
    saved = run.saved_steps() if run else {}
    if run and not run.path.samefile(path):
        named = next((step for step, each in saved.items() if each.samefile(path)), -1)
        saved = {step: each for step, each in saved.items() if step <= named}
    elif run and saved:
        store.current_checkpoint(run, "the model")  # refuses a run that broke off
    if not saved:
        raise UserError(f"--average needs a run with checkpoints, or one of them in its run, and {path} is neither.")
    if len(saved) < count:
        steps = ", ".join(map(str, saved))
        raise UserError(
            f"--average {count} needs as many checkpoints, and {path} has {len(saved)} (step {steps}). "
            f"Average fewer, or train with checkpoint.keep={count}."
        )
    return dict(list(saved.items())[-count:])


def sources_beside(last: ModelSource, paths: Sequence[Path]) -> list[ModelSource]:
    """Earlier checkpoints of the run of `last`. They may name a place that its base has since left."""
    base = last.base
    moved_base = last.moved_base or (base.path if base and not base.revision else None)
    return [replace(locate(str(path)), moved_base=moved_base) for path in paths]


def mean_of(models: Sequence[LazyModel], name: str) -> torch.Tensor:
    """Of one tensor, with any adapter merged. As a running mean, it leaves a tensor that never changed exact."""
    last = models[-1]
    mean = last.merged(name)
    if mean.is_floating_point() and (last.adapter or last.is_in(last.trained, name)):
        for count, model in enumerate(models[:-1], 2):
            mean = mean.lerp(model.merged(name), 1 / count)
    return mean


def facts_of_the_mean(facts: Facts, steps: list[int]) -> Facts:
    """For the model card. The last step's losses are not those of the mean."""
    length = {key: value for key, value in facts["figures"].items() if key in ("steps", "tokens")}
    return facts | {"figures": length | {"averaged steps": steps}}
