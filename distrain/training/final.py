"""Writes a finished run's `final/`. It is exported from a checkpoint, so that no engine has to gather its shards."""

import logging
from dataclasses import replace

import torch

from distrain.checkpoint import store
from distrain.checkpoint.format import DamagedCheckpoint, Progress
from distrain.models import result
from distrain.models.export import export
from distrain.models.source import locate
from distrain.models.spec import ModelSpec
from distrain.recipe import BestConfig
from distrain.runtime.files import is_vacant, unused_name
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def best_step(folder: RunFolder, progress: Progress, settings: BestConfig | None) -> int | None:
    """If the run has one, and its checkpoint is whole. The last step's has just been written, or verified."""
    if not (settings and (best := progress.best)):
        return None
    try:
        if best["step"] != progress.step:
            store.open_verified(folder.checkpoint(best["step"]), World(torch.device("cpu")))
    except DamagedCheckpoint as error:
        log.warning("%s It was the best; the result is made of the last step instead.", error)
        return None
    words = "The best %s is %.4f, at step %d" + ("." if best["step"] else ", before any training.")
    log.log(logging.INFO if best["step"] else logging.WARNING, words, settings.metric, best["value"], best["step"])
    return best["step"]


def write_final(folder: RunFolder, step: int, spec: ModelSpec, run_id: str) -> None:
    final = folder.final
    if not is_vacant(final) and not result.was_written_by(final, run_id):
        log.warning("%s is not this run's; it is now %s.", final, final.rename(unused_name(final)))
    if is_vacant(final):  # else a kill came between writing it and saying so in status.json
        base = spec.source  # a checkpoint from an earlier start may name its old place
        moved_base = base.path if base and not base.revision else None
        source = replace(locate(str(folder.checkpoint(step))), is_verified=True, moved_base=moved_base)
        export(source, spec, final, run_id=run_id)
