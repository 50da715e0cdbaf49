"""Data sets that the `datasets` library finds: on the hub, or in a folder laid out like a hub repository."""

from pathlib import Path
from typing import Any

from distrain.data.cache import Cache
from distrain.data.read.in_memory import choose_split, store
from distrain.errors import UserError
from distrain.recipe import Source


def repository_files(source: Source, role: str) -> list[Path]:
    """The files of a local folder's subset and split. We read them ourselves, so no type is guessed."""
    import datasets

    try:
        by_split = datasets.load_dataset_builder(str(Path(source.path).expanduser()), source.subset).config.data_files
    except Exception as error:
        raise UserError(f"{source.path}: cannot find the split or subset in this folder: {_gist(error)}") from None
    files = {str(split): paths for split, paths in by_split.items()}
    return [Path(path) for path in files[choose_split(list(files), source.split, role, source.path)]]


def download(source: Source, role: str, cache: Cache) -> list[Path] | Path:
    """A hub data set's Arrow files; or a `save_to_disk` folder, where the split is a slice such as `train[:10%]`."""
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
