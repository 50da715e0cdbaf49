"""Branches: a new run that goes on from another's checkpoint, which `checkpoint.resume_from` names."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from distrain.checkpoint import MANIFEST, store
from distrain.checkpoint.format import Checkpoint, Progress
from distrain.data import positions_of_a_branch
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.recipe.saved import changes, saved_form, value_at
from distrain.runtime.files import building, json_object_in, remove, write_json
from distrain.runtime.object_store import is_url
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World
from distrain.training.setup.preparing import REFERENCE_MODEL, Job

log = logging.getLogger(__name__)

# A branch may change anything else: these decide which tensors there are, and what the token ids mean.
_FIXED_IN_A_BRANCH = ("model.", "optim.name")
_LR_JUMP = 0.1  # a larger relative change is reported
_RECORD, _LINKS = "origin.json", "checkpoint"  # in a run's `origin` folder


def branch_point(recipe: Recipe, folder: RunFolder, world: World, *, overwrite: bool) -> Checkpoint:
    """The origin, with the progress that the branch starts with. A relaunch gets that of the first launch."""
    if is_url(recipe.checkpoint.resume_from):
        raise UserError(
            "checkpoint.resume_from must be a local path: download that checkpoints/step-N first. To go on with a "
            "mirrored run itself, set only checkpoint.mirror, and an output_dir of the copy's name."
        )
    place = Path(recipe.checkpoint.resume_from or "").expanduser()
    first = None if overwrite else world.on_rank0(lambda: _first_origin(place, folder))
    if first or (place / MANIFEST).is_file():
        checkpoint: Checkpoint | None = store.open_verified(first[0] if first else place, world)
    else:
        checkpoint = store.newest_whole(RunFolder(place), world)
    if checkpoint is None:
        raise UserError(f"checkpoint.resume_from: {place} holds no checkpoint. Name a run, or its checkpoints/step-N.")
    checkpoint.progress = progress_of_a_branch(checkpoint, first[1] if first else checkpoint.path.resolve(), recipe)
    return checkpoint


def _first_origin(place: Path, folder: RunFolder) -> tuple[Path, Path] | None:
    """Where the origin that an earlier launch took from `place` can be read, and where it was then."""
    record = json_object_in(folder.origin / _RECORD)
    if record.get("resume_from") != str(place.resolve()):
        return None
    for path in (Path(record["path"]), folder.origin / _LINKS):
        if (checkpoint := store.try_to_open(path)) and checkpoint.files == record["files"]:
            return path, Path(record["path"])
    raise UserError(
        f"{folder.path} branched from {record['path']}, which is gone or has been replaced. Restore it, or train "
        f"with --overwrite to branch from what {place} holds now."
    )


def hold_origin(folder: RunFolder, origin: Checkpoint, resume_from: str) -> None:
    """Records the origin, and links to its files, which its run may prune before the branch has saved."""
    if origin.path.is_relative_to(folder.origin):
        return
    remove(folder.origin)
    with building(folder.origin) as held:
        record = {"resume_from": Path(resume_from).expanduser().resolve(), "path": origin.path.resolve()}
        write_json(held / _RECORD, {key: str(path) for key, path in record.items()} | {"files": origin.files})
        try:
            shutil.copytree(origin.path, held / _LINKS, copy_function=os.link)
        except OSError:  # on another file system; a copy could be terabytes
            remove(held / _LINKS)


def progress_of_a_branch(origin: Checkpoint, path: Path, recipe: Recipe) -> Progress:
    progress = replace(origin.progress, skipped_in_a_row=0, best=None, evaluations_since_best=0, finished_by=None)
    progress.unobserved = None
    progress.origin = {"path": str(path), "run_id": origin.run_id, "step": progress.step}
    if REFERENCE_MODEL not in origin.fingerprints:
        progress.reference_checkpoint = str(path)
    if origin.recipe["objective"]["name"] != saved_form(recipe)["objective"]["name"]:
        progress.recent_steps = []
    if recipe.checkpoint.restart_schedule:
        progress.step = progress.cursor = progress.total_tokens = 0
    progress.data = positions_of_a_branch(progress.data, progress.cursor, progress.step)
    return progress


def refuse_other_model_keys(origin: Checkpoint, recipe: Recipe) -> None:
    # The tokenizer is compared by its content, once it is loaded.
    lines = [line for line in changes(origin.recipe, saved_form(recipe)) if not line.startswith("model.tokenizer:")]
    refuse_another_model([line for line in lines if line.startswith(_FIXED_IN_A_BRANCH)], recipe)


def refuse_another_model(lines: list[str], recipe: Recipe) -> None:
    if lines:
        listed = "".join(f"\n  {line}" for line in lines)
        raise UserError(
            f"checkpoint.resume_from needs the same model, tokenizer and optimizer:{listed}\n"
            f"To take only the weights, use model.path={recipe.checkpoint.resume_from}."
        )


def check_branch(job: Job, progress: Progress) -> None:
    """Refuses a branch with no step left. Says so if its schedule does not go on from the origin's learning rate."""
    if progress.step >= job.length.steps:
        raise UserError(
            f"checkpoint.resume_from is at step {progress.step}, where this run would already be over. Make it longer, "
            "or set checkpoint.restart_schedule=true to count its length from there."
        )
    passed = set(job.recipe.train.skip_steps) - set(
        value_at(job.checkpoint and job.checkpoint.recipe, "train.skip_steps") or ()
    )
    if passed and min(passed) <= progress.step:
        raise UserError(
            f"train.skip_steps names step {min(passed)}, which checkpoint.resume_from has already taken: it is at step "
            f"{progress.step}. Name an earlier checkpoint, as RUN/checkpoints/step-N."
        )
    if not progress.lr:
        return
    change = job.schedule.lr(max(progress.step, 1)) / progress.lr - 1
    if abs(change) > _LR_JUMP:
        log.log(
            logging.WARNING if change > 0 else logging.INFO,  # only a rise can undo what was learned
            "The learning rate jumps from %.3g to %.3g at the branch. To go on smoothly, set optim.lr=%.3g, "
            "optim.warmup_steps=0 and checkpoint.restart_schedule=true.",
            *(progress.lr, job.schedule.lr(progress.step + 1), progress.lr),
        )
