"""The trainer: starts or resumes a run, then logs, evaluates and saves it."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from distrain.checkpoint import store
from distrain.checkpoint.format import Progress
from distrain.checkpoint.identity import Identity
from distrain.checkpoint.writer import CheckpointWriter
from distrain.data import store_datasets
from distrain.errors import RunError, UserError
from distrain.recipe import Recipe
from distrain.recipe.classes import UserFunction
from distrain.results.metadata import ModelMetadata
from distrain.runtime import console, failures, hardware, restarts
from distrain.runtime.files import unused_name
from distrain.runtime.run_folder import RunFolder, rewind
from distrain.runtime.secrets import redact
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World, join
from distrain.training import best, inputs, resume, setup, summary
from distrain.training.branching import check_branch
from distrain.training.callback_runner import CallbackRunner
from distrain.training.final import best_step, write_final
from distrain.training.intervals import checkpoint_is_due
from distrain.training.live_generation import LiveGenerator
from distrain.training.loop import training_steps
from distrain.training.ownership import Ownership, names_run, remove_partial_files
from distrain.training.reference import ReferencePass, reference_pass_of
from distrain.training.reporting import Reporter, restored_line, step_line, stored_line
from distrain.training.rescue import Rescue
from distrain.training.resume import ResumePoint, find_resume_point
from distrain.training.setup.preparing import REFERENCE_MODEL
from distrain.training.sources import CorpusSource
from distrain.training.step_hooks import StepHooks
from distrain.training.train_module import StepReport

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10
SECONDS_TO_END_AN_EVALUATION = 5  # after a signal; a longer one is left to the resume
_SECONDS_FOR_A_LAST_SAVE = 20


def train(recipe: Recipe, *, overwrite: bool = False, raises_interrupt: bool = True) -> dict[str, Any]:
    """Returns what `status.json` then holds. Without `raises_interrupt`, Ctrl-C is a stop like any other."""
    try:
        world = join(recipe.layout.timeout_minutes)
        console.log_to(sys.stdout, silent=world.rank > 0)
        stop = StopRequest(world.size)
        status = train_on(world, recipe, overwrite=overwrite, stop=stop)
        if raises_interrupt and any(world.gather(stop.is_interrupt)):
            raise KeyboardInterrupt
        return status
    except Exception as error:
        known = failures.explained(error)
        if known is error:
            raise
        raise known from error


def train_on(
    world: World, recipe: Recipe, *, overwrite: bool = False, stop: StopRequest | None = None
) -> dict[str, Any]:
    folder = RunFolder(recipe.output_dir)
    try:
        world.on_rank0(folder.lock)
        _train_in(folder, store_datasets(recipe), world, overwrite, stop or StopRequest(world.size))
        return world.on_rank0(folder.status)
    finally:
        folder.unlock()


def _train_in(folder: RunFolder, recipe: Recipe, world: World, overwrite: bool, stop: StopRequest) -> None:
    world.on_rank0(lambda: remove_partial_files(folder))
    if overwrite and world.on_rank0(lambda: restarts.is_restart_of(folder.status().get("jobs", {}))):
        log.info("This job has been restarted, so it resumes its own run; --overwrite was for its first start.")
        overwrite = False
    if overwrite:
        inputs.refuse_overwriting_inputs(recipe, folder)
    run_id = world.on_rank0(lambda: Ownership(folder, recipe).claim(overwrite=overwrite))
    start = find_resume_point(recipe, folder, world, overwrite=overwrite)
    recipe = start.recipe
    if not start.is_finished or start.moves(recipe):
        job = setup.prepare(recipe, world, checkpoint=start.checkpoint, is_branch=start.is_branch)
        identity = resume.identity_of(job, start, run_id, folder, world)
    if start.is_finished:
        log.info(
            "The run in %s is already finished; its result is %s. --overwrite starts it again.",
            folder.path,
            folder.final,
        )
        return
    inputs.check_base_model(job, folder, overwrite=overwrite, is_resume=bool(start.checkpoint and not start.is_branch))
    if start.is_branch:
        check_branch(job, start.progress)
    with stop:  # until here a signal ends the process, and nothing is lost
        Trainer(recipe, job, world, folder, start, identity, stop, overwrite=overwrite).fit()


class _StoppedInEvaluation(Exception):
    """All ranks raise it together, with the name of the signal."""


class Trainer:
    """One start of a run on one rank. Creating it builds the engine; `fit` trains until the end or a stop."""

    def __init__(
        self,
        recipe: Recipe,
        job: setup.Job,
        world: World,
        folder: RunFolder,
        start: ResumePoint,
        identity: Identity,
        stop: StopRequest,
        *,
        overwrite: bool,
    ) -> None:
        """`identity` is what each checkpoint's manifest says of the run."""
        self.job, self.recipe, self.world, self.folder = job, recipe, world, folder
        self.run_id, self.progress, self.stop = identity.run_id, start.progress, stop
        self.saved_step = self.progress.step if start.checkpoint and not start.is_branch else None
        self._evaluates_first = recipe.train.eval_at_start and self.saved_step is None
        self._unobserved = None if start.is_branch else self.progress.unobserved
        self.progress.unobserved = None
        functions = [UserFunction(each, "callbacks") for each in recipe.callbacks]
        reference = reference_pass_of(job, world, folder, start, stop)
        if reference and reference.fingerprint:
            identity.fingerprints[REFERENCE_MODEL] = reference.fingerprint
        metadata = ModelMetadata(
            job.spec,
            job.lazy_model,
            job.corpus,
            job.machine.precision,
            job.checkpoint,
            is_branch=start.is_branch,
            adapter_only=recipe.checkpoint.adapter_only,
        )
        self.writer = CheckpointWriter(folder, job.recipe.checkpoint, world, identity, metadata.write)
        notes = world.on_rank0(metadata.rehearse)
        generator = LiveGenerator(job, metadata)
        try:
            plan = setup.plan(job, world)
            if reference:
                reference.before_building()
            self.module = setup.build(job, plan, world)
            best.check_metric(job, self.module.objective)
            facts = self._announce(plan, start, notes)
            if reference:
                reference.give_to(self.module)
        except Exception as error:
            if not isinstance(error, UserError):
                folder.mark_failed(_reason(error))
            raise
        self._has_room_for_copy = plan.host.has_room_for_copy
        self.reporter: Reporter | None = None
        self._stopped_early_by = reference.stopped_by if reference else None  # a signal during the reference pass
        world.on_rank0(lambda: self._open_folder(start, identity, facts, overwrite, reference))
        callbacks = CallbackRunner(functions, self.module.engine, generator)
        self.hooks = StepHooks(
            job, self.module, callbacks, generator, self.progress, self.reporter, self._check_for_signal
        )
        self.rescue = Rescue(world, lambda progress: self._save(progress, background=False))

    def _announce(self, plan: setup.Plan, start: ResumePoint, notes: list[str]) -> dict[str, Any]:
        facts = summary.setup_of(self.job, plan, self.module.engine, notes)
        for line in summary.opening_lines(self.job, plan, facts):
            log.info(line)
        for warning in summary.warnings(self.job):
            log.warning(warning)
        if start.checkpoint:
            log.info("%s %s", "branching from" if start.is_branch else "resuming from", start.checkpoint.path)
        return facts

    def _open_folder(
        self,
        start: ResumePoint,
        identity: Identity,
        facts: dict[str, Any],
        overwrite: bool,
        reference: ReferencePass | None,
    ) -> None:
        """Nothing is removed or written until now, when all the input has proved good."""
        folder, ownership = self.folder, Ownership(self.folder, self.recipe)
        ownership.claim(overwrite=overwrite)  # again, as the start may have taken long
        if overwrite:
            ownership.clear()
        resume.begin(folder, start, identity)
        step = self.progress.step - bool(self._unobserved)  # the last one whose lines are whole
        kept = step - (self.saved_step is None)  # a first start does its evaluation of that step again
        status = {"status": "running", "step": step, "steps": self.job.length.steps, "run_id": self.run_id}
        status |= {"setup": facts} | ({"jobs": jobs} if (jobs := restarts.job_attempts()) else {})
        status["recipe"] = ownership.write_recipe(status)
        if folder.samples_file in ownership.own_side_files():
            rewind(folder.samples_file, kept)
        self.reporter = Reporter(self.recipe, folder, status, kept)
        self.reporter.note_best(self.progress.best)
        if reference:
            reference.save(folder.reference_file, self.run_id)

    def fit(self) -> None:
        try:
            stopped_by = self._stopped_early_by or self._train_and_save()
            if stopped_by:
                fix = "The same command" if stopped_by.startswith("SIG") else "With that key raised or null, the run"
                log.info("Stopped by %s after step %d. %s goes on from there.", stopped_by, self.progress.step, fix)
            else:
                self.world.on_rank0(self._finish)
        except BaseException as error:
            self.folder.mark_failed(_reason(error))
            with suppress(Exception):
                self.writer.wait(seconds=_SECONDS_FOR_A_LAST_SAVE)  # a save that is under way may still finish
            if self.reporter:
                self.reporter.close_as_failed(_reason(error))
            raise
        if self.reporter:
            ending = {"stopped_by": stopped_by} if stopped_by else {"finished_by": self.progress.finished_by}
            self.reporter.close(
                status="stopped" if stopped_by else "finished", **{k: v for k, v in ending.items() if v}
            )

    def _train_and_save(self) -> str | None:
        """Returns what stopped the run before its end, if anything."""
        try:
            with self.rescue:
                stopped_by = self._train()
        except _StoppedInEvaluation as stopped:
            if self.rescue.progress:
                self._save(self.rescue.progress, background=False)
            return str(stopped)
        self._save(self.progress, background=False)
        return stopped_by

    def _train(self) -> str | None:
        job, progress, stop_at_step = self.job, self.progress, self.recipe.train.stop_at_step
        if self._evaluates_first and self.hooks.after_step(None):
            self._save(progress, background=False)
        if self._unobserved:
            self._observe(restored_line(self._unobserved))
        if self._has_steps_left and progress.step >= (stop_at_step or job.length.steps):
            return "train.stop_at_step"
        peak_flops = hardware.peak_flops(self.world.device, job.machine.precision)
        self._saved_at = ended = time.perf_counter()
        for report in self._reports():
            signal_number, minutes_are_up, save_failed, peak_memory = self._agree()
            now = time.perf_counter()
            line = step_line(report, now - ended, peak_memory, peak_flops and peak_flops * self.world.size)
            ended = now
            self._fail_if_need_be(line, save_failed)
            is_last = signal_number or report.step in (stop_at_step, job.length.steps)
            if is_last or minutes_are_up or checkpoint_is_due(job, progress):
                self._save(self._before_observing(line), background=self._has_room_for_copy and not is_last)
            self._observe(line)
            if is_last and self._has_steps_left:
                return signal.Signals(signal_number).name if signal_number else "train.stop_at_step"
        return None

    def _before_observing(self, line: dict[str, Any]) -> Progress:
        """A resume from this progress first logs the step's line, evaluates, and runs the callbacks."""
        return replace(self.progress, unobserved=stored_line(line))

    def _observe(self, line: dict[str, Any]) -> None:
        """Runs the hooks of a step, which is saved if they fail. What they decide goes into its checkpoint."""
        is_saved = self.saved_step == self.progress.step
        with self.rescue.covering(self._before_observing(line)):
            wants_save = self.hooks.after_step(line)
            if not (is_saved or wants_save or self.progress.finished_by):
                return
            self.world.exchange([0])  # if they have failed on any rank, the others must get no further
        if is_saved:
            self.writer.amend(self.progress)
        self._save(self.progress, background=self._has_room_for_copy and self._has_steps_left)

    def _check_for_signal(self) -> None:
        number = self.stop.signal_number if self.stop.seconds_waiting >= SECONDS_TO_END_AN_EVALUATION else 0
        if number := self.world.exchange([number]).max():
            raise _StoppedInEvaluation(signal.Signals(number).name)

    @property
    def _has_steps_left(self) -> bool:
        return self.progress.step < self.job.length.steps and not self.progress.finished_by

    def _reports(self) -> Iterator[StepReport]:
        steps = training_steps(self.module, CorpusSource(self.job), self.job.schedule, self.progress)
        while self._has_steps_left:
            with self._profiled(self.progress.step + 1):
                report = next(steps)
            yield report

    @contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step != self.recipe.log.profile or self.world.rank > 0:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            profile.add_metadata("distrain_run_id", self.run_id)
            yield
        trace = unused_name(self.folder.trace_file(step), lambda path: names_run(path, self.run_id))
        try:
            profile.export_chrome_trace(str(trace))
            log.info("wrote the profiler's trace to %s", trace)
        except (OSError, RuntimeError) as error:  # it must not cost the step
            log.warning("The profiler's trace could not be written to %s: %s", trace, error)

    def _agree(self) -> list[int]:
        """Shares a signal, the checkpoint timer, a failed save and the peak memory, so that all ranks act alike."""
        minutes = self.recipe.checkpoint.every_minutes
        minutes_are_up = bool(minutes and time.perf_counter() - self._saved_at >= 60 * minutes)
        own = [self.stop.signal_number, minutes_are_up, self.writer.failed, hardware.peak_memory(self.world.device)]
        return self.world.exchange(own).max(0).tolist()

    def _fail_if_need_be(self, line: dict[str, Any], save_failed: int) -> None:
        """After a failed save, or a streak of skipped steps."""
        progress = self.progress
        all_were_skipped = progress.step == self.job.length.steps and not progress.updates
        if save_failed:
            self.writer.wait()
        if progress.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW or all_were_skipped:
            if self.reporter:
                self.reporter.step(line)
            raise RunError(
                f"{progress.skipped_in_a_row} steps in a row were skipped because their loss or gradient was "
                "non-finite. Lower optim.lr, or set train.precision to bf16 or fp32. To branch off an earlier step "
                "with that change, choose a new output_dir and set "
                f"checkpoint.resume_from={self.folder.checkpoints}/step-N."
            )

    def _save(self, progress: Progress, *, background: bool) -> None:
        if self.saved_step != progress.step:
            self.writer.save(self.module.engine.state_to_save(), progress, background=background)
            self.saved_step, self._saved_at = progress.step, time.perf_counter()
        if not background:
            self.writer.wait()
        if self.reporter:
            self.reporter.note_best(progress.best)

    def _finish(self) -> None:
        folder, progress = self.folder, self.progress
        store.prune(folder, self.recipe.checkpoint, progress)  # a kill may have cut the last one short
        if progress.finished_by:
            log.info("%s ended the run after step %d.", progress.finished_by, progress.step)
        chosen = best_step(folder, progress, self.recipe.train.best)
        step = progress.step if chosen is None else chosen
        write_final(folder, step, self.job.spec, self.run_id, adapter_only=self.recipe.checkpoint.adapter_only)
        log.info("Finished. The result is in %s", folder.final)


def _reason(error: BaseException) -> str:
    return redact(failures.one_line(failures.explained(error)))
