"""What a start would take over from earlier work, for commands that show a run without starting it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from distrain.checkpoint import MANIFEST, store
from distrain.checkpoint.format import Checkpoint, Progress
from distrain.data import Corpus, ModelLimits, TrainRows, changed_content, prepare_corpus, store_datasets
from distrain.errors import UserError
from distrain.models.spec import may_have_mtp_layers, model_limits
from distrain.optim.schedule import RunLength, run_length
from distrain.recipe import Recipe
from distrain.recipe.saved import as_started, changes, saved_form
from distrain.recipe.stages import at_step, total_over
from distrain.runtime.run_folder import RunFolder
from distrain.training.branching import progress_of_a_branch
from distrain.training.setup.preparing import data_fingerprints, limits_after

_ORDER_KEYS = ("data.", "seed", "train.global_batch_size")


class WouldStart(NamedTuple):
    """A recipe with what a resume keeps or a branch inherits, and where its run would go on from."""

    recipe: Recipe
    limits: ModelLimits
    progress: Progress
    own: Checkpoint | None  # the newest in `output_dir`, also where the recipe no longer matches it

    def corpus(self) -> Corpus:
        return prepare_corpus(self.recipe, self.limits, positions=self.progress.data)

    def length(self, rows: TrainRows) -> RunLength:
        step, cursor = self.progress.step, self.progress.cursor
        return run_length(self.recipe.train, rows.rows_per_epoch, rows.mean_length, step, cursor)

    def changes_to_the_rows(self, corpus: Corpus) -> list[str]:
        """How this recipe and its files differ from those of the run in `output_dir`, as far as it decides the rows."""
        if not self.own:
            return []
        keys = [line for line in changes(self.own.recipe, saved_form(self.recipe)) if line.startswith(_ORDER_KEYS)]
        before = data_fingerprints(self.own.fingerprints) | {"tokenizer": corpus.fingerprints["tokenizer"]}
        return keys or changed_content(before, corpus.fingerprints)

    def ids_of_step(self, rows: TrainRows, step: int) -> np.ndarray:
        """The rows that a step of the run took, or will take."""
        train, progress, length = self.recipe.train, self.progress, self.length(rows)
        if step > length.steps:
            raise UserError(f"The run has {length.steps:,} steps, so there is no step {step:,}. Name an earlier one.")
        if step <= rows.since_step and progress.origin:
            raise UserError(
                f"Step {step:,} is from before this branch began. Use the recipe of {progress.origin['path']}."
            )
        if step > progress.step:
            cursor = progress.cursor + total_over(train.global_batch_size, progress.step, step - 1)
        else:
            cursor, expected = rows.cursor_before(step), rows.cursor_before(progress.step + 1)
            if progress.cursor != (expected if train.steps else min(expected, length.rows)):
                raise UserError("Not all steps of this run took their rows from data.train, so theirs are unknown.")
        return rows.pick(cursor, min(at_step(train.global_batch_size, step), length.rows - cursor))


def as_it_would_start(recipe: Recipe) -> WouldStart:
    """No weights are read."""
    recipe = store_datasets(recipe)
    newest = RunFolder(recipe.output_dir).newest_checkpoint()
    own = store.try_to_open(newest) if newest else None
    if own:
        resumed = as_started(recipe, own.recipe, own.identity.unset)
        if not changes(own.recipe, saved_form(resumed)):  # else it can only start again
            limits = model_limits(resumed.model, has_mtp=may_have_mtp_layers(resumed))
            return WouldStart(resumed, limits_after(own, limits, resumed, is_branch=False), own.progress, own)
    origin = None
    if recipe.checkpoint.resume_from:
        place = Path(recipe.checkpoint.resume_from).expanduser()
        path = place if (place / MANIFEST).is_file() else RunFolder(place).newest_checkpoint()
        origin = store.try_to_open(path) if path else None
    progress = progress_of_a_branch(origin, origin.path, recipe) if origin else Progress()
    limits = model_limits(recipe.model, has_mtp=may_have_mtp_layers(recipe))
    return WouldStart(recipe, limits_after(origin, limits, recipe, is_branch=True), progress, own)
