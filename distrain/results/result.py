"""The list of files that `final/` and an export carry. It shows what distrain wrote there, and any damage."""

import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from distrain.checkpoint import FORMAT_VERSION
from distrain.checkpoint.format import NOTES, read_notes
from distrain.runtime.files import files_in, json_object_in, sampled_digest, write_json

_WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "adapter_model.safetensors")


def write_notes(folder: Path, notes: dict[str, Any]) -> None:
    """Call it last: it adds the digest of every other file."""
    files = {name: sampled_digest([folder / name]) for name in files_in(folder) if name != NOTES}
    write_json(folder / NOTES, notes | {"format_version": FORMAT_VERSION, "files": files})


def was_written_by(folder: Path, run_id: str | None) -> bool:
    notes = read_notes(folder)
    return "precision" in notes and notes.get("run_id") in (None, run_id)


def foreign_files(folder: Path) -> list[str]:
    """Those that someone added."""
    listed = read_notes(folder).get("files", {})
    return [name for name in files_in(folder) if name != NOTES and name not in listed]


def damage(folder: Path) -> str | None:
    """What is wrong with the folder, if anything. A config that was edited and still parses is not damage."""
    notes = read_notes(folder)
    if "files" not in notes:
        return f"{NOTES} is missing or cut short"
    for name, digest in notes["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if digest != sampled_digest([folder / name]) and not _is_sound(folder / name, has_changed=bool(digest)):
            return f"{name} is cut short or has changed"
    return notes.get("damage")


def _is_sound(path: Path, has_changed: bool) -> bool:
    if not any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _WEIGHTS):
        return bool(json_object_in(path)) if path.suffix == ".json" else path.stat().st_size > 0
    try:
        with safe_open(path, "pt"):
            return not has_changed
    except SafetensorError:
        return False
