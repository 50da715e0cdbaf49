"""A run's `output_dir`. This is the only place that knows the names of its files."""

import fcntl
import json
import math
import os
import re
import shutil
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from distrain.errors import RunError, UserError
from distrain.runtime.files import json_object_in, write_atomically, write_json

_LOCK_WAIT_SECONDS = 3  # for the ranks of a run that was just killed to be gone
_STATUS_OF_A_RUN = {"status", "step", "steps", "run_id", "setup"}
_STATUS_OF_A_FAILED_START = {"status", "step", "error"}


class RunFolder:
    """The files of one run: their names, the lock, the status and the metrics.

    Only rank 0 writes, except in `mark_failed`.
    """

    def __init__(self, output_dir: str | PathLike[str]) -> None:
        self.path = Path(output_dir).expanduser()
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self.status_file, self.default_recipe_file = self.path / "status.json", self.path / "recipe.json"
        self.resolved_recipe_file = self.path / "recipe.resolved.json"  # if recipe.json is the user's own
        self.metrics_file, self.lock_file = self.path / "metrics.jsonl", self.path / ".lock"
        self.rollouts_file = self.path / "rollouts.jsonl"
        self.samples_file, self.reference_file = self.path / "samples.jsonl", self.path / "reference.safetensors"
        self.identity_file, self.stacks_file = self.path / ".identity.json", self.path / "stacks.txt"
        self.unfinished_reference_file = self.path / ".unfinished-reference.safetensors"
        self.origin = self.checkpoints / ".origin"  # what a branch began at, until its own first checkpoint
        self.being_mirrored = self.checkpoints / ".being-mirrored"  # links that outlast a pruning
        self.wandb, self.tensorboard, self.slurm = (self.path / name for name in ("wandb", "tensorboard", "slurm"))
        self._lock = FileLock(self.lock_file)
        self._is_new = False

    @property
    def side_files(self) -> list[Path]:
        """The files that only some runs write, and that a resume goes on with."""
        return [self.samples_file, self.rollouts_file, self.reference_file]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def server_weights(self, run_id: str) -> Path:
        return self.path / f"server-weights-{run_id}"

    def trace_file(self, step: int) -> Path:
        return self.path / f"trace-step-{step}.json"

    def saved_steps(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        found = [path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(self.saved_steps().values()), None)

    def result_checkpoint(self) -> Path | None:
        """The one that `final/` is made of, which may be the best; before the run has finished, the newest."""
        status = self.status()
        best = status.get("status") == "finished" and status.get("best")
        return (best and self.saved_steps().get(best["step"])) or self.newest_checkpoint()

    def trace_files(self) -> list[Path]:
        return list(self.path.glob("trace-step-*.json"))

    @property
    def recipe_file(self) -> Path:
        """Where the run saved its recipe."""
        return self.path / Path(self.status().get("recipe", {}).get("file", self.default_recipe_file)).name

    @property
    def is_run(self) -> bool:
        return bool(self.status()) or any(self.checkpoints.glob("step-*/manifest.json"))

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run whose `final/` or checkpoint `path` is."""
        path = path.absolute()
        for run in map(cls, path.parents[:2]):
            if (path == run.final or path.parent == run.checkpoints) and run.is_run:
                return run
        return None

    def lock(self) -> None:
        """The lock is the operating system's, so it ends with its holder, however that ends."""
        self._is_new = not self.path.exists()
        if self.lock_file.is_file() and self.lock_file.stat().st_size:  # locking would empty it
            raise UserError(f"{self.path} holds a .lock file of another program. Choose another output_dir.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another output_dir.") from error
        if os.path.lexists(self.checkpoints) and not self.checkpoints.is_dir():
            raise UserError(f"{self.checkpoints} is a file, or a link to nothing. Mount its disk, or move it away.")

    @property
    def is_in_use(self) -> bool:
        """Whether a process holds the lock. Nothing is written to find out, so the folder may be another user's."""
        try:
            with self.lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def unlock(self) -> None:
        if not self._lock.is_locked:
            return
        unused = self._is_new and list(self.path.iterdir()) == [self.lock_file]
        self._lock.release()
        if unused:
            shutil.rmtree(self.path, ignore_errors=True)

    def status(self) -> dict[str, Any]:
        """Empty if status.json is missing, damaged or another program's."""
        status = json_object_in(self.status_file)
        is_ours = status.keys() >= _STATUS_OF_A_RUN or status.keys() == _STATUS_OF_A_FAILED_START
        return status if is_ours else {}

    def write_status(self, status: dict[str, Any]) -> None:
        write_json(self.status_file, _as_json(status))

    def mark_failed(self, reason: str) -> None:
        """The first reason stands: the other ranks then fail only because their peer is gone."""
        status = self.status()
        if status.get("status") not in ("failed", "finished"):
            with suppress(OSError):
                self.write_status({"step": 0} | status | {"status": "failed", "error": reason})

    def metrics(self, step: int) -> list[dict[str, Any]]:
        """The lines up to `step`."""
        return _lines_up_to(self.metrics_file, step)


def _lines_up_to(log: Path, step: int) -> list[dict[str, Any]]:
    lines = []
    for text in log.read_bytes().splitlines() if log.exists() else ():
        with suppress(ValueError):  # a kill may have cut the last line short
            lines.append(json.loads(text))
    return [line for line in lines if line["step"] <= step]


def rewind(log: Path, step: int) -> list[dict[str, Any]]:
    """Drops the metrics or samples after `step`, which will be done again, and returns the rest."""
    kept = _lines_up_to(log, step)
    write_atomically(log, "".join(map(_as_text, kept)))
    return kept


def append(log: Path, line: dict[str, Any]) -> dict[str, Any]:
    """Returns the line as it was written."""
    line = _as_json(line)
    try:
        with log.open("a", encoding="utf-8") as file:
            file.write(_as_text(line))
    except OSError as error:
        raise RunError(f"Could not write {log}: {error}. The checkpoints are whole.") from error
    return line


def _as_text(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
