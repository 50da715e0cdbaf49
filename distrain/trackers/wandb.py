"""Weights & Biases: one run across resumes, with every metric drawn against our own step."""

import logging
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distrain.recipe import Recipe
from distrain.recipe.saved import shareable_form
from distrain.runtime.environment import variables_set
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact, redact_all
from distrain.trackers import wandb_account
from distrain.trackers.history import read_lines, scalars_of

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30  # for the server, at the start and at the end: the other ranks wait meanwhile
_UNSENT_SECONDS = 60  # wandb flushes every 15 s


class WeightsAndBiases:
    """The W&B tracker. It logs offline where it cannot log online."""

    def __init__(self, recipe: Recipe, run_id: str, first_step: int) -> None:
        folder = RunFolder(recipe.output_dir)
        self._run = _start_online_if_possible(recipe, run_id)
        # wandb drops a step lower than its last, and a resume repeats the steps since the checkpoint.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            logger.info("wandb logs offline. To upload: wandb sync %s/offline-run-*", shlex.quote(str(folder.wandb)))
        else:
            logger.info("wandb: %s", self._run.url)

        # A kill loses what wandb has not flushed. Slurm's SIGTERM ends its service too, a step before the run stops.
        self._not_closed = folder.wandb / "not-closed"
        if self._not_closed.exists():
            for line in _last_lines(folder.metrics_file, first_step):
                self.log(line)
        self._not_closed.touch()

    def log(self, line: dict[str, Any]) -> None:
        scalars = {name: float(value) for name, value in scalars_of(line).items()}
        loads = {f"expert_load/layer_{i}": _histogram(load) for i, load in enumerate(line.get("expert_load") or [])}
        with _let_go_of_a_dead_service():
            self._run.log({"step": line["step"], **scalars, **loads})

    def close(self, summary: dict[str, Any]) -> None:
        with _let_go_of_a_dead_service():
            self._run.summary.update(summary)
            self._run.finish(exit_code=int(summary.get("status") == "failed"))
        self._not_closed.unlink(missing_ok=True)


def _last_lines(metrics: Path, first_step: int) -> list[dict[str, Any]]:
    """The last step before `first_step`, and the minute of training before that."""
    lines: deque[dict[str, Any]] = deque()
    seconds = 0.0
    for line in read_lines(metrics) if metrics.is_file() else ():
        if line["step"] >= first_step:
            break
        while lines and seconds - lines[0].get("step_time", 0) > _UNSENT_SECONDS:
            seconds -= lines.popleft().get("step_time", 0)
        lines.append(line)
        seconds += line.get("step_time", 0)
    return list(lines)


@contextmanager
def _let_go_of_a_dead_service() -> Iterator[None]:
    """Otherwise wandb tries it again at exit, and ends a clean stop with a traceback."""
    try:
        yield
    except ConnectionError:
        import wandb

        with suppress(ConnectionError, SystemExit):
            wandb.teardown()
        raise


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
    folder = RunFolder(Path(recipe.output_dir).expanduser().resolve())
    folder.wandb.mkdir(parents=True, exist_ok=True)  # else wandb would take a temporary folder
    defaults = {
        "WANDB_CACHE_DIR": str(folder.wandb),  # its service logs there
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_LOGIN_TIMEOUT": "1",  # ends the prompt, should wandb not find the key that we found
    }
    with variables_set({name: os.environ.get(name, value) for name, value in defaults.items()}):
        import wandb

        return wandb.init(
            id=run_id,
            dir=folder.path,
            project=recipe.log.project or os.environ.get("WANDB_PROJECT") or "distrain",
            name=recipe.log.name or os.environ.get("WANDB_NAME") or folder.path.name,
            config=redact_all(shareable_form(recipe)),
            allow_val_change=True,  # the layout may differ at a resume
            mode="offline" if offline else None,
            resume=None if offline else "allow",
            reinit="create_new",  # leaves a run of the caller's own alone
            settings=wandb.Settings(
                console="off",
                silent=True,
                use_dot_wandb=False,
                init_timeout=_TIMEOUT_SECONDS,
                finish_timeout=_TIMEOUT_SECONDS,
                # The metadata holds the command line, and saved code the recipe file's git diff.
                x_disable_meta=any(re.match(r"-*slurm[.=]", word) or redact(word) != word for word in sys.argv),
                save_code=False if recipe.slurm.setup or recipe.slurm.args else None,
            ),
        )
