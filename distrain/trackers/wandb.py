"""Weights & Biases: one run across resumes, with every metric drawn against our own step."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from distrain.recipe import Recipe
from distrain.recipe.saved import shareable_form
from distrain.runtime.environment import variables_set
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact, redact_all
from distrain.trackers import git, wandb_account
from distrain.trackers.history import read_lines, scalars_of

logger = logging.getLogger(__name__)

_START_SECONDS = _FINISH_SECONDS = 30  # to wait for the server; the other ranks wait meanwhile
_UNFLUSHED_SECONDS = 60  # wandb flushes every 15 s


class WeightsAndBiases:
    """The W&B tracker. It logs offline where it cannot log online, and first sends what earlier starts could not."""

    def __init__(self, recipe: Recipe, run_id: str, first_step: int) -> None:
        folder = RunFolder(recipe.output_dir)
        self._run = _start_online_if_possible(recipe, run_id)
        # wandb drops a step lower than its last, and a resume repeats the steps since the checkpoint.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._offline_files = list(folder.wandb.glob(f"offline-run-*/run-{run_id}.wandb"))
        self._is_offline = self._run.offline
        if self._is_offline:
            logger.info("wandb logs offline. To upload: wandb sync %s/offline-run-*", shlex.quote(str(folder.wandb)))
        else:
            logger.info("wandb: %s", self._run.url)

        # It stays after a kill or an outage. After an online start, it holds the first step that may be missing.
        self._not_closed = folder.wandb / "not-closed"
        first_missing = self._first_missing_step(folder.metrics_file, first_step)
        self._not_closed.touch()
        if not self._is_offline:
            self._not_closed.write_text(str(min(first_missing, first_step)))
        if first_missing < first_step:
            for line in _lines_before(folder.metrics_file, first_step):
                if line["step"] >= first_missing:
                    self.log(line)

    def _first_missing_step(self, metrics: Path, first_step: int) -> int:
        was_closed = not self._not_closed.exists()
        if not self._is_offline:
            last_sent = int(self._run.summary.get("step", 0))
            return last_sent + 1 if was_closed else last_sent  # which may still lack its evaluation
        if was_closed:
            return first_step
        return int(self._not_closed.read_text() or _start_of_last_minute(_lines_before(metrics, first_step)))

    def log(self, line: dict[str, Any]) -> None:
        scalars = {name: float(value) for name, value in scalars_of(line).items()}
        loads = {f"expert_load/layer_{i}": _histogram(load) for i, load in enumerate(line.get("expert_load") or [])}
        with _let_go_of_a_dead_service():
            self._run.log({"step": line["step"], **scalars, **loads})

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        self._log_table("samples", step, [{"prompt": prompt, "generated": text} for prompt, text in samples])

    def log_rollouts(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._log_table("rollouts", step, samples)

    def _log_table(self, name: str, step: int, rows: list[dict[str, Any]]) -> None:
        import wandb

        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[step, *map(row.get, columns)] for row in rows]
        table = wandb.Table(["step", *columns], cells, allow_mixed_types=True)
        staging = {"WANDB_DATA_DIR": os.environ.get("WANDB_DATA_DIR", str(self._not_closed.parent))}
        with _let_go_of_a_dead_service(), variables_set(staging):  # by default in $HOME, which a node may lack
            self._run.log({"step": step, name: table})

    def close(self, summary: dict[str, Any]) -> None:
        files = shlex.quote(self._run.settings.sync_dir)
        try:
            with _let_go_of_a_dead_service():
                self._run.summary.update(summary)
                self._run.finish(exit_code=int(summary.get("status") == "failed"))
        except TimeoutError:
            logger.warning(
                "wandb could not send the last steps. A resume sends them, and so does: wandb sync --include-online %s",
                files,
            )
            return
        self._not_closed.unlink(missing_ok=True)
        for file in [] if self._is_offline else self._offline_files:  # their steps are sent: `wandb sync` may skip them
            file.with_suffix(".wandb.synced").touch()


def _lines_before(metrics: Path, step: int) -> Iterator[dict[str, Any]]:
    return takewhile(lambda line: line["step"] < step, read_lines(metrics) if metrics.is_file() else ())


def _start_of_last_minute(lines: Iterator[dict[str, Any]]) -> int:
    """The first step that a killed wandb may not have flushed. Slurm's SIGTERM ends it a step before the run stops."""
    step, seconds = 0, 0.0
    for step, step_time in reversed([(line["step"], line.get("step_time", 0)) for line in lines]):
        if seconds > _UNFLUSHED_SECONDS:
            return step
        seconds += step_time
    return step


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
        from wandb.env import disable_git

        return wandb.init(
            id=run_id,
            dir=folder.path,
            project=recipe.log.project or os.environ.get("WANDB_PROJECT") or "distrain",
            name=recipe.log.name or os.environ.get("WANDB_NAME") or folder.path.name,
            config=redact_all(shareable_form(recipe)),
            allow_val_change=True,  # the layout may differ at a resume
            mode="offline" if offline else None,
            resume="allow",  # offline too: `wandb sync` then appends each start to the one before
            reinit="create_new",  # leaves a run of the caller's own alone
            settings=wandb.Settings(
                console="off",
                silent=True,
                use_dot_wandb=False,
                init_timeout=_START_SECONDS,
                finish_timeout=_FINISH_SECONDS,
                finish_timeout_raises=True,
                # The metadata holds the command line, and saved code the recipe file's git diff.
                x_disable_meta=any(re.match(r"-*slurm[.=]", word) or redact(word) != word for word in sys.argv),
                save_code=False if recipe.slurm.setup or recipe.slurm.args else None,
                **({} if disable_git() else git.wandb_settings()),
            ),
        )
