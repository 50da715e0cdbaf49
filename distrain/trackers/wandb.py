"""Weights & Biases: one run across resumes, with every metric drawn against our own step."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrain.recipe import Recipe
from distrain.recipe.saved import saved_form
from distrain.secrets import redact, redact_all
from distrain.trackers import wandb_account

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30  # for the server, at the start and at the end: the other ranks wait meanwhile


class WeightsAndBiases:
    def __init__(self, recipe: Recipe, run_id: str) -> None:
        self._run = _start_online_if_possible(recipe, run_id)
        # wandb drops a step lower than its last, and a resume repeats the steps since the checkpoint.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            files = shlex.quote(str(Path(recipe.output_dir, "wandb")))
            logger.info("wandb logs offline. To upload: wandb sync %s", files)
        else:
            logger.info("wandb: %s", self._run.url)

    def log(self, step: int, figures: dict[str, float], expert_load: list[list[float]]) -> None:
        loads = {f"expert_load/layer_{layer}": _histogram(load) for layer, load in enumerate(expert_load)}
        self._run.log({"step": step, **figures, **loads})

    def close(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary.get("status") == "failed"))


def _histogram(load: list[float]) -> Any:
    """A bar for each expert, which W&B draws over the steps as a heat map. Past its limit, neighbours share a bar."""
    import numpy as np
    import wandb

    bars = min(len(load), wandb.Histogram.MAX_LENGTH)
    return wandb.Histogram(np_histogram=np.histogram(range(len(load)), bars, range=(0, len(load)), weights=load))


def _start_online_if_possible(recipe: Recipe, run_id: str) -> Any:
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun"):
        return _start(recipe, run_id, offline=True)
    if not wandb_account.has_key():
        logger.warning("wandb has no API key. To follow runs live, set WANDB_API_KEY or run `wandb login`.")
        return _start(recipe, run_id, offline=True)
    try:
        return _start(recipe, run_id, offline=False)
    except Exception as error:
        logger.warning("wandb cannot log online (%s).", redact(str(error)))
        return _start(recipe, run_id, offline=True)


def _start(recipe: Recipe, run_id: str, offline: bool) -> Any:
    folder = Path(recipe.output_dir).resolve()
    (folder / "wandb").mkdir(parents=True, exist_ok=True)  # else wandb would take a temporary folder
    with _environment_defaults(
        WANDB_CACHE_DIR=str(folder / "wandb"),  # its service logs there
        WANDB_ERROR_REPORTING="false",
        WANDB_LOGIN_TIMEOUT="1",  # ends the prompt, should wandb not find the key that we found
    ):
        import wandb

        return wandb.init(
            id=run_id,
            dir=folder,
            project=recipe.log.project or os.environ.get("WANDB_PROJECT") or "distrain",
            name=recipe.log.name or os.environ.get("WANDB_NAME") or folder.name,
            config=redact_all(saved_form(recipe)),
            allow_val_change=True,  # the layout may differ at a resume
            mode="offline" if offline else None,
            resume=None if offline else "allow",
            reinit="create_new",  # leaves a run of the caller's own alone
            settings=wandb.Settings(
                console="off",
                silent=True,
                use_dot_wandb=False,
                init_timeout=_PATIENCE_SECONDS,
                finish_timeout=_PATIENCE_SECONDS,
                x_disable_meta=redact_all(sys.argv) != sys.argv,  # the metadata holds the command line
            ),
        )


@contextmanager
def _environment_defaults(**defaults: str) -> Iterator[None]:
    """For the settings that wandb reads from the environment only."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
