"""Which files in `output_dir` are this run's. distrain removes or replaces only what it can prove that it wrote.

A name proves nothing. The proof is in the content: the run id, or the list of files that a folder carries.
"""

import os
import re
import uuid
from pathlib import Path
from typing import Any, NoReturn

import xxhash

from distrain.checkpoint import MANIFEST, migrate, store
from distrain.checkpoint.format import Checkpoint, file_digest
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.recipe.saved import saved_form
from distrain.results import result
from distrain.runtime.files import (
    is_vacant,
    json_object_in,
    json_text,
    remove,
    remove_atomically,
    remove_partials,
    sampled_digest,
    unused_name,
    write_atomically,
)
from distrain.runtime.run_folder import RunFolder

_HEAD_BYTES = 1 << 16
_FIELD_OF_OUR_METRICS = re.compile(rb'^\{"step": (0, |\d+, .*"(skipped|eval_tokens)": )', re.MULTILINE)
_OUR_SAMPLE = re.compile(rb'\{"step": \d+, "(prompt|row)": ')


class Ownership:
    """What a run folder holds at a start, and whose it is. Only rank 0 has one."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self.folder, self.recipe, self.status = folder, recipe, folder.status()
        self.checkpoints = {path: store.try_to_open(path) for path in folder.saved_steps().values()}
        readable = [checkpoint for checkpoint in self.checkpoints.values() if checkpoint]
        self.newest = readable[-1] if readable else None
        self.holds_a_run = "run_id" in self.status or bool(readable)
        self.run_id: str | None = self.status.get("run_id") or (self.newest.run_id if self.newest else None)

    def claim(self, *, overwrite: bool) -> str:
        """Refuses a folder in which anything else lies where the run writes. Returns the run's id."""
        self._check_status()
        self._check_metrics()
        for file, is_needed in [
            (self.folder.samples_file, self.recipe.log.samples),
            (self.folder.rollouts_file, self.recipe.objective.takes_prompts),
            (self.folder.reference_file, self.recipe.objective.has_reference),
        ]:
            if is_needed and file.exists() and file not in self.own_side_files():
                self._refuse(file)
        for path, checkpoint in self.checkpoints.items():
            self._check_checkpoint(path, checkpoint, overwrite)
        self._check_final(overwrite)
        return self.run_id if self.run_id and not overwrite else uuid.uuid4().hex[:12]

    def _check_status(self) -> None:
        file = self.folder.status_file
        is_damaged = self.newest and not json_object_in(file)
        if file.exists() and not self.status and not is_damaged:
            self._refuse(file)

    def _check_metrics(self) -> None:
        file = self.folder.metrics_file
        head = _head(file)
        is_ours = b"\n" not in head or _FIELD_OF_OUR_METRICS.search(head)
        if file.exists() and not (self.holds_a_run and is_ours):
            self._refuse(file)

    def own_side_files(self) -> list[Path]:
        """Of the files that only some runs write, those that are there and are this run's."""
        logs, reference = (self.folder.samples_file, self.folder.rollouts_file), self.folder.reference_file
        is_ours = {log: bool(_OUR_SAMPLE.match(head := _head(log))) or not head for log in logs}
        is_ours[reference] = names_run(reference, self.run_id or "")
        return [file for file in is_ours if self.run_id and file.is_file() and is_ours[file]]

    def _check_checkpoint(self, path: Path, checkpoint: Checkpoint | None, overwrite: bool) -> None:
        if checkpoint is None and (not self.holds_a_run or store.foreign_files(path)):
            self._refuse(path)
        if checkpoint and not self._is_this_runs(checkpoint, overwrite):
            self._refuse(path, "which another run wrote")
        if overwrite and not path.is_symlink() and (foreign := store.foreign_files(path)):
            self._refuse(path / foreign[0])

    def _is_this_runs(self, checkpoint: Checkpoint, overwrite: bool) -> bool:
        if "run_id" in self.status:
            return checkpoint.run_id == self.run_id
        # Checkpoints that were copied into a new folder are adopted by a resume, but not by --overwrite.
        return not overwrite or RunFolder(checkpoint.recipe["output_dir"]).path.resolve() == self.folder.path.resolve()

    def _check_final(self, overwrite: bool) -> None:
        final, newest = self.folder.final, self.newest and self.newest.progress
        is_past_last_step = newest and (newest.step == self.status.get("steps") or newest.finished_by)
        is_free = is_vacant(final) and (
            self.holds_a_run or not final.is_dir() or final.is_symlink() or final.is_mount()
        )
        if is_free or (not overwrite and (self.status.get("status") == "finished" or is_past_last_step)):
            return  # it stays, or is set aside if it is damaged
        if not (self.holds_a_run and result.was_written_by(final, self.run_id)):
            self._refuse(final, "which no distrain run wrote there")
        if not overwrite:
            raise UserError(
                f"{final} is a result without its last checkpoint, and training would replace it. Choose another "
                f"output_dir; with model.path={final} the new run starts from it. --overwrite starts again here."
            )
        if not final.is_symlink() and (foreign := result.foreign_files(final)):
            self._refuse(final / foreign[0])

    def _refuse(self, path: Path, whose: str = "which no distrain run wrote") -> NoReturn:
        raise UserError(
            f"{self.folder.path} holds {path.relative_to(self.folder.path)}, {whose}, and this run would replace it. "
            "Move it away, or choose another output_dir."
        )

    def write_recipe(self, status: dict[str, Any]) -> dict[str, Any]:
        """Returns its record for status.json, which tells the saved recipe from a file of the user's.

        `status` is written first, and vouches for the old text and the new, since a kill may leave either.
        """
        text = json_text(saved_form(self.recipe)).encode()
        path = self._place_for_recipe()
        before = _recipe_record(path) if path.exists() else {"file": path.name}
        self.folder.write_status(status | {"recipe": before | {"next": xxhash.xxh3_64_hexdigest(text)}})
        write_atomically(path, text, private=True)  # no redaction finds every secret in a shell line
        return _recipe_record(path)

    def _place_for_recipe(self) -> Path:
        """recipe.json, unless that is the user's own file, or one that the user has edited."""
        for path in (self.folder.recipe_file, self.folder.default_recipe_file):
            if not path.exists() or self._wrote_recipe(path):
                return path
        return unused_name(self.folder.resolved_recipe_file)

    def _wrote_recipe(self, path: Path) -> bool:
        if not os.access(path, os.R_OK):  # another user started the run, and only its owner may read that file
            return False
        if record := self.status.get("recipe"):
            is_same = record.get("digest") == sampled_digest([path]) or record.get("next") == file_digest(path)
            return record["file"] == path.name and is_same
        return migrate.is_unrecorded_recipe(self.folder, path)

    def clear(self) -> None:
        """For --overwrite, once `claim` has passed. status.json stays until it is replaced: it proves the rest."""
        folder = self.folder
        set_aside = [path for path in folder.checkpoints.glob("damaged-step-*") if not store.foreign_files(path)]
        for path in [*self.checkpoints, *set_aside, *([] if is_vacant(folder.final) else [folder.final])]:
            remove_atomically(path)
        for path in [*self._logs(), *self.own_side_files(), folder.metrics_file]:
            remove(path)

    def _logs(self) -> list[Path]:
        if not self.run_id:
            return []
        events = [path for path in self.folder.tensorboard.glob("events.out.tfevents.*") if self._wrote_events(path)]
        traces = [path for path in self.folder.trace_files() if names_run(path, self.run_id)]
        return [*self.folder.wandb.glob(f"*run-*-{self.run_id}"), *events, *traces]

    def _wrote_events(self, path: Path) -> bool:
        return path.name.endswith(f".{self.run_id}") or migrate.is_unmarked_events(path)


def remove_partial_files(folder: RunFolder) -> None:
    """Removes what a kill has left of the run's atomic writes. Call it while holding the folder's lock."""
    recipes = {folder.recipe_file, folder.default_recipe_file, folder.resolved_recipe_file}
    manifests = [path / MANIFEST for path in folder.saved_steps().values()]
    logs = [folder.metrics_file, folder.samples_file, folder.rollouts_file]
    references = [folder.reference_file, folder.unfinished_reference_file]
    for path in [folder.status_file, folder.identity_file, *references, *recipes, *logs, *manifests]:
        remove_partials(path)


def _recipe_record(path: Path) -> dict[str, Any]:
    return {"file": path.name, "digest": sampled_digest([path])}


def names_run(path: Path, run_id: str) -> bool:
    return run_id.encode() in _head(path)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
