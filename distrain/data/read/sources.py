"""Finds the files that a source stands for."""

import codecs
import glob
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from distrain.data.cache import Cache
from distrain.data.read import hub
from distrain.data.read.formats import KNOWN_FORMATS, TABLE_FORMATS, recognise
from distrain.data.read.in_memory import choose_split, stored_source
from distrain.data.read.records import DataFile
from distrain.errors import UserError
from distrain.recipe import Source
from distrain.runtime.files import read_json
from distrain.runtime.secrets import redact

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_TOKEN_SUFFIXES = (".bin", ".npy")


@dataclass(frozen=True)
class FoundSource:
    spec: Source
    files: tuple[DataFile, ...]
    label: str
    key: str  # its place in the recipe, such as data.train.0

    @property
    def is_flat(self) -> bool:
        return self.spec.dtype is not None


def find_sources(specs: tuple[Source, ...], role: str, cache: Cache) -> list[FoundSource]:
    """`role` is "train" or "eval"."""
    found: list[FoundSource] = []
    for index, spec in enumerate(specs):
        source = find_source(spec, role, index, cache)
        if any(source.label == earlier.label for earlier in found):
            if spec.name:
                raise UserError(f"Two sources of data.{role} have the name {spec.name!r}. Rename one of them.")
            source = replace(source, label=f"{source.label} ({source.key})")
        found.append(source)
    return found


def find_source(given: Source, role: str, index: int, cache: Cache) -> FoundSource:
    spec, key = stored_source(given, role, cache), f"data.{role}.{index}"
    is_stored = Path(spec.path).parent == cache.root / "datasets"  # its label must not depend on the cache's place
    label = spec.name or (f"the Dataset of {key}" if is_stored else redact(spec.path))
    if spec.dtype or not is_hub_name(spec.path):
        _refuse_keys(spec, ["revision"], "data that is not on the hub")
    files = _flat_files(spec) if spec.dtype else _data_files(spec, role, cache)
    _check_keys_apply(spec, files)
    return FoundSource(spec, tuple(files), label, key)


def _data_files(spec: Source, role: str, cache: Cache) -> list[DataFile]:
    path = Path(spec.path).expanduser()
    if (path / "dataset_dict.json").is_file():
        _refuse_keys(spec, ["subset"], "a save_to_disk folder")
        splits = read_json(path / "dataset_dict.json")["splits"]
        return _saved_files(path / choose_split(splits, spec.split, role, spec.path))
    if _is_saved_dataset(path):
        _refuse_keys(spec, ["split", "subset"], "a save_to_disk folder of one split")
        return _saved_files(path)
    if path.is_dir() and (spec.split or spec.subset):
        return [_named_file(file, spec) for file in hub.repository_files(spec, role)]
    if is_hub_name(spec.path):
        got = hub.download(spec, role, cache)
        return _saved_files(got) if isinstance(got, Path) else [DataFile(file, "arrow") for file in got]
    matches = _matches(spec.path)
    _refuse_keys(spec, ["split", "subset"], "a file or glob")
    if path.is_file():
        return [_named_file(path, spec)]
    return _readable_files(matches, spec, cache)


def _flat_files(spec: Source) -> list[DataFile]:
    _refuse_keys(spec, ["split", "subset", "columns", "limit", "encoding"], "flat token files")
    paths = []
    for match in _matches(spec.path):
        paths += [file for file in _walk(match) if file.suffix in _TOKEN_SUFFIXES] if match.is_dir() else [match]
    if not paths:
        raise UserError(f"{spec.path} has no .bin or .npy file. Name the token files by a glob.")
    for path in paths:
        if recognise(path) and path.suffix not in (".tokens", ".raw"):  # those two may be either
            raise UserError(f"{path} is not a flat token file, by its name. Remove dtype from the source.")
    return [DataFile(path, "flat") for path in paths]


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.exists():
        return [path]
    if matches := glob.glob(str(path), recursive=True):  # noqa: PTH207 - Path.glob takes no absolute pattern
        return sorted(map(Path, matches))
    if "://" in pattern:
        raise UserError(f"{redact(pattern)} is an address. Download the files and name them, or give a hub name.")
    what = "No file matches" if glob.has_magic(pattern) else "There is no file or folder"
    raise UserError(f"{what} {pattern}. Correct the path; a relative one starts at {Path.cwd()}.")


def is_hub_name(text: str) -> bool:
    path = Path(text)
    is_file_name = recognise(path) is not None or path.suffix in _TOKEN_SUFFIXES
    return bool(_HUB_NAME.fullmatch(text)) and not is_file_name and not Path(path.parts[0]).exists()


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_files(folder: Path) -> list[DataFile]:
    paths = [folder / entry["filename"] for entry in read_json(folder / "state.json")["_data_files"]]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing from its save_to_disk folder. Copy or save the folder again.")
    return [DataFile(path, "arrow") for path in paths]


def _named_file(path: Path, spec: Source) -> DataFile:
    if file := recognise(path, spec.encoding):
        return file
    if path.suffix in _TOKEN_SUFFIXES:
        raise UserError(f'{path}: give the type of its token ids: {{"path": "{path}", "dtype": "uint16"}} or "uint32".')
    raise UserError(f"{path}: its name does not tell a format that can be read. Save or rename it as {KNOWN_FORMATS}.")


def _readable_files(matches: list[Path], spec: Source, cache: Cache) -> list[DataFile]:
    found: dict[Path, DataFile | None] = {}  # `**` matches both a folder and what is in it
    for match in matches:
        if _is_saved_dataset(match):
            found |= {file.path: file for file in _saved_files(match)}
        elif not _is_saved_dataset(match.parent) or match.suffix == ".arrow":
            found |= {path: recognise(path, spec.encoding) for path in (_walk(match) if match.is_dir() else [match])}
    found = {path: file for path, file in found.items() if not f"{path.absolute()}".startswith(f"{cache.root}/")}
    files = [file for file in found.values() if file]
    unknown = [path for path, file in found.items() if file is None]
    if not files and unknown:
        _named_file(unknown[0], spec)
    if not files:
        raise UserError(f"{spec.path} has no files in it. It needs {KNOWN_FORMATS}.")
    if unknown:
        log.warning(f"{spec.path}: {len(unknown):,} file(s) of no known format are left out, such as {unknown[0]}")
    for file in files:
        if not file.path.is_file():
            raise UserError(f"{file.path} is a broken link, or not a plain file. Mend or remove it.")
    data = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.path.name)]
    return data if any(file.format != "text" for file in data) else files


def _walk(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if not name.startswith((".", "__")) and not _leads_back(here / name)]
        files += [here / name for name in names if not name.startswith((".", "~$")) and name != "_SUCCESS"]
    return sorted(files)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.resolve() == parent.resolve() for parent in folder.absolute().parents)


def _check_keys_apply(spec: Source, files: list[DataFile]) -> None:
    if files and all(file.format in TABLE_FORMATS for file in files):
        _refuse_keys(spec, ["encoding"], "parquet or Arrow data")
    if files and all(file.format == "text" for file in files):
        _refuse_keys(spec, ["columns"], "plain text")
        if spec.limit and len(files) == 1:
            log.warning(f"{spec.path}: limit counts a text file as one record, so all of this one is used")
    try:
        "".encode(codecs.lookup(spec.encoding or "utf-8").name)
    except LookupError:
        raise UserError(
            f"{spec.path}: there is no encoding {spec.encoding!r}. Try utf-16, cp1252 or gb18030."
        ) from None


def _refuse_keys(spec: Source, keys: list[str], kind: str) -> None:
    for key in keys:
        if getattr(spec, key):
            raise UserError(f"{redact(spec.path)}: {key} means nothing for {kind}. Remove it from the source.")
