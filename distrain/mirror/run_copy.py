"""A run's folder in the store. It is laid out as `output_dir` is.

An object store cannot rename a folder. So a checkpoint counts only once it has its manifest, and `final/` its
distrain.json: those are written last, and removed first.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from distrain.checkpoint import MANIFEST, NOTES, store
from distrain.checkpoint.identity import Identity
from distrain.mirror.lease import Lease
from distrain.runtime.files import UNFINISHED, files_in, flush_to_disk, json_object_of
from distrain.runtime.object_store import Remote
from distrain.runtime.run_folder import RunFolder

_NAMES = RunFolder("")
STATUS, FINAL = str(_NAMES.status_file), str(_NAMES.final)
_IN_A_CHECKPOINT = re.compile(rf"{_NAMES.checkpoints}/step-(\d+)/(.+)")
_FINAL_UNDER_WAY = f"{UNFINISHED}final-files.json"  # lists the files of a `final/` that is being written or removed


class RunCopy:
    """What the copy holds, as of `refresh` and this start's own writes. Each write first confirms the lease."""

    def __init__(self, remote: Remote) -> None:
        self.remote, self.lease = remote, Lease(remote.with_its_own_connections())
        self._names: set[str] = set()
        self._manifests: dict[int, dict[str, Any]] = {}

    def refresh(self, *, is_own: bool = False) -> None:
        """`is_own` is whether nobody else can have written since the last time."""
        self._names = set(self.remote.files())
        self._manifests = {step: self._manifests[step] for step in self.steps if is_own and step in self._manifests}

    @property
    def steps(self) -> list[int]:
        """Those of the checkpoints that were copied to the end, oldest first."""
        return sorted(step for step, names in self._checkpoint_files().items() if MANIFEST in names)

    @property
    def begun_steps(self) -> list[int]:
        return sorted(self._checkpoint_files())

    def _checkpoint_files(self) -> dict[int, list[str]]:
        files: dict[int, list[str]] = {}
        for match in filter(None, map(_IN_A_CHECKPOINT.fullmatch, self._names)):
            files.setdefault(int(match[1]), []).append(match[2])
        return files

    def manifest(self, step: int) -> dict[str, Any]:
        """As it is stored. Empty if it is missing or damaged."""
        if step not in self._manifests:
            self._manifests[step] = self._json(_name_in(step, MANIFEST))
        return self._manifests[step]

    def identity(self, step: int) -> Identity | None:
        """None if the manifest is damaged."""
        with suppress(KeyError):
            return Identity.within(self.manifest(step))
        return None

    def has_files(self, step: int, names: Iterable[str]) -> bool:
        return all(_name_in(step, name) in self._names for name in names)

    def status(self) -> dict[str, Any]:
        status = self._json(STATUS)
        return status if "run_id" in status and "setup" in status else {}

    @property
    def logs(self) -> list[str]:
        """The names of the run's files beside `checkpoints/` and `final/`, but for its status."""
        return [str(path) for path in (_NAMES.metrics_file, *_NAMES.side_files) if str(path) in self._names]

    def foreign_file(self) -> str | None:
        """One that lies where a run writes, if no run has ever written here."""
        ours = [name for name in self._names if name == STATUS or name.startswith(f"{FINAL}/")] + self.logs
        ours += [name for name in self._names if _IN_A_CHECKPOINT.fullmatch(name)]
        return min(ours) if ours and not self.steps and not self.status() else None

    def final_notes(self) -> dict[str, Any]:
        return self._json(f"{FINAL}/{NOTES}")

    def _json(self, name: str) -> dict[str, Any]:
        return json_object_of(self.remote.read(name)) if name in self._names else {}

    def write(self, name: str, content: bytes) -> None:
        self.lease.confirm()
        self.remote.write(name, content)
        self._names.add(name)

    def _upload(self, file: Path, name: str) -> None:
        self.lease.confirm()
        self.remote.upload(file, name, self.lease.check)
        self._names.add(name)

    def _remove(self, names: Iterable[str]) -> None:
        for name in filter(self._names.__contains__, names):
            self.lease.confirm()
            self.remote.remove(name)
            self._names.remove(name)

    def upload_checkpoint(self, step: int, folder: Path, names: list[str]) -> None:
        """All but the manifest, in place of whatever the copy has of that step."""
        self.remove_checkpoint(step)
        for name in names:
            self._upload(folder / name, _name_in(step, name))

    def write_manifest(self, step: int, content: bytes) -> None:
        self._manifests.pop(step, None)
        self.write(_name_in(step, MANIFEST), content)
        self._manifests[step] = json_object_of(content)

    def remove_checkpoint(self, step: int) -> None:
        names = [name for name in self._checkpoint_files().get(step, ()) if store.is_own_file(name)]
        self._manifests.pop(step, None)
        self._remove(_name_in(step, name) for name in [MANIFEST, *names])

    def download_checkpoint(self, step: int, names: Iterable[str], folder: Path) -> None:
        self._download(str(_NAMES.checkpoint(step)), names, folder)

    def upload_final(self, folder: Path, names: list[str]) -> None:
        """A config goes after the weights, so that half a model never loads."""
        self.remove_final()
        self.write(_FINAL_UNDER_WAY, json.dumps({"files": names}).encode())
        for name in sorted(set(names) & set(files_in(folder)), key=lambda name: (name.endswith("config.json"), name)):
            self._upload(folder / name, f"{FINAL}/{name}")
        self.write(f"{FINAL}/{NOTES}", (folder / NOTES).read_bytes())
        self._remove([_FINAL_UNDER_WAY])

    def remove_final(self) -> None:
        if names := [*self.final_notes().get("files", ()), *self._json(_FINAL_UNDER_WAY).get("files", ())]:
            self.write(_FINAL_UNDER_WAY, json.dumps({"files": names}).encode())
            names.sort(key=lambda name: not name.endswith("config.json"))
            self._remove([*(f"{FINAL}/{name}" for name in [NOTES, *names]), _FINAL_UNDER_WAY])

    def download_final(self, folder: Path) -> None:
        self._download(FINAL, [*self.final_notes().get("files", ()), NOTES], folder)

    def _download(self, source: str, names: Iterable[str], folder: Path) -> None:
        """It passes over what the copy lacks, for the caller's check to find."""
        for name in names:
            if f"{source}/{name}" in self._names and ".." not in PurePosixPath(name).parts:
                self.remote.download(f"{source}/{name}", folder / name)
                flush_to_disk(folder / name)

    def clear(self) -> None:
        """For --overwrite. The status stays until it is replaced: it shows that a run wrote the rest."""
        self.remove_final()  # first: no start replaces one that has no checkpoint beside it
        for step in self.begun_steps:
            self.remove_checkpoint(step)
        self._remove(self.logs)


def _name_in(step: int, name: str) -> str:
    return f"{_NAMES.checkpoint(step)}/{name}"
