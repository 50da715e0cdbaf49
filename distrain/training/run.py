"""A run in progress: what follows each step, and how the run ends. The recipe's loop and a user's share it."""

import copy
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from distrain.checkpoint import store
from distrain.checkpoint.format import Progress
from distrain.checkpoint.writer import CheckpointWriter
from distrain.errors import RunError, UserError
from distrain.recipe.classes import UserFunction
from distrain.results.metadata import ModelMetadata
from distrain.runtime import failures, hardware, restarts
from distrain.runtime.run_folder import rewind
from distrain.runtime.secrets import redact
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World
from distrain.training import best, resume, setup, summary
from distrain.training.callback_runner import CallbackRunner
from distrain.training.eval_tasks import EvalTasks
from distrain.training.evaluation import Evaluation
from distrain.training.final import best_step, write_final
from distrain.training.intervals import checkpoint_is_due, evaluation_is_due
from distrain.training.live_generation import LiveGenerator
from distrain.training.ownership import Ownership
from distrain.training.profiling import traced
from distrain.training.reference import reference_pass_of
from distrain.training.reporting import Reporter, restored_line, step_line, stored_line
from distrain.training.rescue import Rescue
from distrain.training.rollout_source import source_of
from distrain.training.saver import Saver
from distrain.training.server_sampler import ServerSampler
from distrain.training.setup.preparing import REFERENCE_MODEL
from distrain.training.start import Start
from distrain.training.step_hooks import StepHooks
from distrain.training.train_module import StepReport

log = logging.getLogger(__name__)

FINISHED_BY_THE_USER = "Trainer.finish"
MOST_SKIPS_IN_A_ROW = 10
SECONDS_TO_END_AN_EVALUATION = 5  # after a signal; a longer one is left to the resume
_SECONDS_FOR_A_LAST_SAVE = 20


class _StoppedInEvaluation(Exception):
    """All ranks raise it together, with the name of the signal."""


class Run:
    """One start of a run on one rank. Creating it builds the train module, and changes nothing in the folder.

    Within `watched`, a loop calls `begin`, then `after_step` for each step, and last `finish` or `stop`.
    """

    def __init__(self, start: Start, world: World, stop_request: StopRequest) -> None:
        tasks = EvalTasks(start.job, world) if start.job.recipe.train.eval_tasks else None
        job, point, folder = best.with_mode_from(start.job, tasks), start.point, start.folder
        self.job, self.recipe, self.folder, self.world = job, point.recipe, folder, world
        self.progress, self.stop_request = replace(copy.deepcopy(point.progress), unobserved=None), stop_request
        self._point, self._identity, self._mirror = point, start.identity, start.mirror
        self._functions = [UserFunction(each, "callbacks") for each in self.recipe.callbacks]
        self.reference = reference = reference_pass_of(job, world, folder, point, stop_request)
        if reference and reference.fingerprint:
            fingerprints = start.identity.fingerprints | {REFERENCE_MODEL: reference.fingerprint}
            self._identity = replace(start.identity, fingerprints=fingerprints)
        self.metadata = _metadata_of(start)
        notes = world.on_rank0(self.metadata.rehearse)
        self.generator = LiveGenerator(job, self.metadata)
        self.follow_the_prompt_styles()
        try:
            plan = self._build(tasks, notes)
        except Exception as error:
            if not isinstance(error, UserError):
                folder.mark_failed(_reason(error))
            raise
        writer = CheckpointWriter(
            folder, job.recipe.checkpoint, world, self._identity, self.metadata.write, start.mirror.wake
        )
        saved_step = self.progress.step if point.checkpoint and not point.is_branch else None
        self.saver = Saver(writer, self.module.engine, saved_step, has_room_for_copy=plan.host.has_room_for_copy)
        self.rescue = Rescue(world, self._save)
        self.reporter: Reporter | None = None  # rank 0 has one, from `begin` on
        self._has_begun = False
        self.stopped_by = reference.stopped_by if reference else None  # the signal that all ranks have agreed on
        peak_flops = hardware.peak_flops(world.device, job.machine.precision)
        self._peak_flops = peak_flops and peak_flops * world.size

    def _build(self, tasks: EvalTasks | None, notes: list[str]) -> setup.Plan:
        job, point, reference = self.job, self._point, self.reference
        plan = setup.plan(job, self.world)
        samples = (job.recipe.objective.takes_prompts and not job.recipe.rollout.server) or job.recipe.log.samples
        decoding = self.generator.decoding(self.world) if samples else None  # checked while the memory is still free
        if reference:
            reference.before_building()
        self.module = setup.build(job, plan, self.world)
        self._server: ServerSampler | None = None
        if self.recipe.rollout.server:
            self._server = ServerSampler(self.module, self.generator, self._identity, lambda: self.progress.step)
            notes = [*notes, self._server.description]
        self.source = source_of(job, self.module, self.generator, self._server)
        self.evaluation = Evaluation(job, self.module, self.source, self.generator, tasks)
        best.check_metric(job, self.module.objective, tasks)
        self._facts = summary.setup_of(job, plan, self.module.engine, notes, decoding)
        for line in summary.opening_lines(job, plan, self._facts):
            log.info(line)
        for warning in summary.warnings(job):
            log.warning(warning)
        if point.checkpoint:
            log.info("%s %s", "branching from" if point.is_branch else "resuming from", point.checkpoint.path)
        if reference:
            reference.give_to(self.module)
        return plan

    @property
    def is_complete(self) -> bool:
        """Whether the recipe has no step left to take."""
        return self.progress.step >= self.job.length.steps or bool(self.progress.finished_by)

    @property
    def reason_to_stop(self) -> str | None:
        """What forbids another step for now, if anything."""
        limit = self.recipe.train.stop_at_step
        return self.stopped_by or ("train.stop_at_step" if limit and self.progress.step >= limit else None)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A context in which a failure is recorded, and a finished step is saved first where that is safe."""
        try:
            with self.rescue:
                yield
        except BaseException as error:
            self._fail(error)
            raise
        self.saver.writer.close()

    def begin(self) -> None:
        """Makes the folder that of a running run, and runs the hooks that are due before the next step."""
        self.world.on_rank0(self._open_folder)
        self._has_begun = True
        callbacks = CallbackRunner(self._functions, self.module.engine, self.generator)
        self.hooks = StepHooks(self.evaluation, callbacks, self.progress, self.reporter, self._check_for_signal)
        self._catch_up()
        self._step_ended = time.perf_counter()

    def go_on(self) -> None:
        """Before a step of the user's loop, which may follow what was once the run's last."""
        if self.is_complete:
            self.progress.finished_by = None
            self.world.on_rank0(lambda: resume.set_the_result_aside(self.folder, self.progress.step))
        if not self._has_begun:
            self.begin()

    def follow_the_prompt_styles(self) -> None:
        """Without `data.train`, prompts are put as in most of the rows that the user's loop has given."""
        encoder = self.job.corpus.encoder
        if encoder and (style := encoder.prompt_style(self.progress.prompt_styles)):
            self.metadata.notes = self.metadata.notes | {"prompt_style": style}
            self.generator.use_style(style)

    def _open_folder(self) -> None:
        """Nothing is removed or written until now, when all the input has proved good."""
        folder, point, run_id = self.folder, self._point, self._identity.run_id
        ownership = Ownership(folder, self.recipe)
        ownership.claim(overwrite=point.overwrites)  # again, as the start may have taken long
        if point.overwrites:
            self._mirror.clear()
            ownership.clear()
        resume.begin(folder, point, self._identity)
        step = self.progress.step - bool(point.progress.unobserved)  # the last one whose lines are whole
        kept = step - (self.saver.saved_step is None)  # a first start does its evaluation of that step again
        status = {"status": "running", "step": step, "steps": self.job.last_step, "run_id": run_id}
        status |= {"setup": self._facts} | ({"jobs": jobs} if (jobs := restarts.job_attempts()) else {})
        status |= {"origin": self.progress.origin} if self.progress.origin else {}
        status["recipe"] = ownership.write_recipe(status)
        for file in {folder.samples_file, folder.rollouts_file}.intersection(ownership.own_side_files()):
            rewind(file, kept)
        self.reporter = Reporter(self.recipe, folder, status, kept)
        self.reporter.note_best(self.progress.best)
        if self.reference:
            self.reference.save(folder.reference_file, run_id)
        self._mirror.start()

    def _catch_up(self) -> None:
        """The evaluation of a first start, or the hooks that a failure left undone."""
        if self.stopped_by:
            return
        try:
            if self.recipe.train.eval_at_start and self.saver.saved_step is None and self.hooks.after_step(None):
                self._save(self.progress)
        except _StoppedInEvaluation as stopped:
            self.stopped_by = str(stopped)
        if unobserved := self._point.progress.unobserved:
            self._observe(restored_line(unobserved))

    def profiling(self) -> AbstractContextManager[None]:
        """A context for the next step, which traces it if `log.profile` names it."""
        step = self.progress.step + 1
        is_traced = step == self.recipe.log.profile and self.world.rank == 0
        return traced(step, self.folder, self._identity.run_id) if is_traced else nullcontext()

    def keeping_the_step(self) -> AbstractContextManager[None]:
        """A context for work that changes no weight, such as scoring samples. If it fails, the latest step is saved."""
        return self.rescue.covering(replace(self.progress)) if self._has_new_steps else nullcontext()

    @property
    def _has_new_steps(self) -> bool:
        return self.progress.step > self._point.progress.step

    def after_step(self, report: StepReport) -> dict[str, Any]:
        """Saves the step if that is due, then logs it, evaluates and calls back. Returns its line."""
        began, self._step_ended = self._step_ended, time.perf_counter()
        signal_number, minutes_are_up, save_failed, peak_memory, nanoseconds = self._agree(self._step_ended - began)
        is_periodic = self.recipe.log.logs(report.step, self.job.length.steps)
        line = step_line(report, nanoseconds / 1e9, peak_memory, self._peak_flops, is_periodic=is_periodic)
        if save_failed:
            self.saver.writer.wait()  # raises why
        self._fail_after_too_many_skips(line)
        is_last = signal_number or report.step in (self.recipe.train.stop_at_step, self.job.length.steps)
        if is_last or minutes_are_up or checkpoint_is_due(self.job, self.progress):
            self._save(self._before_observing(line), background=not is_last)
        self._observe(line)
        if self._server:
            with self.keeping_the_step():
                self._server.check_gap(line.get("sampler_gap", 0))
        if signal_number and not self.is_complete:
            self.stopped_by = signal.Signals(signal_number).name
        return line

    def _agree(self, seconds: float) -> list[int]:
        """The largest of all ranks' signals, checkpoint timers, failed saves, peak memory and times of the step."""
        saver, peak_memory = self.saver, hardware.peak_memory(self.world.device)
        own = [self.stop_request.signal_number, saver.minutes_are_up, saver.writer.failed, peak_memory]
        return self.world.exchange([*own, round(seconds * 1e9)]).max(0).tolist()

    def _fail_after_too_many_skips(self, line: dict[str, Any]) -> None:
        progress = self.progress
        all_were_skipped = progress.step == self.job.length.steps and not progress.updates
        if progress.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW or all_were_skipped:
            if self.reporter:
                self.reporter.step(line)
            if not progress.skipped_in_a_row:
                raise RunError("Every step was skipped, so nothing was learned. Take some out of train.skip_steps.")
            raise RunError(
                f"{progress.skipped_in_a_row} steps in a row were skipped because their loss or gradient was "
                "non-finite. Lower optim.lr, or set train.precision to bf16 or fp32. To branch off an earlier step "
                "with that change, choose a new output_dir and set "
                f"checkpoint.resume_from={self.folder.checkpoints}/step-N."
            )

    def _before_observing(self, line: dict[str, Any]) -> Progress:
        """A resume from this progress first logs the step's line, evaluates, and runs the callbacks."""
        return replace(self.progress, unobserved=stored_line(line))

    def _observe(self, line: dict[str, Any]) -> None:
        """Runs the hooks of a step, which is saved if they fail. What they decide goes into its checkpoint."""
        unobserved = self._before_observing(line)
        with self.rescue.covering(unobserved):
            try:
                wants_save = self.hooks.after_step(line)
            except _StoppedInEvaluation as stopped:
                self.stopped_by = str(stopped)
                self._save(unobserved)
                return
            if not (self.saver.saved_step == self.progress.step or wants_save or self.progress.finished_by):
                return
            self.world.exchange([0])  # if they have failed on any rank, the others must get no further
        self.saver.amend(self.progress)
        self._save(self.progress, background=not self.is_complete)

    def _check_for_signal(self) -> None:
        request = self.stop_request
        number = request.signal_number if request.seconds_waiting >= SECONDS_TO_END_AN_EVALUATION else 0
        if number := self.world.exchange([number]).max():
            raise _StoppedInEvaluation(signal.Signals(number).name)

    def _save(self, progress: Progress, *, background: bool = False) -> None:
        self.saver.save(progress, background=background)
        if self.reporter:
            self.reporter.note_best(progress.best)

    def save(self) -> None:
        """Returns once this step's checkpoint is whole."""
        self._save(self.progress)

    def save_new_steps(self) -> None:
        """Unless this start has taken none. A folder without a checkpoint stays open to another recipe."""
        if self._has_new_steps:
            self.save()
        self.saver.writer.wait()

    def stop(self, reason: str) -> None:
        """Saves, and leaves the run to be resumed."""
        self._leave_the_server()
        if not self._has_begun:
            return
        self.save_new_steps()
        fix = "With that key raised or null, the run" if reason == "train.stop_at_step" else "The same command"
        log.info("Stopped by %s after step %d. %s goes on from there.", reason, self.progress.step, fix)
        if self.reporter:
            self.reporter.close(status="stopped", stopped_by=reason)
        self.world.on_rank0(self._mirror.finish)

    def end_here(self) -> None:
        """Makes this step the last, for the user's loop. As any last step, it is saved and then evaluated."""
        progress = self.progress
        if progress.finished_by or progress.step == self.job.length.steps or self.stopped_by:
            return
        self.save()
        is_evaluated = evaluation_is_due(self.job, progress) if progress.step else self.recipe.train.eval_at_start
        if not is_evaluated:
            replace(self.hooks, check_for_signal=lambda: None).evaluate_the_last_step()
        progress.finished_by = progress.finished_by or FINISHED_BY_THE_USER
        self.saver.amend(progress)

    def finish(self) -> None:
        """Saves the last step, and writes `final/`."""
        self._leave_the_server()
        if not self._has_begun:
            log.info("The run in %s is already finished; its result is %s.", self.folder.path, self.folder.final)
            self._mirror.start()  # an earlier start may have given up waiting for its last copy
            self.world.on_rank0(self._mirror.finish)
            return
        self.save()
        self.world.on_rank0(self._write_final)
        if self.reporter:
            finished_by = self.progress.finished_by
            self.reporter.close(status="finished", **({"finished_by": finished_by} if finished_by else {}))
        self.world.on_rank0(self._mirror.finish)

    def _write_final(self) -> None:
        folder, progress, saving = self.folder, self.progress, self.recipe.checkpoint
        store.prune(folder, saving, progress)  # a kill may have cut the last one short
        if progress.finished_by not in (None, FINISHED_BY_THE_USER):
            log.info("%s ended the run after step %d.", progress.finished_by, progress.step)
        chosen = best_step(folder, progress, self.recipe.train.best)
        step = progress.step if chosen is None else chosen
        write_final(folder, step, self.job.spec, self._identity.run_id, adapter_only=saving.adapter_only)
        log.info("Finished. The result is in %s", folder.final)

    def _fail(self, error: BaseException) -> None:
        """Records the error. Unlike the other endings it is no collective, as the other ranks may be gone."""
        self.folder.mark_failed(_reason(error))
        with suppress(Exception):
            self.saver.writer.wait(seconds=_SECONDS_FOR_A_LAST_SAVE)  # a save that is under way may still finish
        if self.reporter:
            self.reporter.close_as_failed(_reason(error))
        self._leave_the_server()

    def _leave_the_server(self) -> None:
        if self._server:
            self._server.close()


def _metadata_of(start: Start) -> ModelMetadata:
    job, point = start.job, start.point
    return ModelMetadata(
        job.spec,
        job.lazy_model,
        job.corpus,
        job.machine.precision,
        job.checkpoint,
        is_branch=point.is_branch,
        adapter_only=point.recipe.checkpoint.adapter_only,
    )


def _reason(error: BaseException) -> str:
    return redact(failures.one_line(failures.explained(error)))
