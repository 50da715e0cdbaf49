"""Finds what a name such as `model.path` stands for: a hub model, a folder, an adapter, a run or a checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import store
from distrain.checkpoint.format import MANIFEST, MODEL_FOLDER, DamagedCheckpoint
from distrain.errors import UserError
from distrain.runtime.files import read_json
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.world import World

NOTES = "distrain.json"  # what stock formats have no place for; see docs/checkpoints.md
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class ModelSource:
    folder: str  # holds the config and tokenizer: a local folder or a hub name
    revision: str | None = None
    checkpoint: Path | None = None  # where the weights are, if not in the folder
    notes: dict[str, Any] = field(default_factory=dict)
    is_verified: bool = False  # whether the checkpoint's files are known to be as they were written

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

    def base(self) -> "ModelSource | None":
        """Where the frozen weights are, if only the trained ones are here."""
        if base := self.notes.get("base"):
            return locate(base["path"], base["revision"], key=f"the base model of {self.path}")
        if self.is_adapter:
            adapter = read_json(Path(self.folder) / ADAPTER_CONFIG)
            return locate(adapter["base_model_name_or_path"], adapter.get("revision"), key="the adapter's base model")
        return None


def locate(path: str, revision: str | None = None, key: str = "model.path") -> ModelSource:
    place = Path(path).expanduser()
    if not place.exists():
        if path.startswith((".", "/", "~")) or path.count("/") > 1 or Path(path.partition("/")[0]).is_dir():
            raise UserError(f"{key}: there is no folder {path}. Paths start at the working directory.")
        return ModelSource(path, revision)
    if revision:
        raise UserError(f"model.revision picks a version on the hub, but {path} is a local folder. Remove it.")
    if RunFolder(place).is_run:
        place = _result_of_run(RunFolder(place), key)
    checkpoint = place if (place / MANIFEST).is_file() and (place / MODEL_FOLDER).is_dir() else None
    folder = place / MODEL_FOLDER if checkpoint else place
    return ModelSource(str(folder), None, checkpoint, read_json(folder / NOTES) if (folder / NOTES).is_file() else {})


def _result_of_run(run: RunFolder, key: str) -> Path:
    """`final/`, which lasts and which stock libraries load, or else the newest checkpoint."""
    if run.final.is_dir():
        return run.final
    if checkpoint := run.newest_checkpoint():
        return checkpoint
    raise UserError(f"{key}: the run {run.path} has no checkpoint yet. Let it save one first.")
