"""A run's `checkpoints/` folder: which checkpoint to resume from, and which to keep."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from distrain.checkpoint import MANIFEST, MODEL_FOLDER, migrate
from distrain.checkpoint.format import Checkpoint, DamagedCheckpoint, Progress
from distrain.checkpoint.identity import recipe_in
from distrain.errors import UserError
from distrain.recipe import CheckpointConfig
from distrain.runtime.files import UNFINISHED, files_in, is_vacant, remove, remove_atomically, set_aside
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)

_OWN_FILE = re.compile(rf"{MANIFEST}|shard-\d{{5}}(-\d+)?\.safetensors|{MODEL_FOLDER}/.*")
_HALF_DONE = re.compile(rf"{re.escape(UNFINISHED)}(old-)?(damaged-)?step-[\d-]+")


def try_to_open(path: Path) -> Checkpoint | None:
    """None if the manifest is missing or damaged. The other files are not read."""
    try:
        return Checkpoint(path)
    except DamagedCheckpoint:
        return None


def open_verified(path: Path, world: World) -> Checkpoint:
    """Opens a checkpoint after the ranks have, between them, read all of it."""
    checkpoint = Checkpoint(path)
    damaged = [name for share in world.gather(checkpoint.damaged_files(world.rank, world.size)) for name in share]
    if damaged:
        raise DamagedCheckpoint(path, f"{', '.join(damaged[:3])} is missing or has changed since it was written")
    return checkpoint


def newest_whole(folder: RunFolder, world: World) -> Checkpoint | None:
    paths = world.on_rank0(lambda: list(folder.saved_steps().values()))
    for path in reversed(paths):
        try:
            return open_verified(path, world)
        except DamagedCheckpoint as error:
            if path == paths[0]:
                raise UserError(f"{error} No whole one is left: restore it, or start again with --overwrite.") from None
            log.warning("%s Going back to the one before it, and taking the steps since then again.", error)
    return None


def current_checkpoint(run: RunFolder, key: str) -> Path:
    """The checkpoint that a run's name stands for. That of a run that broke off must be named itself."""
    status, checkpoint = run.status(), run.result_checkpoint()
    if checkpoint is None:
        raise UserError(f"{key}: the run {run.path} has no checkpoint yet. Let it save one first.")
    state = "running" if run.is_in_use else status.get("status")
    step = checkpoint.name.replace("-", " ") + (f" of {status['steps']}" if status.get("steps") else "")
    if _broke_off(run):
        fate = f"failed ({status.get('error', '').rstrip('.')})" if state == "failed" else "was killed"
        raise UserError(
            f"{key}: the run {run.path} {fate}, and last saved at {step}. Start it again to finish it, or name "
            f"{checkpoint} to use that step."
        )
    if state and status.get("status") != "finished":
        log.info("The run %s is %s; this is its %s.", run.path, state, step)
    return checkpoint


def _broke_off(run: RunFolder) -> bool:
    return run.status().get("status") in ("failed", "running") and not run.is_in_use


def named_for_a_resume(path: str) -> str:
    """The newest checkpoint if `path` is a run that broke off, else `path`. What has begun from it is not refused."""
    run = RunFolder(path)
    newest = run.newest_checkpoint() if _broke_off(run) and is_vacant(run.final) else None
    return str(newest or path)


def saved_recipe(path: Path) -> dict[str, Any] | None:
    """The latest recipe of a run, or of the run that a `final/` or a checkpoint lies in; else a checkpoint's own."""
    run = RunFolder(path) if RunFolder(path).is_run else RunFolder.around(path)
    if run and (keys := recipe_in(run)):
        return migrate.saved_recipe(keys, run)[0]
    checkpoint = path if (path / MANIFEST).is_file() else run and run.newest_checkpoint()
    return Checkpoint(checkpoint).recipe if checkpoint else None


def foreign_files(path: Path) -> list[str]:
    """The files in a checkpoint's folder that distrain did not write."""
    if not path.is_dir():
        return [] if path.is_symlink() else [path.name]
    if checkpoint := try_to_open(path):
        return [name for name in files_in(path) if name != MANIFEST and name not in checkpoint.files]
    return [name for name in files_in(path) if not is_own_file(name)]


def is_own_file(name: str) -> bool:
    """Whether distrain writes a file of that name into a checkpoint."""
    return bool(_OWN_FILE.fullmatch(name))


def clear_after(folder: RunFolder, step: int) -> None:
    """Removes what a kill left half done, and sets aside the damaged checkpoints that were passed over."""
    for path in folder.checkpoints.glob(f"{UNFINISHED}*"):
        if _HALF_DONE.fullmatch(path.name):
            remove(path)
    for later, path in folder.saved_steps().items():
        if later > step:
            set_aside(path)


def prune(folder: RunFolder, config: CheckpointConfig, newest: Progress) -> None:
    remove(folder.origin)
    for step, path in list(folder.saved_steps().items())[: -config.keep]:
        is_best = newest.best and newest.best["step"] == step
        if is_best or (config.keep_every and step % config.keep_every == 0) or is_kept_for_good(path):
            continue
        if not path.is_symlink() and (foreign := foreign_files(path)):
            _say_kept(path, foreign[0])
        else:
            remove_atomically(path)


@functools.cache
def _say_kept(path: Path, foreign: str) -> None:
    log.warning("%s is not pruned, because it holds %s, which distrain did not write.", path, foreign)


def is_kept_for_good(path: Path) -> bool:
    """For another run's sake, or by its own recipe, since a resume may change `keep_every` or leave it out."""
    if _keep_marker(path).exists():
        return True
    checkpoint = try_to_open(path)
    keep_every = checkpoint.recipe["checkpoint"]["keep_every"] if checkpoint else None
    return bool(checkpoint and keep_every and checkpoint.progress.step % keep_every == 0)


def keep_for_good(path: Path, needed_by: Path) -> None:
    """Tells the checkpoint's run never to prune it."""
    _keep_marker(path).write_text(f"The run {needed_by} needs {path.name}.\n", encoding="utf-8")


def _keep_marker(path: Path) -> Path:
    return path.with_name(f".keep-{path.name}")


def may_be_pruned(path: Path) -> bool:
    """Whether the checkpoint belongs to a run that may yet go on and remove it."""
    run = RunFolder.around(path)
    return bool(run and run.status().get("status") != "finished" and not is_kept_for_good(path))
