"""Reports a run's progress: `metrics.jsonl`, `status.json`, the console and the trackers."""

import logging
import math
import sys
import time
from typing import Any

import numpy as np
from tqdm import tqdm

from distrain.objectives.base import STEP_FIELDS
from distrain.recipe import Recipe
from distrain.recipe.metric_names import is_of_a_layer
from distrain.runtime import hardware
from distrain.runtime.run_folder import RunFolder, append, rewind
from distrain.trackers import open_trackers
from distrain.training.train_module import StepReport

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATUS_WRITES = 2
_IN_STATUS = ("loss", "tokens_per_s", "peak_memory_gib")
# What status.json says of the run itself. No metric of the user's takes the place of these.
_OF_THE_RUN = {"status", "steps", "run_id", "setup", "jobs", "origin", "recipe", "best"}
_OF_THE_RUN |= {"error", "stopped_by", "finished_by"}


def step_line(
    report: StepReport, seconds: float, peak_memory: int, peak_flops: float | None, *, is_periodic: bool
) -> dict[str, Any]:
    """`peak_flops` is that of all ranks together. Only a periodic line has the experts' load, which is large."""
    line: dict[str, Any] = {
        "step": report.step,
        "loss": report.metrics["loss"],
        "grad_norm": report.grad_norm,
        "lr": report.lr,
        "skipped": report.skipped,
        "tokens": report.tokens,
        "total_tokens": report.total_tokens,
        "flops": report.flops,
        "step_time": seconds,
        "tokens_per_s": report.tokens / seconds,
        "peak_memory_gib": peak_memory / hardware.GIB,
    }
    if peak_flops:
        line["mfu"] = report.flops / seconds / peak_flops
    if report.skipped_because:
        line["skipped_because"] = report.skipped_because
    line |= report.metrics
    if (load := line.pop("expert_load", None)) and is_periodic:
        line["expert_load"] = [np.asarray(layer).round(3).tolist() for layer in load]
    return line


def stored_line(line: dict[str, Any]) -> dict[str, Any]:
    """A step's line as JSON values, for its checkpoint."""
    return {key: None if _is_not_finite(value) else value for key, value in line.items()}


def restored_line(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: math.nan if value is None else value for key, value in stored.items()}


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Reporter:
    """Writes each step and evaluation to the run folder, the console and the trackers. Only rank 0 has one."""

    def __init__(self, recipe: Recipe, folder: RunFolder, status: dict[str, Any], kept: int) -> None:
        """It starts after the step of `status`, and keeps the lines up to step `kept`."""
        self.status, step, steps = status, status["step"], status["steps"]
        self.folder, self.settings, self.first_step, self.steps = folder, recipe.log, step + 1, steps
        self._write_status()
        for line in rewind(folder.metrics_file, kept):
            self._note_figures(line)
        self.trackers = open_trackers(recipe, status["run_id"], kept + 1)
        status["setup"]["trackers"] = self.trackers.names
        self.bar = tqdm(
            total=steps, initial=step, unit="step", file=sys.stderr, dynamic_ncols=True, disable=None, leave=False
        )
        self._started = time.monotonic()

    def step(self, line: dict[str, Any]) -> None:
        step = line["step"]
        is_periodic = self.settings.logs(step, self.steps)
        if self.steps and step > self.steps:  # the user's loop has gone past the recipe's end
            self.steps = self.status["steps"] = self.bar.total = None
        self._record(line)
        self.status["step"] = step
        self.bar.set_postfix_str(f"loss {line['loss']:.4f}", refresh=False)
        self.bar.update()
        if line["skipped"]:
            _announce_skip(line)
        elif is_periodic or step == self.first_step:
            log.info(self._words(line))
        if time.monotonic() > self._status_written + _SECONDS_BETWEEN_STATUS_WRITES:
            self._write_status()

    def evaluation(self, line: dict[str, Any]) -> None:
        self._record(line)
        log.info("step %d  %s", line["step"], evaluation_words(line))
        if line["step"] < self.first_step:  # the estimate of the time left is from the steps
            self._started = time.monotonic()

    def samples(self, step: int, prompts: list[str], answers: list[str]) -> None:
        for prompt, generated in zip(prompts, answers, strict=True):
            append(self.folder.samples_file, {"step": step, "prompt": prompt, "generated": generated})
            log.info("sample  %s\n     -> %s", _for_the_console(prompt), _for_the_console(generated))
        self.trackers.log_samples(step, list(zip(prompts, answers, strict=True)))

    def rollouts(self, step: int, groups: list[dict[str, Any]]) -> None:
        for group in groups:
            append(self.folder.rollouts_file, {"step": step} | group)
        self.trackers.log_rollouts(step, groups)

    def note_best(self, best: dict[str, Any] | None) -> None:
        if best != self.status.get("best"):
            self.status["best"] = best
            self._write_status()

    def close(self, **ending: Any) -> None:
        self.bar.close()
        self.status |= ending
        self._write_status()
        self.trackers.close(self.status)

    def close_as_failed(self, reason: str) -> None:
        """It leaves status.json to the rank that failed first."""
        self.bar.close()
        self.trackers.close(self.status | {"status": "failed", "error": reason})

    def _record(self, line: dict[str, Any]) -> None:
        written = append(self.folder.metrics_file, line)
        self._note_figures(written)
        self.trackers.log(written)

    def _note_figures(self, line: dict[str, Any]) -> None:
        figures = (key for key, value in line.items() if key in _IN_STATUS or _is_extra_metric(key, value))
        self.status |= {key: line[key] for key in figures if key not in _OF_THE_RUN}

    def _write_status(self) -> None:
        self.folder.write_status(self.status)
        self._status_written = time.monotonic()

    def _words(self, line: dict[str, Any]) -> str:
        step = line["step"]
        words = f"step {step}/{self.steps}" if self.steps else f"step {step}"
        words += f"  loss {line['loss']:.4f}  grad_norm {line['grad_norm']:.3g}  lr {line['lr']:.2e}"
        words += f"  {line['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in line:
            words += f"  mfu {line['mfu']:.0%}"
        words += "".join(f"  {key} {value:.3f}" for key, value in line.items() if _is_extra_metric(key, value))
        if not self.steps:
            return words
        left = (time.monotonic() - self._started) / (step - self.first_step + 1) * (self.steps - step)
        return f"{words}  ETA {tqdm.format_interval(left)}"


def _announce_skip(line: dict[str, Any]) -> None:
    cause, level = "its loss or gradient is non-finite", logging.WARNING
    if line.get("skipped_because") == "spike":
        cause = f"its loss of {line['loss']:.4g} or its gradient norm of {line['grad_norm']:.3g} is a spike"
    elif line.get("skipped_because") == "train.skip_steps":
        cause, level = "train.skip_steps names it", logging.INFO
    log.log(level, "Step %d is skipped: %s. Its rows are not learned.", line["step"], cause)


def _for_the_console(text: str) -> str:
    """On one line, and without control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _is_extra_metric(key: str, value: Any) -> bool:
    """One of the objective's single numbers, other than `loss`. Those of each layer or source would fill the line."""
    is_a_part = is_of_a_layer(key) or key.startswith("loss/")
    return key not in STEP_FIELDS and not isinstance(value, list | str) and not is_a_part


def evaluation_words(line: dict[str, Any]) -> str:
    def number(key: str, value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}" if key == "perplexity" else f"{value:.4f}"

    return "  ".join(f"{key} {number(key, value)}" for key, value in line.items() if key != "step")
