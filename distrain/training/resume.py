"""Finds where a run starts, and refuses to go on, or to call it finished, with other settings or inputs."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import MANIFEST, store
from distrain.checkpoint.format import Checkpoint, Progress
from distrain.checkpoint.identity import Identity
from distrain.data.fingerprints import changed_files, is_read_differently
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.recipe.saved import (
    MODEL_KEYS,
    as_started,
    changes,
    kept_defaults,
    moves,
    past_skips_changed,
    refuse_changes,
    saved_form,
    shareable_form,
    unset_keys,
    value_at,
)
from distrain.results import result
from distrain.runtime.files import is_vacant, remove, set_aside, unused_name
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World
from distrain.training import branching, fingerprints
from distrain.training.named_inputs import CODE_KEYS, callback_label, named_inputs
from distrain.training.setup.preparing import Job, data_fingerprints

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    """Where a run starts: at step 0, at its own newest checkpoint, or at another run's, from which it branches."""

    recipe: Recipe  # with what the user left unset at the values that the run started with
    unset: list[str]
    checkpoint: Checkpoint | None = None
    is_branch: bool = False
    is_finished: bool = False
    overwrites: bool = False
    was_finished: bool = False  # early, by a rule that the recipe no longer has

    @property
    def progress(self) -> Progress:
        return self.checkpoint.progress if self.checkpoint else Progress()

    def moves(self, recipe: Recipe) -> dict[str, str]:
        """The keys that name other paths than they did. Only the content can tell whether that matters."""
        return moves(self.checkpoint.recipe, saved_form(recipe)) if self.checkpoint else {}


def find_resume_point(recipe: Recipe, folder: RunFolder, world: World, *, overwrite: bool) -> ResumePoint:
    if not overwrite:
        if finished := world.on_rank0(lambda: _finished(recipe, folder)):
            before, last = finished
            return ResumePoint(_going_on(recipe, before, last), before.unset, last, is_finished=True)
        if checkpoint := store.newest_whole(folder, world):
            return _resumed(recipe, checkpoint, folder)
    if recipe.checkpoint.resume_from:
        origin = branching.branch_point(recipe, folder, world, overwrite=overwrite)
        has_same_objective = _objective_in(origin.recipe) == _objective_in(saved_form(recipe))
        # Its data may differ, and another objective has other defaults.
        inherited = [key for key in origin.identity.unset if has_same_objective and not key.startswith("data.")]
        kept = _going_on(recipe, replace(origin.identity, unset=inherited), origin)
        branching.refuse_other_model_keys(origin, kept)
        return ResumePoint(kept, unset_keys(recipe), origin, is_branch=True, overwrites=overwrite)
    return ResumePoint(recipe, unset_keys(recipe), overwrites=overwrite)


def _objective_in(keys: dict[str, Any]) -> tuple[str, bool]:
    """The keys of a saved recipe that the objective's defaults follow."""
    return keys["objective"]["name"], bool(keys["objective"].get("on_policy"))


def _going_on(recipe: Recipe, before: Identity, checkpoint: Checkpoint | None) -> Recipe:
    """The recipe with the run's own defaults. The checkpoint's tokenizer counts unless the recipe names another."""
    if checkpoint and "model.tokenizer" in moves(before.recipe, saved_form(recipe)):
        checkpoint.progress.keeps_tokenizer = False
    return as_started(recipe, before.recipe, _settled(before.unset, checkpoint))


def _settled(keys: list[str], checkpoint: Checkpoint | None) -> list[str]:
    """Less those of `train.best` until there is a best step, so that a mistyped metric can be corrected."""
    is_open = checkpoint and checkpoint.progress.best is None
    return [key for key in keys if not (is_open and key.startswith("train.best"))]


def _resumed(given: Recipe, checkpoint: Checkpoint, folder: RunFolder) -> ResumePoint:
    before = checkpoint.identity
    _forget_the_best_of_another_direction(given, checkpoint)
    if kept := kept_defaults(given, before.recipe, _settled(before.unset, checkpoint)):
        log.info("The run keeps the defaults that it started with: %s", " ".join(kept).replace('"', ""))
    recipe = _going_on(given, before, checkpoint)
    refuse_changes(_settled(changes(before.recipe, saved_form(recipe)), checkpoint), folder.path)
    refuse_changes(past_skips_changed(before.recipe, recipe, checkpoint.progress.step), folder.path)
    _refuse_another_start(recipe, checkpoint, folder)
    if is_read_differently(before.fingerprints):
        log.info(
            "The reading of some kinds of rows and files has been corrected since this run started (see the "
            "changelog). If it has such rows, it goes on with the corrected ones, and without those now refused."
        )
    if was_finished := _may_go_on(recipe, checkpoint, folder):
        checkpoint.progress.finished_by = None
    else:
        _refuse_a_stale_final(recipe, checkpoint, folder)
    return ResumePoint(recipe, sorted({*unset_keys(given), *before.unset}), checkpoint, was_finished=was_finished)


def _forget_the_best_of_another_direction(given: Recipe, checkpoint: Checkpoint) -> None:
    """The one default that a run does not keep, since it would make `final/` of the worst step."""
    before, progress, best = checkpoint.identity, checkpoint.progress, given.train.best
    if not (best and best.mode and progress.best and best.metric == value_at(before.recipe, "train.best.metric")):
        return
    if "train.best.mode" in before.unset and best.mode != value_at(before.recipe, "train.best.mode"):
        log.info("train.best.mode is now %s, as suits %s. The best step is chosen anew.", best.mode, best.metric)
        progress.best, progress.evaluations_since_best = None, 0


def _refuse_a_stale_final(recipe: Recipe, last: Checkpoint, folder: RunFolder) -> None:
    """For a finished run whose `final/` is to be written again. No step is left for corrected code to train."""
    status = folder.status()
    if status.get("status") == "finished" and status["step"] == last.progress.step:
        changed = sorted(_changed_inputs(last.identity, named_inputs(recipe)))
        lines = [f"{label}: its content has changed" for label in changed if label.startswith(CODE_KEYS)]
        refuse_changes(lines, folder.path)


def _may_go_on(recipe: Recipe, last: Checkpoint, folder: RunFolder) -> bool:
    """Whether the run was ended early, by a patience that has been raised or a callback that is gone or edited."""
    progress, best = last.progress, recipe.train.best
    if not progress.finished_by or progress.step >= (folder.status().get("steps") or math.inf):
        return False
    if progress.finished_by == "train.best.patience":
        return bool(best and progress.evaluations_since_best < (best.patience or math.inf))
    then, now = set(map(callback_label, last.recipe["callbacks"])), set(map(callback_label, recipe.callbacks))
    return bool(then - now or then & _changed_inputs(last.identity, named_inputs(recipe)))


def _finished(given: Recipe, folder: RunFolder) -> tuple[Identity, Checkpoint | None] | None:
    """The finished run and its last checkpoint. None if there is work left, be it only to write `final/` again."""
    if folder.status().get("status") != "finished" or is_vacant(folder.final):
        return None
    newest = folder.newest_checkpoint()
    last = store.try_to_open(newest) if newest else None
    before = last.identity if last else Identity.of_run(folder) or Identity("", saved_form(given), [])
    recipe = _going_on(given, before, last)
    lines, moved = changes(before.recipe, saved_form(recipe)), moves(before.recipe, saved_form(recipe))
    lines += past_skips_changed(before.recipe, recipe, folder.status()["step"])
    refuse_changes(lines if last else [*lines, *moved.values()], folder.path)
    if last:
        _refuse_another_start(recipe, last, folder)
        if _may_go_on(recipe, last, folder):
            return None
    else:
        _refuse_more_patience(recipe, before, folder)
    if damage := result.damage(folder.final):
        if newest is None:
            raise UserError(f"{folder.final} is damaged: {damage}. No checkpoint is left to write it from; restore it.")
        return None
    refuse_changes(_stale_inputs(recipe, before, moved), folder.path)
    return before, last


def _refuse_more_patience(recipe: Recipe, before: Identity, folder: RunFolder) -> None:
    if folder.status().get("finished_by") != "train.best.patience" or not recipe.train.best:
        return
    if (recipe.train.best.patience or math.inf) > before.recipe["train"]["best"]["patience"]:
        raise UserError(
            f"train.best.patience was raised, but {folder.path} has no checkpoint left to go on from. Train with "
            f"--overwrite, or choose a new output_dir and set model.path={folder.path}."
        )


def _stale_inputs(recipe: Recipe, before: Identity, moved: dict[str, str]) -> list[str]:
    """A line for each input of a finished run that is no longer what it was trained with."""
    compared_when_loaded = (*(key for key in moved if key not in CODE_KEYS), "callbacks")
    changed = sorted(_changed_inputs(before, named_inputs(recipe)))
    lines = [f"{label}: its content has changed" for label in changed if not label.startswith(compared_when_loaded)]
    data = data_fingerprints(before.fingerprints)
    return lines + changed_files(data, recipe.data, has_moved=bool(moved)) if data else lines


def _changed_inputs(before: Identity, now: dict[str, str]) -> set[str]:
    return {label for label, digest in before.inputs.items() if now.get(label, digest) != digest}


def _refuse_another_start(recipe: Recipe, newest: Checkpoint, folder: RunFolder) -> None:
    """A folder with checkpoints goes on from its newest, so `resume_from` may name only that, or what it named."""
    wanted, named = recipe.checkpoint.resume_from, newest.recipe["checkpoint"]["resume_from"]
    if not wanted or _resolved(wanted) in (folder.path.resolve(), newest.path.resolve()):
        return
    if named and _resolved(named) == _resolved(wanted):  # the same command, as in a job that is requeued
        return
    if not (named and not _resolved(named).exists() and _may_be_the_origin(_resolved(wanted), newest)):
        raise UserError(
            f"checkpoint.resume_from is {wanted}, but {folder.path} already holds a run at step "
            f"{newest.progress.step}. To branch off, keep resume_from and choose a new output_dir. To go on from step "
            f"{newest.progress.step}, set checkpoint.resume_from=null."
        )


def _may_be_the_origin(place: Path, branch: Checkpoint) -> bool:
    """For an origin that has moved."""
    path = place if (place / MANIFEST).is_file() else RunFolder(place).newest_checkpoint()
    found, origin = store.try_to_open(path) if path else None, branch.progress.origin
    if found is None:
        return True
    if origin is None:
        return found.run_id != branch.run_id
    return found.run_id == origin["run_id"] and (path != place or found.progress.step == origin["step"])


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def identity_of(job: Job, start: ResumePoint, run_id: str, folder: RunFolder, world: World) -> Identity:
    """What the run's checkpoints will say of it. Its models and data must be those of the one that it starts from."""
    recipe, moved = start.recipe, start.moves(start.recipe)
    hashes, lines = fingerprints.compare(job, start.checkpoint, moved, is_branch=start.is_branch)
    inputs = world.on_rank0(lambda: named_inputs(recipe))
    if start.is_branch:
        branching.refuse_another_model(lines, recipe)
    elif start.checkpoint:
        before = start.checkpoint.identity
        lines = lines or _replaced_base(recipe, before, inputs)
        refuse_changes([*lines, *moved.values()] if lines else [], folder.path)
        inputs |= {key: before.inputs[key] for key in MODEL_KEYS if key in before.inputs}  # what it began with
    return Identity(run_id, shareable_form(recipe), start.unset, hashes, inputs)


def _replaced_base(recipe: Recipe, before: Identity, inputs: dict[str, str]) -> list[str]:
    """Also where the checkpoint has every weight. A run that `model.path` names may have trained on since."""
    is_replaced = "model.path" in _changed_inputs(before, inputs) and not RunFolder(recipe.model.path or "").is_run
    return ["model.path: its content has changed"] if is_replaced else []


def begin(folder: RunFolder, start: ResumePoint, identity: Identity) -> None:
    """Makes the folder that of a run that goes on from `start`. Only rank 0 calls it."""
    step = start.progress.step
    if not is_vacant(folder.final) and (damage := result.damage(folder.final)):
        aside = set_aside(folder.final)
        log.warning("%s is damaged: %s. It will be written again; the old one is now %s.", folder.final, damage, aside)
    elif start.was_finished:
        set_the_result_aside(folder, step)
    store.clear_after(folder, step)
    if start.checkpoint and start.is_branch:
        branching.hold_origin(folder, start.checkpoint, start.recipe.checkpoint.resume_from or "")
        remove(folder.metrics_file)  # an earlier launch may have begun elsewhere
    else:
        remove(folder.origin)
    identity.write(folder)


def set_the_result_aside(folder: RunFolder, step: int) -> None:
    """For a run that was finished at that step, and takes more."""
    if not is_vacant(folder.final):
        aside = folder.final.rename(unused_name(folder.final.with_name(f"final-step-{step}")))
        log.info("The run was ended early at step %d, and now goes on. Its result of then is now %s.", step, aside)
