"""Writes a finished run's `final/`. It is exported from a checkpoint, so that no engine has to gather its shards."""

import logging
import shlex
from dataclasses import replace

import torch

from distrain.checkpoint import store
from distrain.checkpoint.format import DamagedCheckpoint, Progress
from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.source import locate
from distrain.models.spec import ModelSpec
from distrain.modules.vision import part_of
from distrain.recipe import BestConfig
from distrain.results import result
from distrain.results.export import export
from distrain.runtime.files import is_vacant, unused_name
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def best_step(folder: RunFolder, progress: Progress, settings: BestConfig | None) -> int | None:
    """If the run has one. Its checkpoint must be whole; the last step's has just been written, or verified."""
    if not (settings and (best := progress.best)):
        return None
    try:
        if best["step"] != progress.step:
            store.open_verified(folder.checkpoint(best["step"]), World(torch.device("cpu")))
    except DamagedCheckpoint as error:
        last = shlex.quote(str(folder.checkpoint(progress.step)))
        raise UserError(
            f"{error} It is the best step, which final/ is made of. Restore it and run the same command, or take the "
            f"last step with `distrain export {last} OUT`."
        ) from None
    words = "The best %s is %.4f, at step %d" + ("." if best["step"] else ", before any training.")
    log.log(logging.INFO if best["step"] else logging.WARNING, words, settings.metric, best["value"], best["step"])
    return best["step"]


def write_final(folder: RunFolder, step: int, spec: ModelSpec, run_id: str, *, adapter_only: bool = False) -> None:
    final = folder.final
    if not is_vacant(final) and not result.was_written_by(final, run_id):
        log.warning("%s is not this run's; it is now %s.", final, final.rename(unused_name(final)))
    if is_vacant(final):  # else a kill came between writing it and saying so in status.json
        base = spec.source  # a checkpoint from an earlier start may name its old place
        moved_base = base.path if base and not base.revision else None
        source = replace(locate(str(folder.checkpoint(step))), is_verified=True, moved_base=moved_base)
        lazy_model = export(source, spec, final, adapter_only=adapter_only, run_id=run_id)
        if lazy_model.adapter:
            _report_untrained_adapters(lazy_model, spec)


def _report_untrained_adapters(lazy_model: LazyModel, spec: ModelSpec) -> None:
    """A `lora_B` starts at zero, and stays there without a gradient. If none moved, the learning rate was zero.

    A tower's are left out, since many models take their features from before its last layer.
    """
    lazy_model.freeze(spec.recipe.freeze)
    names = [name for name in lazy_model.trainable if ".lora_B." in name and not part_of(lazy_model.model, name)]
    untrained = [name for name in names if not lazy_model.value(name).any()]
    if untrained and len(untrained) < len(names):
        log.warning(
            "%d of %d adapters never trained, such as that of %s: no row passed through their layers, or the model "
            "reads those weights directly.",
            *(len(untrained), len(names), untrained[0].removeprefix("base_model.model.").partition(".lora_B")[0]),
        )
