"""A run's `checkpoints/` folder: which checkpoint to resume from, and which to keep."""

import logging
import shutil
from pathlib import Path

from distrain.checkpoint.format import Checkpoint, DamagedCheckpoint
from distrain.errors import UserError
from distrain.runtime.files import UNFINISHED, remove_atomically
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)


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
            log.warning("%s Going back to the one before it.", error)
    return None


def clear_after(folder: RunFolder, step: int) -> None:
    """Remove what a kill left half done, and set aside the damaged checkpoints that were passed over."""
    for path in folder.checkpoints.glob(f"{UNFINISHED}*"):
        shutil.rmtree(path)
    for later, path in folder.saved_steps().items():
        if later > step:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def prune(folder: RunFolder, keep: int, keep_every: int | None) -> None:
    for step, path in list(folder.saved_steps().items())[:-keep]:
        if keep_every and step % keep_every == 0:
            continue
        if not _was_saved_for_good(path, step):
            remove_atomically(path)


def _was_saved_for_good(path: Path, step: int) -> bool:
    """By its own recipe, since a resume may change `keep_every` or leave it out."""
    try:
        keep_every = Checkpoint(path).recipe["checkpoint"]["keep_every"]
    except DamagedCheckpoint:
        return False
    return bool(keep_every) and step % keep_every == 0
