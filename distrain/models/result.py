"""The list of files that `final/` and an export carry. It shows what distrain wrote there, and any damage."""

import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from distrain.checkpoint.format import Checkpoint
from distrain.models.source import NOTES
from distrain.runtime.files import files_in, json_object_in, sampled_digest, write_json

_WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "adapter_model.safetensors")
# What the first release wrote, whose results have no list.
_UNLISTED = (
    *_WEIGHTS,
    *("model.safetensors.index.json", "config.json", "adapter_config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


def write_notes(folder: Path, notes: dict[str, Any]) -> None:
    """Call it last: it adds the digest of every other file."""
    files = {name: sampled_digest([folder / name]) for name in files_in(folder) if name != NOTES}
    write_json(folder / NOTES, notes | {"files": files})


def was_written_by(folder: Path, run_id: str | None) -> bool:
    notes = json_object_in(folder / NOTES)
    return "precision" in notes and notes.get("run_id") in (None, run_id)


def is_listed(folder: Path) -> bool:
    return "files" in json_object_in(folder / NOTES)


def foreign_files(folder: Path, checkpoint: Checkpoint | None) -> list[str]:
    """Those that someone added. `checkpoint` is one of the same run, for a result without a list."""
    added = [name for name in files_in(folder) if name != NOTES]
    if listed := json_object_in(folder / NOTES).get("files"):
        return [name for name in added if name not in listed]
    copied = checkpoint.model_files if checkpoint else []
    return [name for name in added if name not in copied and not _matches(name, _UNLISTED)]


def damage(folder: Path) -> str | None:
    """What is wrong with the folder, if anything. A config that was edited and still parses is not damage."""
    if not (notes := json_object_in(folder / NOTES)):
        return f"{NOTES} is missing or cut short"
    for name, digest in (notes.get("files") or dict.fromkeys(_expected_without_a_list(folder))).items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if digest != sampled_digest([folder / name]) and not _is_sound(folder / name, has_changed=bool(digest)):
            return f"{name} is cut short or has changed"
    return None


def _expected_without_a_list(folder: Path) -> list[str]:
    present = [name for name in files_in(folder) if _matches(name, _UNLISTED)]
    if "adapter_config.json" in present or "adapter_model.safetensors" in present:
        return [*present, "adapter_config.json", "adapter_model.safetensors"]
    shards = json_object_in(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [*present, "config.json", *(shards or ["model.safetensors"])]


def _is_sound(path: Path, has_changed: bool) -> bool:
    if not _matches(path.name, _WEIGHTS):
        return bool(json_object_in(path)) if path.suffix == ".json" else path.stat().st_size > 0
    try:
        with safe_open(path, "pt"):
            return not has_changed
    except SafetensorError:
        return False


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
