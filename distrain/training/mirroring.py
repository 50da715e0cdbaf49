"""A run's part in `checkpoint.mirror`: whose the copy is, whether to resume from it, and the wait for it at the end."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from distrain.checkpoint.identity import Identity
from distrain.errors import RunError, UserError
from distrain.mirror.background import BackgroundUploads
from distrain.mirror.restore import restore
from distrain.mirror.run_copy import RunCopy
from distrain.mirror.upload import Upload
from distrain.recipe import Recipe
from distrain.recipe.saved import as_started, changes, listed_changes, saved_form, value_at
from distrain.runtime import restarts
from distrain.runtime.files import is_vacant
from distrain.runtime.object_store import Remote, StoreError
from distrain.runtime.run_folder import RunFolder
from distrain.training.ownership import Ownership

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_AFTER_A_FAILURE = 20
_SECONDS_TO_RELEASE = 5
_SECONDS_TO_REQUEUE = 30
_ANOTHER_PLACE = "Choose an output_dir of another name, or another checkpoint.mirror"


class NoMirror:
    """That of a run without the key, and of every rank but the first."""

    def is_restarted_job(self) -> bool:
        return False

    def claim(self, *, overwrite: bool) -> None: ...

    def clear(self) -> None: ...

    def start(self) -> None: ...

    def wake(self) -> None: ...

    def finish(self, seconds: float | None = None) -> None: ...

    def close(self) -> None: ...


class Mirror(NoMirror):
    """A start calls `claim`, `start` once the folder is ready, `wake` after each save, `finish`, and `close`."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe, self._folder = recipe, folder
        self._uploads: BackgroundUploads | None = None
        self._known_copy: RunCopy | None = None
        self._has_begun = False

    @property
    def _copy(self) -> RunCopy:
        """Opened at its first use, where every rank hears of an error."""
        if self._known_copy is None:
            place, name = self._recipe.checkpoint.mirror or "", Path(os.path.abspath(self._folder.path)).name  # noqa: PTH100
            remote = Remote(place, name)
            if remote.local_path and remote.local_path.resolve().is_relative_to(self._folder.path.resolve()):
                raise UserError(
                    f"checkpoint.mirror: the copy would be {remote.label}, in output_dir. Name another place."
                )
            self._known_copy = RunCopy(remote)
        return self._known_copy

    def is_restarted_job(self) -> bool:
        """A job that is requeued on another node may find no folder to tell it that."""
        if not any(restarts.job_attempts().values()):
            return False
        self._ask(self._copy.refresh)
        return restarts.is_restart_of(self._ask(self._copy.status).get("jobs", {}))

    def claim(self, *, overwrite: bool) -> None:
        """Takes the copy for this run, and fetches it if it is further on than the folder.

        An outage holds up only a start that cannot tell without the store where to begin.
        """
        Ownership(self._folder, self._recipe).claim(overwrite=overwrite)  # a restore must replace nothing foreign
        copy, knows_its_start = self._copy, bool(self._own_run_id()) and not overwrite
        try:
            copy.remote.unless_silent(lambda: self._check(overwrite))
            knows_its_start |= not copy.steps and not overwrite
            copy.remote.unless_silent(lambda: self._take(overwrite))
            if not overwrite and not self._is_finished:
                knows_its_start &= max(copy.steps, default=-1) <= max(self._folder.saved_steps(), default=-1)
                restore(copy, self._folder)
        except StoreError as error:
            if error.is_lasting or not knows_its_start:
                raise self._unusable(error) from None
            log.warning("The mirror %s fails: %s. The run starts, and it is tried again.", copy.remote.label, error)

    def _take(self, overwrite: bool) -> None:
        self._copy.lease.take()
        self._check(overwrite)  # again, as the last holder may have written until now

    def _check(self, overwrite: bool) -> None:
        copy, own_id = self._copy, self._own_run_id()
        copy.refresh()
        label = copy.remote.label
        if foreign := copy.foreign_file():
            raise UserError(f"{label} holds {foreign}, which no distrain run wrote. {_ANOTHER_PLACE}.")
        if not copy.steps and copy.final_notes().get("run_id") not in (None, own_id):
            raise UserError(
                f"{label} holds a run's final/, and no checkpoint to go on from. {_ANOTHER_PLACE}; or remove that copy."
            )
        theirs = next(filter(None, map(copy.identity, reversed(copy.steps))), None)
        if theirs is None or theirs.run_id == own_id:
            return
        if own_id or (overwrite and not self._has_same_output_dir(theirs)):
            raise UserError(f"{label} holds the copy of another run. {_ANOTHER_PLACE}; or remove that copy.")
        if not overwrite and (lines := self._differences_from(theirs)):
            raise UserError(
                f"{label} holds the copy of a run with different settings:{listed_changes(lines)}\n"
                f"Change them back to go on from it. {_ANOTHER_PLACE}, to keep it; --overwrite replaces it."
            )

    def _differences_from(self, theirs: Identity) -> list[str]:
        """Before anything is fetched. The resume compares `train.best`, the data and the models."""
        recipe = as_started(self._recipe, theirs.recipe, theirs.unset)
        return [line for line in changes(theirs.recipe, saved_form(recipe)) if not line.startswith("train.best")]

    def _has_same_output_dir(self, theirs: Identity) -> bool:
        return RunFolder(value_at(theirs.recipe, "output_dir")).path.resolve() == self._folder.path.resolve()

    def _own_run_id(self) -> str | None:
        """None until the run has begun, or has something to lose."""
        if not (self._has_begun or self._folder.saved_steps() or self._is_finished):
            return None
        return Ownership(self._folder, self._recipe).run_id

    @property
    def _is_finished(self) -> bool:
        return self._folder.status().get("status") == "finished" and not is_vacant(self._folder.final)

    def clear(self) -> None:
        """For --overwrite, before the folder is cleared: a kill in between must not leave only the copy."""
        self._ask(self._copy.clear)

    def _ask(self, request: Callable[[], T]) -> T:
        try:
            return self._copy.remote.unless_silent(request)
        except StoreError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: StoreError) -> Exception:
        cause = f"checkpoint.mirror: cannot use {self._copy.remote.label}: {error}."
        if error.is_lasting:
            return UserError(f"{cause} Check that the bucket exists, and that your credentials may list and write it.")
        return RunError(
            f"{cause} It may hold the run to go on from, so start again when it answers, or correct the URL. "
            "checkpoint.mirror=null starts without it."
        )

    def start(self) -> None:
        copy, side_files = self._copy, Ownership(self._folder, self._recipe).own_side_files
        upload = Upload(self._folder, copy, self._recipe.checkpoint, side_files)
        is_claimed, self._has_begun = copy.lease.is_taken, True

        def claim_and_upload() -> None:
            nonlocal is_claimed
            if not is_claimed:  # the store was down at the start
                self._check(overwrite=False)
                self._take(overwrite=False)
                is_claimed = True
            upload.run()

        log.info("mirrored to %s", copy.remote.label)
        self._uploads = BackgroundUploads(copy.remote, claim_and_upload)

    def wake(self) -> None:
        if self._uploads:
            self._uploads.wake()

    def finish(self, seconds: float | None = None) -> None:
        """Waits until the copy is up to date, with a limit, and notes in status.json whether it is."""
        uploads, self._uploads = self._uploads, None
        if uploads is None:
            return
        failure, label = uploads.finish(seconds or self._seconds_to_wait()), self._copy.remote.label
        if failure:
            log.warning(
                "The copy in %s is not up to date: %s. %s is whole; the same command goes on copying it.",
                *(label, failure, self._folder.path),
            )
        else:
            log.info("The copy in %s is up to date.", label)
        with suppress(OSError):
            self._folder.write_status(self._folder.status() | {"mirror": "behind" if failure else "up to date"})

    def _seconds_to_wait(self) -> float:
        """A Slurm job must end before its time limit, or it is not requeued."""
        seconds, job_ends = 60 * self._recipe.checkpoint.mirror_wait_minutes, os.environ.get("SLURM_JOB_END_TIME")
        return min(seconds, max(1, int(job_ends) - time.time() - _SECONDS_TO_REQUEUE)) if job_ends else seconds

    def close(self) -> None:
        if self._uploads:
            self._uploads.abandon()
        if copy := self._known_copy:
            copy.lease.stop_renewing()
            with suppress(StoreError):
                copy.remote.unless_silent(copy.lease.release, _SECONDS_TO_RELEASE)


@contextmanager
def mirror_of(recipe: Recipe, folder: RunFolder, rank: int) -> Iterator[NoMirror]:
    """Enter it with the folder locked. What a failing run has saved is still copied, if that is quick."""
    mirror = Mirror(recipe, folder) if recipe.checkpoint.mirror and rank == 0 else NoMirror()
    try:
        yield mirror
    except Exception:
        mirror.finish(_SECONDS_AFTER_A_FAILURE)
        raise
    finally:
        mirror.close()
