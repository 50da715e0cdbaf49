"""Refuses a start at which something that the run reads could be removed or replaced."""

import shlex
from operator import attrgetter
from pathlib import Path

from distrain.checkpoint import store
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.recipe.saved import MODEL_KEYS
from distrain.runtime.run_folder import RunFolder
from distrain.training.setup import Job


def refuse_overwriting_inputs(recipe: Recipe, folder: RunFolder) -> None:
    may_name_a_run = (*MODEL_KEYS, "checkpoint.resume_from")
    for key in (*may_name_a_run, "model.config", "model.tokenizer", "data.chat_template"):
        if isinstance(path := attrgetter(key)(recipe), str):
            is_the_run = Path(path).expanduser().resolve() == folder.path.resolve() and folder.is_run
            if (is_the_run and key in may_name_a_run) or _is_a_result(path, folder):
                raise _would_remove(path, key)


def check_base_model(job: Job, folder: RunFolder, *, overwrite: bool, is_resume: bool) -> None:
    """Checkpoints leave frozen weights out, so the base model must outlast the run."""
    sources = job.spec.source.lineage() if job.spec.source and job.lazy_model.base else []
    for source in sources:
        if overwrite and _is_a_result(source.path, folder):
            raise _would_remove(source.path, "model.path")
        if not job.lazy_model.needs_base:
            continue
        if Path(source.path) == folder.path.resolve() and not is_resume:
            raise UserError(
                f"output_dir is the folder of the base model, {source.path}, which this run's result will need as it "
                "is. Choose another output_dir."
            )
        if source.checkpoint and store.may_be_pruned(source.checkpoint):
            export = f"distrain export {shlex.quote(str(source.checkpoint))} BASE"
            export += " --merge" if source.is_adapter else ""
            problem = f"The frozen weights come from {source.checkpoint}, which its unfinished run may yet prune."
            if not is_resume:
                raise UserError(f"{problem} Run `{export}`, and set model.path=BASE.")
            try:
                store.keep_for_good(source.checkpoint, folder.path.resolve())
            except OSError:
                raise UserError(
                    f"{problem} Copy that folder to a safe place, and name the copy in model.path."
                ) from None


def _is_a_result(path: str, folder: RunFolder) -> bool:
    """Both as it is written and resolved: removing a link also cuts the way to its target."""
    place, results = Path(path).expanduser(), (folder.final, folder.checkpoints)
    return any(
        place.resolve().is_relative_to(result.resolve()) or place.absolute().is_relative_to(result.absolute())
        for result in results
    )


def _would_remove(path: str, key: str) -> UserError:
    return UserError(f"--overwrite would remove {path}, which {key} reads. Choose another output_dir.")
