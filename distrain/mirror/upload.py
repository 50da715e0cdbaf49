"""Brings the copy up to date with the run's folder, while training goes on and prunes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrain.checkpoint import MANIFEST, NOTES, store
from distrain.mirror.run_copy import STATUS, RunCopy
from distrain.recipe import CheckpointConfig
from distrain.recipe.saved import value_at
from distrain.results import result
from distrain.runtime.files import json_object_in, json_object_of, json_text, remove
from distrain.runtime.run_folder import RunFolder


class _Pruned(Exception):
    """A checkpoint went before it could be held. So a newer one has been saved, and the next upload takes that."""


@dataclass(frozen=True)
class _Held:
    """A local checkpoint whose files outlast its pruning."""

    step: int
    text: bytes  # of its manifest, which a later step may replace
    manifest: dict[str, Any]
    folder: Path


@dataclass
class Upload:
    """The order of its writes keeps the copy resumable wherever it is cut short."""

    folder: RunFolder
    copy: RunCopy
    config: CheckpointConfig
    side_files: Callable[[], list[Path]]

    def __post_init__(self) -> None:
        self._sent: dict[Path, tuple[int, int]] = {}  # the size and time of each log when it was last sent
        self._status: dict[str, Any] = {}

    def run(self) -> None:
        status = self.folder.status()  # now, so that it claims nothing that the copy lacks
        status.pop("mirror", None)
        self.copy.refresh(is_own=True)
        is_finished = status.get("status") == "finished"
        if not self._status and not (is_finished and self.copy.status()):
            # It marks the folder as a run's, and names the job for a requeue. The copy is not finished yet.
            self._send_status(status | {"status": "running"} if is_finished else status)
        remove(self.folder.being_mirrored)
        try:
            self._send_checkpoints()
        except _Pruned:
            return
        if is_finished:
            self._send_final()
        self._send_status(status)

    def _send_checkpoints(self) -> None:
        steps = list(self.folder.saved_steps())
        if not steps:
            return
        *older, newest = steps
        is_ahead = newest < max(self.copy.steps, default=0)  # as after a local checkpoint was damaged
        with ExitStack() as holding:
            last = holding.enter_context(self._holding(newest))
            best = value_at(last.manifest, "progress.best.step")
            if best in older:  # first: a resume from the newest needs it for final/
                self._send(holding.enter_context(self._holding(best)))
            self._send(last, before_manifest=(lambda: None) if is_ahead else self._send_logs)
        for step in reversed(older):
            has_newer = self.folder.newest_checkpoint() != self.folder.checkpoint(newest)
            if step not in self.copy.steps and (not has_newer or store.is_kept_for_good(self.folder.checkpoint(step))):
                with suppress(_Pruned), self._holding(step) as held:
                    self._send(held)
        if not is_ahead and self.copy.steps:
            self._prune()

    @contextmanager
    def _holding(self, step: int) -> Iterator[_Held]:
        """Hard links, where the file system has them. Elsewhere a pruning can cost an upload, but never the copy."""
        path, links = self.folder.checkpoint(step), self.folder.being_mirrored / str(step)
        text, folder = b"", links
        try:
            text = (path / MANIFEST).read_bytes()
            for name in json_object_of(text).get("files", ()):
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path / name, links / name)
        except OSError:
            folder = path
        try:
            if folder == path and not path.exists():
                raise _Pruned
            yield _Held(step, text, json_object_of(text), folder)
        finally:
            remove(links)

    def _send(self, held: _Held, before_manifest: Callable[[], None] = lambda: None) -> None:
        copy, step, files = self.copy, held.step, held.manifest.get("files")
        if not files or not all((held.folder / name).is_file() for name in files):
            return  # it is damaged
        theirs = copy.manifest(step)
        is_whole = "files" in theirs and copy.has_files(step, theirs["files"])
        if is_whole and theirs["files"] != files and copy.steps == [step]:
            return  # another start saved that step too, and to replace it would leave the copy with none
        if not is_whole or theirs["files"] != files:
            copy.upload_checkpoint(step, held.folder, list(files))
        before_manifest()
        if copy.manifest(step) != held.manifest:
            copy.write_manifest(step, held.text)

    def _send_logs(self) -> None:
        """They are read after the manifest, so they have each of its steps. A resume drops the later ones."""
        for path in filter(Path.is_file, [self.folder.metrics_file, *self.side_files()]):
            stat = path.stat()
            if self._sent.get(path) != (stat.st_size, stat.st_mtime_ns) or path.name not in self.copy.logs:
                self.copy.write(path.name, path.read_bytes())
                self._sent[path] = stat.st_size, stat.st_mtime_ns

    def _prune(self) -> None:
        """By the rules of the run's folder. That may have fewer checkpoints, since a restore fetches only two."""
        steps = self.copy.steps
        best = value_at(self.copy.manifest(steps[-1]), "progress.best.step")
        kept = {*steps[-self.config.keep :], best, *(set(steps) & set(self.folder.saved_steps()))}
        for step in self.copy.begun_steps:
            if step not in kept and not (step in steps and self._is_kept_for_good(step)):
                self.copy.remove_checkpoint(step)

    def _is_kept_for_good(self, step: int) -> bool:
        periods = self.config.keep_every, value_at(self.copy.manifest(step), "recipe.checkpoint.keep_every")
        return any(period and step % period == 0 for period in periods)

    def _send_final(self) -> None:
        final = self.folder.final
        notes = json_object_in(final / NOTES)
        if "files" in notes and notes != self.copy.final_notes() and not result.damage(final):
            self.copy.upload_final(final, list(notes["files"]))

    def _send_status(self, status: dict[str, Any]) -> None:
        if status and status != self._status:
            self.copy.write(STATUS, json_text(status).encode())
            self._status = status
