"""A run's `output_dir`. This is the only place that knows the names of its files."""

import json
import math
import re
import shutil
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from distrain.errors import RunError, UserError
from distrain.runtime.files import read_json, remove_atomically, write_atomically, write_json

_LOCK_WAIT_SECONDS = 3  # for the ranks of a run that was just killed to be gone


class RunFolder:
    """The files of one run: their names, the lock, the status and the metrics.

    Only rank 0 writes, except in `mark_failed`.
    """

    def __init__(self, output_dir: str | PathLike[str]) -> None:
        self.path = Path(output_dir).expanduser()
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self.recipe_file, self.status_file = self.path / "recipe.json", self.path / "status.json"
        self.metrics_file, self.lock_file = self.path / "metrics.jsonl", self.path / ".lock"
        self.wandb, self.tensorboard, self.slurm = (self.path / name for name in ("wandb", "tensorboard", "slurm"))
        self._lock = FileLock(self.lock_file)
        self._is_new = False

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def trace_file(self, step: int) -> Path:
        return self.path / f"trace-step-{step}.json"

    def saved_steps(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        found = [path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(self.saved_steps().values()), None)

    @property
    def is_run(self) -> bool:
        return self.status_file.is_file()

    def claim(self) -> None:
        """The lock is the operating system's, so it ends with its holder, however that ends."""
        self._is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another output_dir.") from error
        foreign = [path.name for path in (self.final, self.checkpoints, self.metrics_file) if path.exists()]
        if foreign and not self.status_file.exists() and not self.recipe_file.exists():
            raise UserError(f"{self.path} holds {foreign[0]}, which no distrain run wrote. Choose another output_dir.")

    def release(self) -> None:
        if not self._lock.is_locked:
            return
        unused = self._is_new and list(self.path.iterdir()) == [self.lock_file]
        self._lock.release()
        if unused:
            shutil.rmtree(self.path, ignore_errors=True)

    def clear(self) -> None:
        """Remove what a run wrote, and nothing else."""
        for checkpoint in [*self.saved_steps().values(), *self.checkpoints.glob("damaged-step-*")]:
            remove_atomically(checkpoint)
        if self.final.is_dir():
            remove_atomically(self.final)
        written = ("wandb/*run-*", "tensorboard/events.out.tfevents.*", "trace-step-*.json", "metrics.jsonl")
        for entry in [entry for pattern in written for entry in self.path.glob(pattern)]:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self.status_file.unlink(missing_ok=True)

    def status(self) -> dict[str, Any]:
        try:
            return read_json(self.status_file)
        except (OSError, ValueError):
            return {}

    def write_status(self, status: dict[str, Any]) -> None:
        write_json(self.status_file, _as_json(status))

    def mark_failed(self, reason: str) -> None:
        """The first reason stands: the other ranks then fail only because their peer is gone."""
        status = self.status()
        if status.get("status") not in ("failed", "finished"):
            with suppress(OSError):
                self.write_status({"step": 0} | status | {"status": "failed", "error": reason})

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Drops the lines after `step`, which will be done again, and returns the rest."""
        lines = []
        if self.metrics_file.exists():
            for text in self.metrics_file.read_bytes().splitlines():
                with suppress(ValueError):  # a kill may have cut the last line short
                    lines.append(json.loads(text))
        kept = [line for line in lines if line["step"] <= step]
        write_atomically(self.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))
        return kept

    def append_metrics(self, line: dict[str, Any]) -> dict[str, Any]:
        """Returns the line as it was written."""
        line = _as_json(line)
        try:
            with self.metrics_file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise RunError(f"Could not write {self.metrics_file}: {error}. The checkpoints are whole.") from error
        return line


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
