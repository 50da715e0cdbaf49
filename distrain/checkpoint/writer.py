"""Writes checkpoints: every rank its shards, then rank 0 the manifest, then one rename."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from distrain.checkpoint import MANIFEST, MODEL_FOLDER, store
from distrain.checkpoint.format import Progress, TensorShard, file_digest, manifest_of, with_progress
from distrain.checkpoint.identity import Identity
from distrain.errors import RunError
from distrain.recipe import CheckpointConfig
from distrain.runtime.files import UNFINISHED, flush_to_disk, read_json, write_atomically
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

log = logging.getLogger(__name__)

STREAMED_FILE_BYTES = 1 << 30

_Entry = tuple[str, tuple[int, ...], str, str, int, int]  # a shard's key, whole shape, dtype, file, start and stop


@dataclass
class _Written:
    """What one rank wrote, or why it could not."""

    files: dict[str, str] = field(default_factory=dict)
    pieces: list[_Entry] = field(default_factory=list)
    failure: str | None = None


class CheckpointWriter:
    """Saves a run's state, in a background thread or streamed, and prunes the older checkpoints."""

    log_level = logging.INFO  # of the line that announces a save

    def __init__(
        self,
        folder: RunFolder,
        config: CheckpointConfig,
        world: World,
        identity: Identity,
        describe_model: Callable[[Path], None],
        on_saved: Callable[[], None] = lambda: None,
    ) -> None:
        """`identity` goes into the manifest; `describe_model` writes all of the model but its weights.

        Rank 0 calls `on_saved` once a checkpoint is whole or amended, and the older ones are pruned.
        """
        self._on_saved = on_saved
        self.folder, self.config, self.world = folder, config, world
        self.identity, self.describe_model = identity, describe_model
        self._thread = ThreadPoolExecutor(1, "distrain-saver")
        self._saving: Future[None] | None = None

    def save(self, pieces: Iterable[TensorShard], progress: Progress, *, background: bool) -> None:
        """In the background, a copy in host memory is written while training goes on.

        Otherwise the tensors are streamed: the host holds one file of them at a time.
        """
        self.wait()
        if background:
            held = [replace(piece, values=piece.values.to("cpu", copy=True)) for piece in pieces]
            self._saving = self._thread.submit(self._write, [held], copy.deepcopy(progress))
        else:
            self._write(_in_files(pieces), progress)

    def amend(self, progress: Progress) -> None:
        """Replaces the progress in that step's checkpoint, in the background, once it is saved. All ranks call it."""
        saving, progress = self._saving, copy.deepcopy(progress)

        def once_saved() -> None:
            if saving:
                saving.result()
            self.world.on_rank0(lambda: self._amend(progress), self.world.saving_group)

        self._saving = self._thread.submit(once_saved)

    def _amend(self, progress: Progress) -> None:
        """The code that observed the step may have been corrected since an earlier start saved it."""
        manifest = self.folder.checkpoint(progress.step) / MANIFEST
        try:
            saved = read_json(manifest) | {"inputs": self.identity.inputs}
            saved["recipe"]["callbacks"] = self.identity.recipe["callbacks"]
            write_atomically(manifest, json.dumps(with_progress(saved, progress)))
        except OSError as error:
            fix = "The checkpoint is whole; run the same command."
            raise RunError(f"Could not write {manifest}: {error}. {fix}") from error
        store.prune(self.folder, self.config, progress)
        self._on_saved()

    def wait(self, seconds: float | None = None) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result(seconds)

    def close(self) -> None:
        """Ends the thread, once its work is done."""
        self._thread.shutdown()

    @property
    def failed(self) -> bool:
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def _write(self, files: Iterable[list[TensorShard]], progress: Progress) -> None:
        unfinished = self.folder.checkpoints / (UNFINISHED + self.folder.checkpoint(progress.step).name)
        written = self.world.gather(self._write_share(unfinished, files), self.world.saving_group)
        self.world.on_rank0(lambda: self._commit(unfinished, written, progress), self.world.saving_group)

    def _write_share(self, unfinished: Path, files: Iterable[list[TensorShard]]) -> _Written:
        written = _Written()
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            paths = []
            for index, pieces in enumerate(filter(None, files)):
                paths.append(unfinished / f"shard-{self.world.rank:05}{f'-{index}' if index else ''}.safetensors")
                written.pieces += _write_file(pieces, paths[-1])
                pieces.clear()
            if self.world.rank == 0:
                self.describe_model(unfinished / MODEL_FOLDER)
                paths += [path for path in (unfinished / MODEL_FOLDER).rglob("*") if path.is_file()]
            for path in paths:
                flush_to_disk(path)
                written.files[str(path.relative_to(unfinished))] = file_digest(path)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception
            if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                raise
            return _Written(failure=str(error))
        return written

    def _commit(self, unfinished: Path, written: list[_Written], progress: Progress) -> None:
        path = self.folder.checkpoint(progress.step)
        failure = next((share.failure for share in written if share.failure), None)
        if not failure:
            manifest = manifest_of(progress, **asdict(self.identity), **_index(written))
            try:
                (unfinished / MANIFEST).write_text(json.dumps(manifest))
                for entry in (unfinished / MANIFEST, unfinished / MODEL_FOLDER, unfinished):
                    flush_to_disk(entry)
                unfinished.rename(path)
                flush_to_disk(self.folder.checkpoints)
            except OSError as error:
                failure = str(error)
        if failure:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise RunError(self._explain(path, failure))
        store.prune(self.folder, self.config, progress)
        log.log(self.log_level, "saved %s", path)
        self._on_saved()

    def _explain(self, path: Path, failure: str) -> str:
        earlier = self.folder.newest_checkpoint()
        state = f"The previous checkpoint, {earlier}, is whole" if earlier else "There is no earlier checkpoint"
        return (
            f"Could not save {path}: {failure}. {state}. "
            "If the disk is full, free some space; then run the same command."
        )


def _in_files(pieces: Iterable[TensorShard]) -> Iterator[list[TensorShard]]:
    file: list[TensorShard] = []
    size = 0
    for piece in pieces:
        file.append(replace(piece, values=piece.values.to("cpu")))
        size += piece.values.nbytes
        if size >= STREAMED_FILE_BYTES:
            yield file
            file, size = [], 0
    yield file


def _write_file(pieces: list[TensorShard], path: Path) -> list[_Entry]:
    save_file({piece.key: piece.values for piece in pieces}, path)
    return [(p.key, p.shape, str(p.values.dtype).removeprefix("torch."), path.name, p.start, p.stop) for p in pieces]


def _index(written: list[_Written]) -> dict[str, Any]:
    tensors: dict[str, dict[str, Any]] = {}
    for share in written:
        for key, shape, dtype, *place in share.pieces:
            tensors.setdefault(key, {"shape": shape, "dtype": dtype, "pieces": []})["pieces"].append(place)
    return {"files": {name: digest for share in written for name, digest in share.files.items()}, "tensors": tensors}
