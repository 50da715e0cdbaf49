"""Finds what a name such as `model.path` stands for: a hub model, a folder, an adapter, a run or a checkpoint."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
from transformers.utils import cached_file

from distrain.checkpoint import store
from distrain.checkpoint.format import MANIFEST, MODEL_FOLDER, Checkpoint, DamagedCheckpoint
from distrain.errors import UserError
from distrain.runtime.files import json_object_in, read_json, sampled_digest
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

NOTES = "distrain.json"  # what stock formats have no place for; see docs/checkpoints.md
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class ModelSource:
    """Where a model's config, tokenizer and weights are stored."""

    folder: str  # holds the config and tokenizer: a local folder or a hub name
    revision: str | None = None
    checkpoint: Path | None = None  # where the weights are, if not in the folder
    notes: dict[str, Any] = field(default_factory=dict)
    is_verified: bool = False  # whether the checkpoint's files are known to be as they were written
    moved_base: str | None = None  # where the user says that its base model, or one further down, now is

    def verified(self, world: World) -> "ModelSource":
        """The ranks share the reading."""
        if self.checkpoint and not self.is_verified:
            try:
                store.open_verified(self.checkpoint, world)
            except DamagedCheckpoint as error:
                raise UserError(f"{error} Name an earlier one.") from None
        return replace(self, is_verified=True)

    @property
    def path(self) -> str:
        """A name under which `locate` finds the same weights from any working directory."""
        place = self.checkpoint or Path(self.folder)
        return str(place.resolve()) if place.is_dir() else self.folder

    @property
    def is_adapter(self) -> bool:
        return (Path(self.folder) / ADAPTER_CONFIG).is_file()

    def weight_files(self) -> list[Path]:
        """Downloads them if the model is on the hub."""
        fetch: Callable[..., str | None] = functools.partial(cached_file, self.folder, revision=self.revision)
        try:
            for name in _WEIGHT_FILES:
                if file := fetch(name, _raise_exceptions_for_missing_entries=False):
                    return [Path(file)]
                if index := fetch(f"{name}.index.json", _raise_exceptions_for_missing_entries=False):
                    shards = sorted(set(read_json(Path(index))["weight_map"].values()))
                    return [Path(str(fetch(shard))) for shard in shards]
        except OSError as error:
            raise UserError(f"Cannot get the weights of {self.folder}: {str(error).splitlines()[0]}") from error
        raise UserError(f"{self.folder} holds no weights. To train its architecture from scratch, use model.config.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by their content, wherever they are, without reading them all."""
        if self.checkpoint:
            return xxhash.xxh3_64_hexdigest(repr(sorted(Checkpoint(self.checkpoint).files.items())).encode())
        return sampled_digest(self.weight_files())

    @functools.cached_property
    def base(self) -> "ModelSource | None":
        """The recorded base model, if only the trained weights are here. One that has moved is known by its content."""
        record = self.notes.get("base")
        if not record and self.is_adapter:
            adapter = read_json(Path(self.folder) / ADAPTER_CONFIG)
            record = {"path": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
        return self.find_base(record["path"], record["revision"], record.get("fingerprint")) if record else None

    def find_base(self, path: str, revision: str | None, fingerprint: str | None = None) -> "ModelSource":
        is_gone = Path(path).is_absolute() and not Path(path).exists()
        in_recipe = (saved_recipe(Path(self.path)) or {"model": {"path": None}})["model"]["path"] if is_gone else None
        for place in filter(None, (self.moved_base, fingerprint and in_recipe)):
            with suppress(UserError):
                found = locate(place)
                if fingerprint is None or found.fingerprint == fingerprint:
                    return found
        if is_gone and self.moved_base:
            raise other_base(self.moved_base, self)
        if is_gone:
            raise UserError(
                f"{self.path} needs its base model, which is no longer at {path}. Say where it is now: export, eval "
                "and generate take --base PATH, and `distrain export --merge` gives a model that needs no base."
            )
        return replace(locate(path, revision, key=f"the base model of {self.path}"), moved_base=self.moved_base)

    def lineage(self) -> list["ModelSource"]:
        """This source, its base, that one's base, and so on."""
        sources = [self]
        while base := sources[-1].base:
            if base.path in [source.path for source in sources]:
                raise UserError(f"{base.path} names itself as its base model. Correct its {ADAPTER_CONFIG}.")
            sources.append(base)
        return sources


def other_base(path: str, source: ModelSource) -> UserError:
    return UserError(
        f"{path} does not hold the base model that {source.path} was trained on. "
        "Name that model's folder with --base, or restore it."
    )


def locate(path: str, revision: str | None = None, key: str = "model.path") -> ModelSource:
    place = Path(path).expanduser()
    if not place.exists():
        if path.startswith((".", "/", "~")) or path.count("/") > 1 or Path(path.partition("/")[0]).is_dir():
            raise UserError(
                f"{key}: there is no folder {path}. If it has moved, name its new place; "
                "relative paths start at the working directory."
            )
        return ModelSource(path, revision)
    if revision:
        raise UserError(f"model.revision picks a version on the hub, but {path} is a local folder. Remove it.")
    has_weights = any(any(place.glob(f"{name}*")) for name in _WEIGHT_FILES)
    if RunFolder(place).is_run and not has_weights:
        place = _result_of_run(RunFolder(place), key)
    checkpoint = place if (place / MANIFEST).is_file() and (place / MODEL_FOLDER).is_dir() else None
    folder = place / MODEL_FOLDER if checkpoint else place
    if (folder / NOTES).is_file() and not json_object_in(folder / NOTES):
        raise UserError(f"{folder / NOTES} is damaged. Start its run again, which rewrites it, or copy it again.")
    return ModelSource(str(folder), None, checkpoint, json_object_in(folder / NOTES))


def saved_recipe(path: Path) -> dict[str, Any] | None:
    """The latest recipe of a run, or of the run that a `final/` or a checkpoint lies in; else a checkpoint's own."""
    run = RunFolder(path) if RunFolder(path).is_run else RunFolder.around(path)
    if run and "model" in (keys := json_object_in(run.recipe_file)) and "slurm" in keys:
        return keys
    checkpoint = path if (path / MANIFEST).is_file() else run and run.newest_checkpoint()
    return Checkpoint(checkpoint).recipe if checkpoint else None


def _result_of_run(run: RunFolder, key: str) -> Path:
    """`final/`, which lasts and which stock libraries load, or else the newest checkpoint."""
    if (run.final / NOTES).is_file() or (run.final.is_dir() and not run.saved_steps()):
        return run.final
    if checkpoint := run.newest_checkpoint():
        return checkpoint
    raise UserError(f"{key}: the run {run.path} has no checkpoint yet. Let it save one first.")
