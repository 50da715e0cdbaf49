"""Tells of a run as it goes: `metrics.jsonl`, `status.json`, the console and the trackers. Only rank 0 has one."""

import logging
import sys
import time
import uuid
from typing import Any

from tqdm import tqdm

from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.run_folder import RunFolder
from distrain.trackers import open_trackers
from distrain.training.loop import StepReport

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATUS_WRITES = 2


def step_line(report: StepReport, seconds: float, peak_memory: int, peak_flops: float | None) -> dict[str, Any]:
    """`peak_flops` is that of all ranks together."""
    share, totals = report.share, report.totals
    line: dict[str, Any] = {
        "step": report.step,
        "loss": totals.cross_entropy / max(share.targets, 1),
        "grad_norm": report.grad_norm,
        "lr": report.lr,
        "skipped": report.skipped,
        "tokens": share.tokens,
        "step_time": seconds,
        "tokens_per_s": share.tokens / seconds,
        "peak_memory_gib": peak_memory / hardware.GIB,
    }
    if peak_flops:
        line["mfu"] = share.flops / seconds / peak_flops
    if totals.expert_counts:
        load = [counts * len(counts) / counts.double().sum() for counts in totals.expert_counts]
        line["balance_loss"] = totals.balance / share.tokens
        line["expert_load_max"] = max(layer.max().item() for layer in load)
        line["expert_load"] = load
    return line


class Reporter:
    def __init__(self, recipe: Recipe, folder: RunFolder, setup: dict[str, Any], step: int, steps: int) -> None:
        self.folder, self.every, self.first_step, self.steps = folder, recipe.log.every, step + 1, steps
        run_id = folder.status().get("run_id") or uuid.uuid4().hex[:12]
        self.status = {"status": "running", "step": step, "steps": steps, "run_id": run_id, "setup": setup}
        self._write_status()
        for line in folder.rewind_metrics(step):
            self._note_figures(line)
        self.trackers = open_trackers(recipe, run_id, self.first_step)
        setup["trackers"] = self.trackers.names
        self.bar = tqdm(
            total=steps, initial=step, unit="step", file=sys.stderr, dynamic_ncols=True, disable=None, leave=False
        )
        self._started = time.monotonic()

    def step(self, line: dict[str, Any]) -> None:
        step = line["step"]
        is_periodic = step % self.every == 0 or step in (1, self.steps)
        load = line.pop("expert_load", None)
        if load and is_periodic:  # on every line it would be most of the file
            line["expert_load"] = [layer.round(decimals=3).tolist() for layer in load]
        self._record(line)
        self.status["step"] = step
        self.bar.set_postfix_str(f"loss {line['loss']:.4f}", refresh=False)
        self.bar.update()
        if line["skipped"]:
            log.warning("Step %d is skipped: its loss or gradient is non-finite. No weight has changed.", step)
        elif is_periodic or step == self.first_step:
            log.info(self._words(line))
        if time.monotonic() > self._status_written + _SECONDS_BETWEEN_STATUS_WRITES:
            self._write_status()

    def evaluation(self, line: dict[str, Any]) -> None:
        self._record(line)
        log.info("step %d  %s", line["step"], evaluation_words(line))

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
        written = self.folder.append_metrics(line)
        self._note_figures(written)
        self.trackers.log(written)

    def _note_figures(self, line: dict[str, Any]) -> None:
        closing = ("loss", "eval_loss", "perplexity", "tokens_per_s", "peak_memory_gib", "expert_load_max")
        self.status |= {key: value for key, value in line.items() if key.partition("/")[0] in closing}

    def _write_status(self) -> None:
        self.folder.write_status(self.status)
        self._status_written = time.monotonic()

    def _words(self, line: dict[str, Any]) -> str:
        step = line["step"]
        left = (time.monotonic() - self._started) / (step - self.first_step + 1) * (self.steps - step)
        words = (
            f"step {step}/{self.steps}  loss {line['loss']:.4f}  grad_norm {line['grad_norm']:.3g}  lr {line['lr']:.2e}"
        )
        words += f"  {line['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in line:
            words += f"  mfu {line['mfu']:.0%}"
        if "balance_loss" in line:
            words += f"  balance_loss {line['balance_loss']:.3f}  expert_load_max {line['expert_load_max']:.2f}"
        return f"{words}  ETA {tqdm.format_interval(left)}"


def evaluation_words(line: dict[str, Any]) -> str:
    by_source = "".join(f"  {key} {value:.4f}" for key, value in line.items() if key.startswith("eval_loss/"))
    loss = f"eval_loss {line['eval_loss']:.4f}  perplexity {line['perplexity']:.2f}"
    return f"{loss}  eval_tokens {line['eval_tokens']:,}{by_source}"
