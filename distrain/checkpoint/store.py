"""A run's `checkpoints/` folder: which checkpoint to resume from, and which to keep."""

import logging
import re
import shutil
from pathlib import Path

from distrain.checkpoint.format import Checkpoint, DamagedCheckpoint
from distrain.errors import UserError
from distrain.runtime.world import World

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
UNFINISHED = ".unfinished-"  # prefixes a folder that is being written or removed


def saved_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    found = {int(path.name[5:]): path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)}
    return dict(sorted(found.items()))


def open_verified(path: Path, world: World) -> Checkpoint:
    """Opens a checkpoint after the ranks have, between them, read all of it."""
    checkpoint = Checkpoint(path)
    damaged = [name for share in world.gather(checkpoint.damaged_files(world.rank, world.size)) for name in share]
    if damaged:
        raise DamagedCheckpoint(path, f"{', '.join(damaged[:3])} is missing or has changed since it was written")
    return checkpoint


def newest_whole(folder: Path, world: World) -> Checkpoint | None:
    paths = world.on_rank0(lambda: list(saved_steps(folder).values()))
    for path in reversed(paths):
        try:
            return open_verified(path, world)
        except DamagedCheckpoint as error:
            if path == paths[0]:
                raise UserError(f"{error} No whole one is left: restore it, or start again with --overwrite.") from None
            log.warning("%s Going back to the one before it.", error)
    return None


def clear_after(folder: Path, step: int) -> None:
    """Remove what a kill left half done, and set aside the damaged checkpoints that were passed over."""
    for path in folder.glob(f"{UNFINISHED}*"):
        shutil.rmtree(path)
    for later, path in saved_steps(folder).items():
        if later > step:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def prune(folder: Path, keep: int, keep_every: int | None) -> None:
    for step, path in list(saved_steps(folder).items())[:-keep]:
        if keep_every and step % keep_every == 0:
            continue
        if not _was_saved_for_good(path, step):
            remove(path)


def _was_saved_for_good(path: Path, step: int) -> bool:
    """By its own recipe, since a resume may change `keep_every` or leave it out."""
    try:
        keep_every = Checkpoint(path).recipe["checkpoint"]["keep_every"]
    except DamagedCheckpoint:
        return False
    return bool(keep_every) and step % keep_every == 0


def remove(path: Path) -> None:
    """Renames first, so that a kill never leaves half a folder under the name of a whole one."""
    doomed = path.with_name(f"{UNFINISHED}old-{path.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))
