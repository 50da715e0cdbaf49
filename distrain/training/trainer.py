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
from distrain.checkpoint.writer import CheckpointWriter
from distrain.data import store_datasets
from distrain.errors import RunError, UserError
from distrain.models import result
from distrain.models.export import export
from distrain.models.metadata import ModelMetadata
from distrain.models.source import locate
from distrain.recipe import Recipe
from distrain.recipe.saved import saved_form, shareable_form
from distrain.runtime import console, failures, hardware
from distrain.runtime.files import is_vacant, set_aside, unused_name, write_json
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World, join
from distrain.training import inputs, setup, summary
from distrain.training.loop import StepReport, evaluate, training_steps
from distrain.training.ownership import Ownership, is_trace_of, recipe_record
from distrain.training.reporting import Reporter, step_line
from distrain.training.resume import ResumePoint, checked_fingerprints, final_damage, find_resume_point

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10
_SECONDS_FOR_A_LAST_SAVE = 20


def train(recipe: Recipe, *, overwrite: bool = False) -> dict[str, Any]:
    """Returns what `status.json` then holds."""
    try:
        world = join(recipe.layout.timeout_minutes)
        console.log_to(sys.stdout, silent=world.rank > 0)
        return train_on(world, recipe, overwrite=overwrite)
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
    if overwrite:
        inputs.refuse_overwriting_inputs(recipe, folder)
    run_id = world.on_rank0(lambda: Ownership(folder).claim(overwrite=overwrite))
    start = find_resume_point(recipe, folder, world, overwrite=overwrite)
    if not start.is_finished or start.moves(recipe):
        job = setup.prepare(recipe, world, checkpoint=start.checkpoint, is_branch=start.is_branch)
        fingerprints = checked_fingerprints(job, start, folder)
    if start.is_finished:
        log.info(
            "The run in %s is already finished; its result is %s. --overwrite starts it again.",
            folder.path,
            folder.final,
        )
        return
    inputs.check_base_model(job, folder, overwrite=overwrite, is_resume=bool(start.checkpoint and not start.is_branch))
    if start.is_branch and start.progress.step >= job.length.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {start.progress.step}, where this run would already be over. "
            "Make it longer."
        )
    identity = {"run_id": run_id, "recipe": shareable_form(recipe), "fingerprints": fingerprints}
    with stop:  # until here a signal ends the process, and nothing is lost
        Trainer(job, world, folder, start, identity, overwrite=overwrite).fit(stop)


class Trainer:
    """One start of a run on one rank. Creating it builds the engine; `fit` trains until the end or a stop."""

    def __init__(
        self,
        job: setup.Job,
        world: World,
        folder: RunFolder,
        start: ResumePoint,
        identity: dict[str, Any],
        *,
        overwrite: bool,
    ) -> None:
        """`identity` is what each checkpoint's manifest says of the run."""
        self.job, self.recipe, self.world, self.folder = job, job.recipe, world, folder
        self.run_id, self.progress = identity["run_id"], start.progress
        if start.is_branch:
            self.progress.skipped_in_a_row = 0
        self.saved_step = None if start.is_branch else self.progress.step
        metadata = ModelMetadata(job.spec, job.lazy_model, job.corpus, job.machine.precision)
        self.writer = CheckpointWriter(folder, job.recipe.checkpoint, world, identity, metadata.write)
        notes = world.on_rank0(metadata.rehearse)
        try:
            plan = setup.plan(job, world)
            self.engine, self.loader = setup.build(job, plan, world)
        except Exception as error:
            if not isinstance(error, UserError):
                folder.mark_failed(_reason(error))
            raise
        self._has_room_for_copy = plan.host.has_room_for_copy
        facts = summary.setup_of(job, plan, self.engine, notes)
        for line in summary.opening_lines(job, plan, facts):
            log.info(line)
        if start.checkpoint:
            log.info("%s %s", "branching from" if start.is_branch else "resuming from", start.checkpoint.path)
        self.reporter: Reporter | None = None
        world.on_rank0(lambda: self._open_folder(facts, overwrite))

    def _open_folder(self, facts: dict[str, Any], overwrite: bool) -> None:
        """Nothing is removed or written until now, when all the input has proved good."""
        folder, ownership = self.folder, Ownership(self.folder)
        ownership.claim(overwrite=overwrite)  # again, as the start may have taken long
        recipe_file = ownership.place_for_recipe()
        if overwrite:
            ownership.clear()
        elif not is_vacant(folder.final) and (damage := final_damage(folder)):
            aside = set_aside(folder.final)
            log.warning(
                "%s is damaged: %s. It will be written again; the old one is now %s.", folder.final, damage, aside
            )
        store.clear_after(folder, self.progress.step)
        write_json(recipe_file, saved_form(self.recipe))
        status = {"run_id": self.run_id, "recipe": recipe_record(recipe_file), "setup": facts}
        self.reporter = Reporter(self.recipe, folder, status, self.progress.step, self.job.length.steps)

    def fit(self, stop: StopRequest) -> None:
        try:
            stopped_by = self._train(stop)
            self._save(background=False)
            if stopped_by:
                fix = "The same command" if stopped_by.startswith("SIG") else "With that key raised or null, the run"
                log.info("Stopped by %s after step %d. %s goes on from there.", stopped_by, self.progress.step, fix)
            else:
                self.world.on_rank0(self._export)
        except BaseException as error:
            self.folder.mark_failed(_reason(error))
            with suppress(Exception):
                self.writer.wait(seconds=_SECONDS_FOR_A_LAST_SAVE)  # a save that is under way may still finish
            if self.reporter:
                self.reporter.close_as_failed(_reason(error))
            raise
        if self.reporter:
            self.reporter.close(
                **({"status": "stopped", "stopped_by": stopped_by} if stopped_by else {"status": "finished"})
            )

    def _train(self, stop: StopRequest) -> str | None:
        """Returns what stopped the run before its end, if anything."""
        job, progress, settings = self.job, self.progress, self.recipe.train
        last = job.length.steps
        if progress.step < last and progress.step >= (settings.stop_at_step or last):
            return "train.stop_at_step"
        peak_flops = hardware.peak_flops(self.world.device, job.machine.precision)
        self._saved_at = ended = time.perf_counter()
        for report in self._reports():
            signal_number, minutes_are_up, save_failed, peak_memory = self._agree(stop)
            now = time.perf_counter()
            if self.reporter:
                self.reporter.step(
                    step_line(report, now - ended, peak_memory, peak_flops and peak_flops * self.world.size)
                )
            ended = now
            if save_failed:
                self.writer.wait()
            self._refuse_a_streak_of_skips()
            if job.corpus.eval and (report.step == last or _is_multiple(report.step, settings.eval_every)):
                line = {"step": report.step, **evaluate(self.engine, self.loader, job.corpus.eval)}
                if self.reporter:
                    self.reporter.evaluation(line)
            if report.step < last and (signal_number or report.step == settings.stop_at_step):
                return signal.Signals(signal_number).name if signal_number else "train.stop_at_step"
            if report.step < last and (minutes_are_up or self._save_is_due()):
                self._save(background=self._has_room_for_copy)
        return None

    def _reports(self) -> Iterator[StepReport]:
        steps = training_steps(self.job, self.engine, self.loader, self.progress)
        while self.progress.step < self.job.length.steps:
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
        trace = unused_name(self.folder.trace_file(step), lambda path: is_trace_of(path, self.run_id))
        profile.export_chrome_trace(str(trace))
        log.info("wrote the profiler's trace to %s", trace)

    def _agree(self, stop: StopRequest) -> list[int]:
        """Shares a signal, the checkpoint timer, a failed save and the peak memory, so that all ranks act alike."""
        minutes = self.recipe.checkpoint.every_minutes
        minutes_are_up = bool(minutes and time.perf_counter() - self._saved_at >= 60 * minutes)
        own = [stop.signal_number, minutes_are_up, self.writer.failed, hardware.peak_memory(self.world.device)]
        return self.world.exchange(own).max(0).tolist()

    def _refuse_a_streak_of_skips(self) -> None:
        progress = self.progress
        all_were_skipped = progress.step == self.job.length.steps and not progress.updates
        if progress.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW or all_were_skipped:
            raise RunError(
                f"{progress.skipped_in_a_row} steps in a row were skipped because their loss or gradient was "
                "non-finite. Lower optim.lr, or set train.precision to bf16 or fp32. To branch off an earlier step "
                "with that change, choose a new output_dir and set "
                f"checkpoint.resume_from={self.folder.checkpoints}/step-N."
            )

    def _save_is_due(self) -> bool:
        saving, progress, epoch = self.recipe.checkpoint, self.progress, self.job.corpus.train.rows_per_epoch
        ended_an_epoch = progress.cursor % epoch < self.recipe.train.global_batch_size
        is_periodic = _is_multiple(progress.step, saving.every) or _is_multiple(progress.step, saving.keep_every)
        return is_periodic or (saving.every_epoch and ended_an_epoch)

    def _save(self, *, background: bool) -> None:
        if self.saved_step != self.progress.step:
            self.writer.save(self.engine.state_to_save(), self.progress, background=background)
            self.saved_step, self._saved_at = self.progress.step, time.perf_counter()

    def _export(self) -> None:
        """From the last checkpoint, so that no engine has to gather its shards."""
        final, saving = self.folder.final, self.recipe.checkpoint
        store.prune(self.folder, saving.keep, saving.keep_every)  # a kill may have cut the last one short
        if not is_vacant(final) and not result.was_written_by(final, self.run_id):
            log.warning("%s is not this run's; it is now %s.", final, final.rename(unused_name(final)))
        if is_vacant(final):  # else a kill came between writing it and saying so in status.json
            last = locate(str(self.folder.checkpoint(self.progress.step)))  # just written, or verified at the resume
            base = self.job.spec.source  # a last checkpoint from an earlier start may name its old place
            last = replace(last, is_verified=True, moved_base=base.path if base and not base.revision else None)
            export(last, self.job.spec, final, run_id=self.run_id)
        log.info("Finished. The result is in %s", final)


def _reason(error: BaseException) -> str:
    return redact(failures.one_line(failures.explained(error)))


def _is_multiple(step: int, period: int | None) -> bool:
    return bool(period and step % period == 0)
