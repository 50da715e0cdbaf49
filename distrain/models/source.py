"""Finds what a name such as `model.path` stands for: a hub model, a folder, an adapter, a run or a checkpoint."""

import functools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from distrain.checkpoint import store
from distrain.checkpoint.format import MANIFEST, MODEL_FOLDER, NOTES, Checkpoint, DamagedCheckpoint, read_notes
from distrain.checkpoint.store import saved_recipe
from distrain.errors import UserError
from distrain.models.hub import Hub, download
from distrain.runtime.files import is_vacant, json_object_in, sampled_digest
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class ModelSource:
    """Where a model's config, tokenizer and weights are stored."""

    folder: str  # holds the config and tokenizer; for a model on the hub, it is in the cache
    hub: Hub
    hub_name: str | None = None
    checkpoint: Path | None = None  # where the weights are, if not in the folder
    notes: dict[str, Any] = field(default_factory=dict)
    is_verified: bool = False  # whether the checkpoint's files are known to be as they were written
    moved_base: str | None = None  # where the user says that its base model, or one further down, now is
    given_base: "ModelSource | None" = None  # another base than the recorded one, which the recipe names

    def verified(self, world: World) -> "ModelSource":
        """The ranks share the reading."""
        if self.checkpoint and not self.is_verified:
            try:
                store.open_verified(self.checkpoint, world)
            except DamagedCheckpoint as error:
                raise UserError(f"{error} Name an earlier one.") from None
        return replace(self, is_verified=True)

    def fetched(self, world: World) -> "ModelSource":
        """With its weights and its bases' downloaded, or verified."""
        self.hub.in_turn(world, lambda: [each.weight_files() for each in self.lineage() if each.hub_name])
        return self.verified(world)

    @property
    def path(self) -> str:
        """A name under which `locate` finds the same weights from any working directory."""
        return self.hub_name or str((self.checkpoint or Path(self.folder)).resolve())

    @property
    def revision(self) -> str | None:
        """The commit of a model on the hub."""
        return Path(self.folder).name if self.hub_name else None

    @property
    def is_adapter(self) -> bool:
        return (Path(self.folder) / ADAPTER_CONFIG).is_file()

    def weight_files(self) -> list[Path]:
        """Downloads them if the model is on the hub."""
        kinds = [name for name in _WEIGHT_FILES if name.startswith("adapter") == self.is_adapter]
        choices = [[Path(self.folder, file) for file in self._files_of(name)] for name in kinds]
        if whole := next((files for files in choices if all(map(Path.is_file, files))), None):
            return whole
        for files in choices:
            if self.hub_name and self.revision:
                download(self.hub_name, self.revision, [str(file.relative_to(self.folder)) for file in files])
            if all(map(Path.is_file, files)):
                return files
            if len(files) > 1:
                lost = next(file for file in files if not file.is_file())
                raise UserError(f"{lost} is missing. Download or copy the model again.")
        raise UserError(f"{self.path} holds no weights. To train its architecture from scratch, use model.config.")

    def _files_of(self, name: str) -> list[str]:
        index = json_object_in(Path(self.folder, f"{name}.index.json")).get("weight_map")
        return sorted(set(index.values())) if index and not Path(self.folder, name).is_file() else [name]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by their content, wherever they are, without reading them all."""
        if self.checkpoint:
            return xxhash.xxh3_64_hexdigest(repr(sorted(Checkpoint(self.checkpoint).files.items())).encode())
        return sampled_digest(self.weight_files())

    @functools.cached_property
    def base(self) -> "ModelSource | None":
        """The recorded base model, if only the trained weights are here. One that has moved is known by its content."""
        if self.given_base:
            return self.given_base
        record = self.notes.get("base")
        if not record and self.is_adapter:
            adapter = json_object_in(Path(self.folder) / ADAPTER_CONFIG)
            if not adapter.get("base_model_name_or_path"):
                raise UserError(
                    f"{self.path} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}."
                )
            record = {"path": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
        return self._find_base(record["path"], record["revision"], record.get("fingerprint")) if record else None

    def _find_base(self, path: str, revision: str | None, fingerprint: str | None = None) -> "ModelSource":
        is_gone = Path(path).is_absolute() and is_vacant(Path(path))
        in_recipe = (saved_recipe(Path(self.path)) or {"model": {"path": None}})["model"]["path"] if is_gone else None
        in_recipe = in_recipe if fingerprint and in_recipe and Path(in_recipe).expanduser().exists() else None
        # A run's base is the commit that the run used, whatever the hub has now.
        pins = ({f"{path}@{revision}": revision} if revision else {}) | self.notes.get("hub", {})
        hub = Hub(pins) if self.notes else self.hub
        for place in filter(None, (self.moved_base, in_recipe)):
            with suppress(UserError):
                found = locate(place, hub=hub)
                if fingerprint is None or found.fingerprint == fingerprint:
                    return found
        if is_gone and self.moved_base:
            raise other_base(self.moved_base, self)
        if is_gone and not self.notes:
            raise UserError(
                f"The base model of {self.path} is not at {path}. "
                f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        if is_gone:
            raise UserError(
                f"{self.path} needs its base model, which is no longer at {path}. Say where it is now: export, eval "
                "and generate take --base PATH, and `distrain export --merge` gives a model that needs no base."
            )
        return replace(locate(path, revision, f"the base model of {self.path}", hub), moved_base=self.moved_base)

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


def locate(path: str, revision: str | None = None, key: str = "model.path", hub: Hub | None = None) -> ModelSource:
    place, hub = Path(path).expanduser(), hub or Hub()
    if not place.exists():
        if path.startswith((".", "/", "~")) or path.count("/") > 1 or Path(path.partition("/")[0]).is_dir():
            raise UserError(
                f"{key}: there is no folder {path}. If it has moved, name its new place; "
                "relative paths start at the working directory."
            )
        folder = hub.folder(path, revision)
        return ModelSource(str(folder), hub, path, notes=read_notes(folder))
    if revision:
        raise UserError(f"model.revision picks a version on the hub, but {path} is a local folder. Remove it.")
    if RunFolder(place).is_run and not has_weights(place):
        place = _result_of_run(RunFolder(place), key)
    checkpoint = place if (place / MANIFEST).is_file() and (place / MODEL_FOLDER).is_dir() else None
    folder = place / MODEL_FOLDER if checkpoint else place
    if (folder / NOTES).is_file() and not json_object_in(folder / NOTES):
        raise UserError(f"{folder / NOTES} is damaged. Start its run again, which rewrites it, or copy it again.")
    return ModelSource(str(folder), hub, None, checkpoint, read_notes(folder))


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(f"{name}*")) for name in _WEIGHT_FILES)


def _result_of_run(run: RunFolder, key: str) -> Path:
    """`final/`, which lasts and which stock libraries load, or else the newest checkpoint."""
    if (run.final / NOTES).is_file() or (run.final.is_dir() and not run.saved_steps()):
        return run.final
    return store.current_checkpoint(run, key)
