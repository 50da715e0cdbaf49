"""What follows a step: its evaluation, samples and callbacks, and the choice of the best checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrain.checkpoint.format import Progress
from distrain.training import best
from distrain.training.callback_runner import CallbackRunner
from distrain.training.evaluation import Evaluation
from distrain.training.intervals import evaluation_is_due
from distrain.training.reporting import Reporter
from distrain.training.setup import Job


@dataclass(frozen=True)
class StepHooks:
    """Observes the run between steps, and records in `progress` whether it is to finish. It changes no weight."""

    evaluation: Evaluation
    callbacks: CallbackRunner
    progress: Progress
    reporter: Reporter | None  # only rank 0 has one
    check_for_signal: Callable[[], None]  # raises to leave a long evaluation

    @property
    def job(self) -> Job:
        return self.evaluation.job

    def after_step(self, line: dict[str, Any] | None) -> bool:
        """`line` is the step's for metrics.jsonl; None before the first. Returns whether to save a checkpoint."""
        step, progress = self.progress.step, self.progress
        is_due = not line or evaluation_is_due(self.job, progress)
        if (rollouts := (line or {}).pop("rollouts", None)) and self.reporter:
            self.reporter.rollouts(step, rollouts)
        lines = [line] if line else []  # callbacks' numbers go into the last
        try:
            evaluation = self._evaluate(lines) if is_due else {}
            numbers, requests = self.callbacks.run({"step": step} | (line or {}) | evaluation)
            if numbers:
                lines[:] = lines or [{"step": step}]
                lines[-1].update(numbers)
        finally:
            self._report(lines)
        if "stop" in requests and not is_due:
            evaluation = self._evaluate(lines)
            self._report(lines)
        if "stop" in requests:
            progress.finished_by = "a callback"
        return self._is_best(evaluation | numbers, has_numbers=bool(numbers), is_due=is_due) or "save" in requests

    def evaluate_the_last_step(self) -> None:
        """For a run that the user's loop ends. No callback follows, as after a callback's own `stop`."""
        lines: list[dict[str, Any]] = []
        evaluation = self._evaluate(lines)
        self._report(lines)
        self._is_best(evaluation, has_numbers=False, is_due=False)

    def _evaluate(self, lines: list[dict[str, Any]]) -> dict[str, Any]:
        """Evaluates, and adds that line to `lines`. Pending lines are written first, because evaluation can be slow."""
        step, generator, evaluation = self.progress.step, self.evaluation.generator, {}
        if self.job.is_evaluated:
            self._report(lines)
            evaluation = {"step": step, **self.evaluation.of_the_recipe(step, self.check_for_signal)}
            lines.append(evaluation)
        if samples := generator.samples:
            answers = generator.answer(self.evaluation.module.engine, samples, self.job.recipe.log.sample_tokens)
            if self.reporter:
                self.reporter.samples(step, [prompt.text for prompt in samples], answers)
        return evaluation

    def _report(self, lines: list[dict[str, Any]]) -> None:
        while lines and (line := lines.pop(0)):
            if self.reporter:
                self.reporter.step(line) if "loss" in line else self.reporter.evaluation(line)

    def _is_best(self, values: dict[str, Any], *, has_numbers: bool, is_due: bool) -> bool:
        train, progress = self.job.recipe.train, self.progress
        if train.best and train.best.metric in values:
            return best.note_value(train.best, progress, values[train.best.metric])
        # Callbacks may score at steps of their own, unless they have just answered an evaluation that the user set.
        has_answered = has_numbers and train.eval_every
        may_come_later = self.callbacks.functions and not has_answered and progress.step < self.job.length.steps
        if train.best and is_due and progress.step and not progress.best and not may_come_later:
            raise best.unknown_metric(train.best, values)
        return False
