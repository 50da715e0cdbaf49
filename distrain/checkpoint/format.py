"""What a checkpoint holds, and reading it back in any split."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from distrain.checkpoint import FORMAT_VERSION, MANIFEST, MODEL_FOLDER, NOTES, migrate
from distrain.checkpoint.identity import Identity
from distrain.errors import UserError
from distrain.runtime.files import json_object_in, read_json

WEIGHTS = "weights/"


def optimizer_key(state: str, name: str) -> str:
    return f"optimizer/{state}/{name}"


@dataclass(frozen=True)
class TensorShard:
    """A contiguous range of one flattened tensor. FSDP's, ZeRO's and expert-parallel shards are all of this form."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: torch.Tensor  # flat

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()


@dataclass
class Progress:
    """How far a run has come. With the tensors this is its whole state, and it is the same on every rank."""

    step: int = 0
    cursor: int = 0  # rows taken so far
    taken: int = 0  # of those, by the latest step. A step on the user's own rows takes none
    total_tokens: int = 0
    data: dict[str, Any] = field(default_factory=dict)  # each source's position and the held-out rows, as JSON values
    updates: int = 0  # steps that were not skipped: the optimizer's own count
    skipped_in_a_row: int = 0
    recent_steps: list[list[float]] = field(default_factory=list)  # their losses and gradient norms, to tell a spike
    loss_scale: float | None = None
    steps_at_scale: int = 0
    lr: float | None = None  # of the latest step
    best: dict[str, Any] | None = None  # the `step` and `value` of `train.best`
    evaluations_since_best: int = 0
    finished_by: str | None = None  # what ended the run before its last step
    # The step's line for metrics.jsonl, while its evaluation and callbacks are still to come. A resume does them first.
    unobserved: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None  # for a branch: the `path`, `run_id` and `step` of the checkpoint it began at
    # Without `data.train`: how many of the user's rows had their prompt put in each way. The commonest holds.
    prompt_styles: dict[str, int] = field(default_factory=dict)
    keeps_tokenizer: bool = False  # whether the tokenizer is the checkpoint's, and is not loaded as the recipe says
    reference_checkpoint: str | None = None  # the default reference model, where it is not the recipe's own model


class DamagedCheckpoint(UserError):
    """A checkpoint whose manifest or files are not as they were written."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {what}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def manifest_of(progress: Progress, **contents: Any) -> dict[str, Any]:
    return with_progress({"format_version": FORMAT_VERSION, **contents}, progress)


def with_progress(manifest: dict[str, Any], progress: Progress) -> dict[str, Any]:
    changed = manifest | {"progress": asdict(progress)}
    return changed | {"checksum": _checksum(changed)}


def _checksum(manifest: dict[str, Any]) -> str:
    contents = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(contents, sort_keys=True).encode())


def read_notes(folder: Path) -> dict[str, Any]:
    """The distrain.json of a result, or of a checkpoint's `model/`. Empty if it is missing or damaged."""
    return migrate.notes(json_object_in(folder / NOTES), folder)


class Checkpoint:
    """A checkpoint's folder, opened for reading. Any range of any tensor can be read, however it was sharded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = self._read_manifest()
        self.progress = Progress(**manifest["progress"])
        self.identity = identity = Identity.within(manifest)
        self.run_id, self.recipe, self.fingerprints = identity.run_id, identity.recipe, identity.fingerprints
        self.files: dict[str, str] = manifest["files"]
        self.tensors: dict[str, dict[str, Any]] = manifest["tensors"]
        self._offsets: dict[str, dict[str, int]] = {}  # of each tensor, by file

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self.path / MANIFEST)
            version = int(manifest["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(self.path, f"{MANIFEST} cannot be read") from error
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}; this distrain reads up to {FORMAT_VERSION}. Upgrade it."
            )
        if manifest.get("checksum") != _checksum(manifest):
            raise DamagedCheckpoint(self.path, f"{MANIFEST} has changed since it was written")
        return migrate.manifest(manifest, self.path)

    @property
    def model_notes(self) -> dict[str, Any]:
        return read_notes(self.path / MODEL_FOLDER)

    def damaged_files(self, rank: int = 0, ranks: int = 1) -> list[str]:
        """Those among this rank's share of the files that are not as they were written."""
        share = sorted(self.files.items())[rank::ranks]
        return [
            name
            for name, digest in share
            if not (self.path / name).is_file() or file_digest(self.path / name) != digest
        ]

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.tensors[key]["shape"])

    def read(self, key: str) -> torch.Tensor:
        return self.read_range(key, 0, math.prod(self.shape(key))).view(self.shape(key))

    def read_range(self, key: str, start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=getattr(torch, self.tensors[key]["dtype"]))
        for file, piece_start, piece_stop in self.tensors[key]["pieces"]:
            low, high = max(start, piece_start), min(stop, piece_stop)
            if low < high:
                self._read_into(values[low - start : high - start], file, key, low - piece_start)
        return values

    def _read_into(self, values: torch.Tensor, file: str, key: str, first: int) -> None:
        """safetensors would parse the file's header for each tensor, in a time that grows with their number squared."""
        with (self.path / file).open("rb") as shard:
            if file not in self._offsets:
                self._offsets[file] = _tensor_offsets(shard)
            shard.seek(self._offsets[file][key] + first * values.element_size())
            if shard.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise DamagedCheckpoint(self.path, f"{file} is cut short")


def _tensor_offsets(shard: BinaryIO) -> dict[str, int]:
    """Of a safetensors file: the header's size in 8 bytes, the header as JSON, and then the tensors."""
    size = int.from_bytes(shard.read(8), "little")
    header = json.loads(shard.read(size))
    return {key: 8 + size + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}
