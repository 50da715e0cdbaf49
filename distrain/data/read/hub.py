"""Data sets that the `datasets` library finds: on the hub, or in a folder laid out like a hub repository."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from distrain.data.cache import Cache, is_whole, key_of
from distrain.data.read.folders import choose_split
from distrain.data.read.in_memory import store
from distrain.errors import UserError
from distrain.recipe import Source
from distrain.runtime.files import json_object_in, write_json

_SECONDS_TO_RESOLVE = 30


def repository_files(source: Source, role: str) -> list[Path]:
    """The files of a local folder's subset and split. We read them ourselves, so no type is guessed."""
    import datasets

    try:
        by_split = datasets.load_dataset_builder(str(Path(source.path).expanduser()), source.subset).config.data_files
    except Exception as error:
        raise UserError(f"{source.path}: cannot find the split or subset in this folder: {_gist(error)}") from None
    files = {str(split): paths for split, paths in by_split.items()}
    return [Path(path) for path in files[choose_split(list(files), source.split, role, source.path)]]


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def resolve_commit(source: Source, cache: Cache) -> str | None:
    """The commit that a hub data set is at now or, if the hub does not answer, when it last did."""
    import huggingface_hub

    if is_commit(source.revision):
        return source.revision
    note = cache.root / "hub" / f"{key_of(source.path, source.revision)}.json"
    try:
        commit = huggingface_hub.dataset_info(source.path, revision=source.revision, timeout=_SECONDS_TO_RESOLVE).sha
    except Exception:  # loading it says what is wrong
        return json_object_in(note).get("commit")
    with suppress(UserError, OSError):  # the cache may be read-only
        write_json(cache.folder("hub") / note.name, {"commit": commit})
    return commit


def download(source: Source, role: str, cache: Cache) -> list[Path] | Path:
    """A hub data set's Arrow files; or a `save_to_disk` folder, where the split is a slice such as `train[:10%]`.

    One process downloads a commit and notes the files. The others, and later starts, make no network call.
    """
    commit = resolve_commit(source, cache)
    if commit is None:
        return _download(source, role, cache)
    key = key_of(source.path, commit, source.subset, source.split or role)
    note = cache.root / "hub" / f"{key}.json"
    if found := _noted_files(note):
        return found
    with cache.lock(key):
        if not (found := _noted_files(note)):
            found = _download(source.model_copy(update={"revision": commit}), role, cache)
            paths = {"folder": str(found)} if isinstance(found, Path) else {"files": list(map(str, found))}
            write_json(cache.folder("hub") / note.name, paths)
    return found


def _noted_files(note: Path) -> list[Path] | Path | None:
    noted = json_object_in(note)
    if "folder" in noted:
        return Path(noted["folder"]) if is_whole(Path(noted["folder"])) else None
    files = list(map(Path, noted.get("files", ())))
    return files if all(map(Path.is_file, files)) else None


def _download(source: Source, role: str, cache: Cache) -> list[Path] | Path:
    dataset = _load(source)
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(list(dataset), None, role, source.path)]
    if "[" in (source.split or "") or not dataset.cache_files:
        return store(dataset, cache)
    return [Path(entry["filename"]) for entry in dataset.cache_files]


def _load(source: Source) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.path, source.subset, split=source.split, revision=source.revision)
    except Exception as error:
        raise UserError(
            f"There is no file or folder {source.path} in {Path.cwd()}, and it does not load as a hub data set "
            f"({_gist(error)}). Correct the path, or the name, subset, split and revision."
        ) from None


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
