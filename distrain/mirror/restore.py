"""Fetches from the copy what a resume needs: the newest whole checkpoint, the best one, the logs and `final/`."""

import logging
from contextlib import suppress

from distrain.checkpoint import MANIFEST
from distrain.checkpoint.format import Checkpoint, DamagedCheckpoint
from distrain.errors import UserError
from distrain.mirror.run_copy import RunCopy
from distrain.recipe.saved import value_at
from distrain.results import result
from distrain.runtime.files import building, is_vacant, write_atomically
from distrain.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)


def restore(copy: RunCopy, folder: RunFolder) -> None:
    """If the copy is further on than the folder. After a kill in here, the next start fetches the rest."""
    own_step = max(folder.saved_steps(), default=-1)
    later = [step for step in copy.steps if step > own_step]
    if not later:
        return
    status = copy.status()
    if status:  # first: it shows whose the logs are
        folder.write_status(status | {key: value for key, value in folder.status().items() if key == "recipe"})
        for name in copy.logs:
            write_atomically(folder.path / name, copy.remote.read(name))
    whole = next((step for step in reversed(later) if _fetch_with_its_best(copy, step, folder)), own_step)
    if whole < 0:
        raise UserError(
            f"No checkpoint in {copy.remote.label} is whole. Restore one there, or start again with --overwrite."
        )
    for step in later:
        if step > whole:  # or it would pass for copied when that step is saved again
            copy.remove_checkpoint(step)
    if status.get("status") == "finished" and whole == later[-1] and is_vacant(folder.final):
        _fetch_final(copy, folder)


def _fetch_with_its_best(copy: RunCopy, step: int, folder: RunFolder) -> bool:
    best = value_at(copy.manifest(step), "progress.best.step")
    if best != step and best in copy.steps and not folder.checkpoint(best).exists():
        _fetch(copy, best, folder)
    return folder.checkpoint(step).exists() or _fetch(copy, step, folder)


def _fetch(copy: RunCopy, step: int, folder: RunFolder) -> bool:
    """Returns whether it is whole. Only then does it get its name."""
    log.info("fetching step %d from %s", step, copy.remote.label)
    try:
        with building(folder.checkpoint(step)) as unfinished:
            copy.download_checkpoint(step, [MANIFEST, *copy.manifest(step).get("files", ())], unfinished)
            if damaged := Checkpoint(unfinished).damaged_files():
                raise DamagedCheckpoint(unfinished, damaged[0])
    except DamagedCheckpoint:
        log.warning("Step %d in %s is damaged, and is passed over.", step, copy.remote.label)
        return False
    return True


def _fetch_final(copy: RunCopy, folder: RunFolder) -> None:
    """One that is damaged is left out, so the run writes it again from its checkpoint."""
    with suppress(DamagedCheckpoint), building(folder.final) as unfinished:
        copy.download_final(unfinished)
        if damage := result.damage(unfinished):
            raise DamagedCheckpoint(unfinished, damage)
