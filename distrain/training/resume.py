"""Finds where a run goes on from, and refuses to go on with another recipe or other data."""

import logging
from dataclasses import dataclass
from pathlib import Path

from distrain.checkpoint import store
from distrain.checkpoint.format import MANIFEST, Checkpoint, Progress
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.recipe.saved import changes, refuse_changes, saved_form
from distrain.runtime.files import read_json
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)

# A branch may change anything else: these decide which tensors there are, and what the token ids mean.
_FIXED_IN_A_BRANCH = ("model.", "optim.name")


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    is_branch: bool = False
    is_finished: bool = False

    @property
    def progress(self) -> Progress | None:
        return self.checkpoint.progress if self.checkpoint else None


def find_start(recipe: Recipe, folder: RunFolder, world: World, *, overwrite: bool) -> Start:
    if overwrite:
        _refuse_overwriting_own_input(recipe, folder)
    else:
        is_finished = world.on_rank0(lambda: folder.status().get("status") == "finished" and folder.final.is_dir())
        if is_finished:
            last = Checkpoint(newest) if (newest := folder.newest_checkpoint()) else None
            before = last.recipe if last else read_json(folder.recipe_file)
            refuse_changes(changes(before, saved_form(recipe)), folder.path)
            return Start(last, is_finished=True)
        if checkpoint := store.newest_whole(folder, world):
            refuse_changes(changes(checkpoint.recipe, saved_form(recipe)), folder.path)
            return Start(checkpoint)
    if recipe.checkpoint.resume_from:
        return Start(_branch_point(recipe, world), is_branch=True)
    return Start()


def refuse_other_content(start: Start, fingerprints: dict[str, str], folder: RunFolder) -> None:
    if start.checkpoint is None:
        return
    before = start.checkpoint.fingerprints
    labels = [label for label in before | fingerprints if before.get(label) != fingerprints.get(label)]
    if start.is_branch:
        for label in ("tokenizer", "base model"):
            if label in labels and label in before and label in fingerprints:
                raise UserError(
                    f"checkpoint.resume_from: the {label} is not the one that {start.checkpoint.path} was trained "
                    "with. Name that one in the recipe."
                )
        return
    verbs = {(True, True): "its content has changed", (True, False): "it is gone", (False, True): "it is new"}
    refuse_changes([f"{label}: {verbs[label in before, label in fingerprints]}" for label in labels], folder.path)


def _branch_point(recipe: Recipe, world: World) -> Checkpoint:
    place = Path(recipe.checkpoint.resume_from or "").expanduser()
    if (place / MANIFEST).is_file():
        checkpoint: Checkpoint | None = store.open_verified(place, world)
    else:
        checkpoint = store.newest_whole(RunFolder(place), world)
    if checkpoint is None:
        raise UserError(f"checkpoint.resume_from: {place} holds no checkpoint. Name a run, or its checkpoints/step-N.")
    # The tokenizer is compared by its content, once it is loaded.
    lines = [line for line in changes(checkpoint.recipe, saved_form(recipe)) if not line.startswith("model.tokenizer")]
    if fixed := [line for line in lines if line.startswith(_FIXED_IN_A_BRANCH)]:
        listed = "".join(f"\n  {line}" for line in fixed)
        raise UserError(
            f"checkpoint.resume_from needs the same model and optimizer:{listed}\n"
            f"To take only the weights, use model.path={place}."
        )
    return checkpoint


def _refuse_overwriting_own_input(recipe: Recipe, folder: RunFolder) -> None:
    inputs = {f"model.{key}": getattr(recipe.model, key) for key in ("path", "config", "tokenizer")}
    inputs |= {"data.chat_template": recipe.data.chat_template, "checkpoint.resume_from": recipe.checkpoint.resume_from}
    doomed = (folder.final.resolve(), folder.checkpoints.resolve())
    for key, path in inputs.items():
        place = Path(path).expanduser().resolve() if isinstance(path, str) else None
        is_the_run = place == folder.path.resolve() and key in ("model.path", "checkpoint.resume_from")
        if place and (is_the_run or any(place.is_relative_to(part) for part in doomed)):
            raise UserError(f"--overwrite would remove {path}, which {key} reads. Choose another output_dir.")
