"""Finds the checkpoint that a run goes on from, and refuses to go on with other settings, weights or data."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import store
from distrain.checkpoint.format import MANIFEST, Checkpoint, Progress
from distrain.data.fingerprints import changed_content, changed_files
from distrain.errors import UserError
from distrain.models import result
from distrain.models.hub import Hub
from distrain.models.spec import ModelSpec
from distrain.recipe import ModelConfig, Recipe
from distrain.recipe.saved import changes, moves, refuse_changes, saved_form
from distrain.runtime.files import is_vacant, read_json
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World
from distrain.training.setup.preparing import BASE_MODEL, MODEL_CONFIG, REFERENCE_MODEL, TEACHER, Job, data_fingerprints

log = logging.getLogger(__name__)

# A branch may change anything else: these decide which tensors there are, and what the token ids mean.
_FIXED_IN_A_BRANCH = ("model.", "optim.name")
_LR_JUMP = 0.1  # a larger relative change is reported


@dataclass(frozen=True)
class ResumePoint:
    """Where a run starts: at step 0, at its own newest checkpoint, or at another run's, from which it branches."""

    checkpoint: Checkpoint | None = None
    is_branch: bool = False
    is_finished: bool = False

    @property
    def progress(self) -> Progress:
        return self.checkpoint.progress if self.checkpoint else Progress()

    def moves(self, recipe: Recipe) -> dict[str, str]:
        """The keys that name other paths than they did. Only the content can tell whether that matters."""
        return moves(self.checkpoint.recipe, saved_form(recipe)) if self.checkpoint else {}


def find_resume_point(recipe: Recipe, folder: RunFolder, world: World, *, overwrite: bool) -> ResumePoint:
    if not overwrite:
        if finished := world.on_rank0(lambda: _finished(recipe, folder)):
            return finished
        if checkpoint := store.newest_whole(folder, world):
            lines = changes(checkpoint.recipe, saved_form(recipe))
            is_open = checkpoint.progress.best is None  # so a mistyped metric can be corrected
            refuse_changes([line for line in lines if not (is_open and line.startswith("train.best"))], folder.path)
            _refuse_another_start(recipe, checkpoint, folder)
            return ResumePoint(checkpoint)
    if recipe.checkpoint.resume_from:
        return ResumePoint(_branch_point(recipe, world), is_branch=True)
    return ResumePoint()


def _finished(recipe: Recipe, folder: RunFolder) -> ResumePoint | None:
    """None if there is work left, be it only to write `final/` again."""
    if folder.status().get("status") != "finished" or is_vacant(folder.final):
        return None
    newest = folder.newest_checkpoint()
    last, keys = store.try_to_open(newest) if newest else None, saved_form(recipe)
    if last:
        refuse_changes(changes(last.recipe, keys), folder.path)
        _refuse_another_start(recipe, last, folder)
    elif folder.recipe_file.is_file():
        before = read_json(folder.recipe_file)
        refuse_changes([*changes(before, keys), *moves(before, keys).values()], folder.path)
    if damage := final_damage(folder):
        if newest is None:
            raise UserError(f"{folder.final} is damaged: {damage}. No checkpoint is left to write it from; restore it.")
        return None
    if last:
        refuse_changes(changed_files(data_fingerprints(last), recipe.data), folder.path)
    return ResumePoint(last, is_finished=True)


def final_damage(folder: RunFolder) -> str | None:
    setup = folder.status().get("setup", {})
    is_adapter_or_quantized = setup.get("quantize") or (folder.final / "adapter_config.json").exists()
    if setup.get("trainable_share", 1) < 1 and not is_adapter_or_quantized and not result.is_listed(folder.final):
        return "the release that wrote it put random values in place of the frozen weights"
    return result.damage(folder.final)


def _refuse_another_start(recipe: Recipe, newest: Checkpoint, folder: RunFolder) -> None:
    """A folder with checkpoints goes on from its newest, so `resume_from` may name only that, or the run's origin."""
    wanted, origin = recipe.checkpoint.resume_from, newest.recipe["checkpoint"]["resume_from"]
    if not wanted or _resolved(wanted) in (folder.path.resolve(), newest.path.resolve()):
        return
    is_origin = origin and (_resolved(origin) == _resolved(wanted) or not _resolved(origin).exists())
    if is_origin and _resolved(wanted).is_relative_to(folder.checkpoints.resolve()):  # as in a job that is requeued
        log.warning("checkpoint.resume_from names an earlier step of this run, which goes on from its newest.")
    if not is_origin:
        raise UserError(
            f"checkpoint.resume_from is {wanted}, but {folder.path} already holds a run at step "
            f"{newest.progress.step}. To branch off, keep resume_from and choose a new output_dir. To go on from step "
            f"{newest.progress.step}, set checkpoint.resume_from=null."
        )


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _branch_point(recipe: Recipe, world: World) -> Checkpoint:
    place = Path(recipe.checkpoint.resume_from or "").expanduser()
    if (place / MANIFEST).is_file():
        checkpoint: Checkpoint | None = store.open_verified(place, world)
    else:
        checkpoint = store.newest_whole(RunFolder(place), world)
    if checkpoint is None:
        raise UserError(f"checkpoint.resume_from: {place} holds no checkpoint. Name a run, or its checkpoints/step-N.")
    # The tokenizer is compared by its content, once it is loaded.
    lines = [line for line in changes(checkpoint.recipe, saved_form(recipe)) if not line.startswith("model.tokenizer:")]
    _refuse_another_model([line for line in lines if line.startswith(_FIXED_IN_A_BRANCH)], place)
    checkpoint.progress = _progress_of_a_branch(checkpoint, recipe)
    return checkpoint


def _progress_of_a_branch(origin: Checkpoint, recipe: Recipe) -> Progress:
    progress, run = origin.progress, RunFolder.around(origin.path)
    if progress.lr is None and run:  # the first release did not record it
        progress.lr = next((line["lr"] for line in reversed(run.metrics(progress.step)) if "lr" in line), None)
    if REFERENCE_MODEL not in origin.fingerprints:
        progress.reference_checkpoint = str(origin.path.resolve())
    if recipe.checkpoint.restart_schedule:
        progress.step = progress.cursor = 0
    return replace(progress, skipped_in_a_row=0, best=None, evaluations_since_best=0, finished_by=None, is_branch=True)


def check_branch(job: Job, progress: Progress) -> None:
    if progress.step >= job.length.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {progress.step}, where this run would already be over. Make it longer, "
            "or set checkpoint.restart_schedule=true to count its length from there."
        )
    if progress.lr and abs(job.schedule.lr(max(progress.step, 1)) / progress.lr - 1) > _LR_JUMP:
        log.warning(
            "The learning rate jumps from %.3g to %.3g at the branch. To go on smoothly, set optim.lr=%.3g, "
            "optim.warmup_steps=0 and checkpoint.restart_schedule=true.",
            *(progress.lr, job.schedule.lr(progress.step + 1), progress.lr),
        )


def _refuse_another_model(lines: list[str], place: object) -> None:
    if lines:
        listed = "".join(f"\n  {line}" for line in lines)
        raise UserError(
            f"checkpoint.resume_from needs the same model, tokenizer and optimizer:{listed}\n"
            f"To take only the weights, use model.path={place}."
        )


def checked_fingerprints(recipe: Recipe, job: Job, start: ResumePoint, folder: RunFolder) -> dict[str, str]:
    """The hashes of the job's model and data, for its checkpoints. They must match those that it starts from."""
    moved = start.moves(recipe)
    has_moved = any(key in moved for key in ("model.path", "model.config", "model.revision"))
    now = job.corpus.fingerprints | _model_fingerprints(job.spec, with_weights=bool(job.lazy_model.base) or has_moved)
    if job.teacher and job.teacher.spec.source:
        now[TEACHER] = job.teacher.spec.source.fingerprint
    if start.checkpoint is None:
        return now
    before = start.checkpoint.fingerprints
    if has_moved and MODEL_CONFIG not in before:
        before = _fingerprints_at_the_old_place(start.checkpoint.recipe["model"]) | before
    labels = [BASE_MODEL, MODEL_CONFIG, "tokenizer" if start.is_branch else TEACHER]
    changed = [label for label in labels if label in before and label in now and before[label] != now[label]]
    lines = [f"{label}: its content has changed" for label in changed]
    if start.is_branch:
        _refuse_another_model(lines, job.recipe.checkpoint.resume_from)
    elif lines := lines + changed_content(data_fingerprints(start.checkpoint), job.corpus.fingerprints):
        refuse_changes([*lines, *moved.values()], folder.path)
    return {label: before[label] for label in (BASE_MODEL,) if label in before} | now


def _model_fingerprints(spec: ModelSpec, *, with_weights: bool) -> dict[str, str]:
    if spec.source is None:
        return {}
    weights = {BASE_MODEL: spec.source.fingerprint} if with_weights and spec.recipe.path else {}
    return weights | {MODEL_CONFIG: spec.config_fingerprint}


def _fingerprints_at_the_old_place(model: dict[str, Any]) -> dict[str, str]:
    """For a checkpoint of the first release, which recorded the base model only for LoRA and quantization."""
    try:
        return _model_fingerprints(ModelSpec(ModelConfig(**model), hub=Hub(prefers_cache=True)), with_weights=True)
    except UserError:
        log.warning("The model is no longer at %s; its new place is taken on trust.", model["path"] or model["config"])
        return {}
