"""What follows a step: its evaluation, samples and callbacks, and the choice of the best checkpoint."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from distrain.checkpoint.format import Progress
from distrain.engines.base import Engine
from distrain.training import best
from distrain.training.batch_loader import BatchLoader
from distrain.training.callbacks import Callbacks
from distrain.training.intervals import evaluation_is_due
from distrain.training.live_generation import LiveGenerator
from distrain.training.loop import evaluate
from distrain.training.reporting import Reporter
from distrain.training.setup import Job


@dataclass
class Steering:
    """Observes the run between steps, and records in `progress` whether it is to finish. It changes no weight."""

    job: Job
    engine: Engine
    loader: BatchLoader
    callbacks: Callbacks
    generator: LiveGenerator
    progress: Progress
    reporter: Reporter | None = None  # only rank 0 has one

    def check_best_metric(self) -> None:
        """At the start, where no callback or function of the user's could bring it."""
        settings, sets = self.job.recipe.train.best, self.job.corpus.eval
        if settings and not self.callbacks.functions and not (sets and self.job.recipe.objective.kind == "own"):
            ones: dict[str, float] = defaultdict(lambda: 1)
            names = [*self.engine.objective.eval_metrics(ones, ones), *(f"eval_loss/{s.name}" for s in sets if s.name)]
            if not sets or settings.metric not in names:
                raise best.unknown_metric(settings, names if sets else [])
        if settings:
            best.require_mode(settings)

    def after_step(self, line: dict[str, Any] | None) -> bool:
        """`line` is the step's for metrics.jsonl; None before the first. Returns whether to save a checkpoint."""
        step, progress = self.progress.step, self.progress
        is_due = not line or evaluation_is_due(self.job, progress)
        lines = [line] if line else []  # callbacks' numbers go into the last
        try:
            evaluation = self._evaluation(lines) if is_due else {}
            numbers, requests = self._run_callbacks({"step": step} | (line or {}) | evaluation)
            if numbers:
                lines[-1:] = [(lines[-1] if lines else {"step": step}) | numbers]
        finally:
            self._report(lines)
        if "stop" in requests and not is_due:
            evaluation = self._evaluation(lines)
            self._report(lines)
        if "stop" in requests:
            progress.finished_by = "a callback"
        return self._is_best(evaluation | numbers, has_numbers=bool(numbers), is_due=is_due) or "save" in requests

    def _evaluation(self, lines: list[dict[str, Any]]) -> dict[str, Any]:
        """Adds its line to `lines`, having reported those that wait there: it may take long."""
        step, sets, samples = self.progress.step, self.job.corpus.eval, self.generator.samples
        if sets:
            self._report(lines)
            lines.append({"step": step, **evaluate(self.engine, self.loader, sets)})
        if samples:
            with self.engine.objective.language_model.as_stock():
                answers = self.generator.answer(self.engine, samples, self.job.recipe.log.sample_tokens)
            if self.reporter:
                self.reporter.samples(step, [prompt.text for prompt in samples], answers)
        return lines[-1] if sets else {}

    def _run_callbacks(self, metrics: dict[str, Any]) -> tuple[dict[str, float], set[str]]:
        if not self.callbacks.functions:
            return {}, set()
        metrics.pop("expert_load", None)
        with self.engine.objective.language_model.as_stock() as model:
            return self.callbacks.run(metrics, model, partial(self.generator.answer, self.engine))

    def _report(self, lines: list[dict[str, Any]]) -> None:
        while lines and (line := lines.pop(0)):
            if self.reporter:
                self.reporter.step(line) if "loss" in line else self.reporter.evaluation(line)

    def _is_best(self, values: dict[str, Any], *, has_numbers: bool, is_due: bool) -> bool:
        settings, progress = self.job.recipe.train.best, self.progress
        if settings and settings.metric in values:
            return best.note_value(settings, progress, values[settings.metric])
        may_come_later = self.callbacks.functions and not has_numbers and progress.step < self.job.length.steps
        if settings and is_due and progress.step and not progress.best and not may_come_later:
            raise best.unknown_metric(settings, values)
        return False
