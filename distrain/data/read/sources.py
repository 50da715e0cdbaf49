"""Finds the files that a source stands for."""

import codecs
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrain.data.cache import Cache
from distrain.data.read import hub
from distrain.data.read.fields import NO_NUMBERS, NumberFields
from distrain.data.read.folders import FolderRules, Listing, choose_split
from distrain.data.read.formats import KNOWN_FORMATS, recognise
from distrain.data.read.in_memory import is_stored, stored_source
from distrain.data.read.megatron import as_indexed, has_index
from distrain.data.read.records import TABLE_FORMATS, DataFile
from distrain.data.read.remote import local_copy
from distrain.errors import UserError
from distrain.recipe import Source
from distrain.runtime.files import read_json
from distrain.runtime.object_store import is_url
from distrain.runtime.secrets import redact, without_credentials

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_TOKEN_SUFFIXES = (".bin", ".npy")
_NO_RULES = FolderRules()


@dataclass(frozen=True)
class FoundSource:
    """A source of the recipe, with the files that it stands for."""

    spec: Source
    files: tuple[DataFile, ...]
    label: str
    key: str  # its place in the recipe, such as data.train.0
    warnings: tuple[str, ...] = ()  # of files that are left out
    has_pairs: bool = False  # whether it is read as preference rows
    has_prompts: bool = False  # whether it is read as prompts, which the model answers
    has_rewards: bool = False  # whether the prompts' other columns are kept, for reward functions
    notes: tuple[str, ...] = ()  # of files that are plainly no data
    split_in_column: str | None = None  # the source's `split`, where no library picks its files by that
    numbers: NumberFields = NO_NUMBERS
    is_in_the_cache: bool = False  # its files' paths then tell the user nothing

    @property
    def title(self) -> str:
        """The label in reports, where one folder may be a source of both data.train and data.eval."""
        return f"{self.label} ({self.key})" if "eval" in self.key and self.key not in self.label else self.label

    @property
    def role(self) -> str:
        """`train` or `eval`."""
        return self.key.split(".")[1]

    @property
    def is_flat(self) -> bool:
        return self.spec.dtype is not None


def find_sources(
    specs: tuple[Source, ...], role: str, cache: Cache, rules: FolderRules = _NO_RULES
) -> list[FoundSource]:
    """`role` is "train" or "eval"."""
    found: list[FoundSource] = []
    for index, spec in enumerate(specs):
        source = find_source(spec, role, index, cache, rules)
        if any(source.label == earlier.label for earlier in found):
            if spec.name:
                raise UserError(f"Two sources of data.{role} have the name {spec.name!r}. Rename one of them.")
            source = replace(source, label=f"{source.label} ({source.key})")
        found.append(source)
    return found


def find_source(given: Source, role: str, index: int, cache: Cache, rules: FolderRules = _NO_RULES) -> FoundSource:
    if not is_url(given.path):
        return _find_local(given, role, index, cache, rules)
    if given.path.startswith("file://"):
        return _find_local(
            given.model_copy(update={"path": given.path.removeprefix("file://")}), role, index, cache, rules
        )
    copy, url = local_copy(given.path, cache), without_credentials(given.path)
    try:
        found = _find_local(given.model_copy(update={"path": copy.path}), role, index, cache, rules)
    except UserError as error:
        raise UserError(copy.as_addresses(str(error))) from None
    return replace(
        found,
        spec=found.spec.model_copy(update={"path": url}),
        files=tuple(replace(file, url=copy.as_addresses(str(file.path))) for file in found.files),
        label=given.name or url,
        warnings=tuple(map(copy.as_addresses, found.warnings)),
        notes=tuple(map(copy.as_addresses, found.notes)),
        is_in_the_cache=True,
    )


def _find_local(given: Source, role: str, index: int, cache: Cache, rules: FolderRules) -> FoundSource:
    spec, key = as_indexed(stored_source(given, role, cache)), f"data.{role}.{index}"
    was_in_memory = is_stored(spec.path, cache)  # its label must not depend on the cache's place
    kind = "rows" if spec.path.endswith(".jsonl") else "Dataset"
    label = spec.name or (f"the {kind} of {key}" if was_in_memory else redact(spec.path))
    if spec.dtype or not is_hub_name(spec.path):
        _refuse_keys(spec, ["revision"], "data that is not on the hub")
    files = None if spec.dtype else _dataset_files(spec, role, cache)
    warnings: list[str] = []
    notes: tuple[str, ...] = ()
    split_in_column = None
    if files is None:
        listing = Listing(spec.path, rules, cache.root)
        files = _flat_files(spec, listing) if spec.dtype else _readable_files(spec, listing)
        files = files if listing.root.is_file() else listing.of_split(files, role)
        warnings += listing.warnings
        notes, split_in_column = listing.notes, spec.split
    if spec.limit and len(files) == 1 and files[0].format == "text":
        cause = "limit counts a text file as one record, so all of this one is used"
        if not rules.drops_bad_files:
            raise UserError(f"{label}: {cause}. Remove limit, and bound the run with train.steps.")
        warnings.append(cause)
    _check_keys_apply(spec, files)
    found = FoundSource(spec, tuple(files), label, key, tuple(warnings), notes=notes, split_in_column=split_in_column)
    return replace(found, is_in_the_cache=was_in_memory or any(file.format == "arrow" for file in files))


def rules_with_eval(rules: FolderRules, evaluation: list[FoundSource]) -> FolderRules:
    return replace(rules, evaluated=frozenset(file.path.resolve() for source in evaluation for file in source.files))


def _dataset_files(spec: Source, role: str, cache: Cache) -> list[DataFile] | None:
    """The files of a source that the `datasets` library saved or finds. None for a plain file, folder or glob."""
    path = Path(spec.path).expanduser()
    if (path / "dataset_dict.json").is_file():
        _refuse_keys(spec, ["subset"], "a save_to_disk folder")
        splits = _saved_json(path / "dataset_dict.json", "splits")
        return _saved_files(path / choose_split(splits, spec.split, role, spec.path))
    if _is_saved_dataset(path):
        _refuse_keys(spec, ["split", "subset"], "a save_to_disk folder of one split")
        return _saved_files(path)
    if path.is_dir() and (spec.split or spec.subset):
        return [_named_file(file, spec) for file in hub.repository_files(spec, role)]
    if is_hub_name(spec.path):
        got = hub.download(spec, role, cache)
        return _saved_files(got) if isinstance(got, Path) else [DataFile(file, "arrow") for file in got]
    return None


def _flat_files(spec: Source, listing: Listing) -> list[DataFile]:
    _refuse_keys(spec, ["split", "subset", "columns", "limit", "encoding", "ignore"], "flat token files")
    paths = []
    for match in listing.matches:
        files = [f for f in listing.files_in(match) if not (f.suffix == ".idx" and has_index(f.with_suffix(".bin")))]
        others = [file for file in files if match.is_dir() and file.suffix not in _TOKEN_SUFFIXES]
        listing.leave_out_beside_token_files(others)
        paths += sorted(set(files) - set(others))
    if not paths:
        raise UserError(f"{spec.path} has no .bin or .npy file. Name the token files by a glob.")
    for path in paths:
        if recognise(path) and path.suffix not in (".tokens", ".raw"):  # those two may be either
            raise UserError(f"{path} is not a flat token file, by its name. Remove dtype from the source.")
    return [DataFile(path, "flat") for path in paths]


def is_hub_name(text: str) -> bool:
    path = Path(text)
    is_file_name = recognise(path) is not None or path.suffix in _TOKEN_SUFFIXES
    return bool(_HUB_NAME.fullmatch(text)) and not is_file_name and not Path(path.parts[0]).exists()


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_files(folder: Path) -> list[DataFile]:
    paths = [folder / entry["filename"] for entry in _saved_json(folder / "state.json", "_data_files")]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing from its save_to_disk folder. Copy or save the folder again.")
    return [DataFile(path, "arrow") for path in paths]


def _saved_json(path: Path, key: str) -> Any:
    try:
        return read_json(path)[key]
    except (OSError, ValueError, KeyError):
        raise UserError(f"{path} is damaged. Copy or save its save_to_disk folder again.") from None


def _named_file(path: Path, spec: Source) -> DataFile:
    if file := recognise(path, spec.encoding):
        return file
    if path.suffix in _TOKEN_SUFFIXES:
        raise UserError(f'{path}: give the type of its token ids: {{"path": "{path}", "dtype": "uint16"}} or "uint32".')
    raise UserError(f"{path}: its name does not tell a format that can be read. Save or rename it as {KNOWN_FORMATS}.")


def _readable_files(spec: Source, listing: Listing) -> list[DataFile]:
    _refuse_keys(spec, ["subset"], "a file or glob")
    found: dict[Path, DataFile | None] = {}  # `**` matches both a folder and what is in it
    for match in listing.matches:
        if _is_saved_dataset(match):
            found |= {file.path: file for file in _saved_files(match)}
        elif not _is_saved_dataset(match.parent) or match.suffix == ".arrow" or match == listing.root:
            found |= {path: recognise(path, spec.encoding) for path in listing.files_in(match)}
    files = [file for file in found.values() if file]
    unknown = [path for path, file in found.items() if file is None]
    if not files and unknown:
        _named_file(unknown[0], spec)
    if not files:
        left_out = "".join(f" ({remark})" for remark in listing.notes + listing.warnings)
        raise UserError(f"{spec.path} has no files to read{left_out}. It needs {KNOWN_FORMATS}.")
    listing.leave_out_unknown(unknown)
    for file in files:
        if not file.path.is_file():
            raise UserError(f"{file.path} is a broken link, or not a plain file. Fix or remove it.")
    return listing.without_other_files(files)


def _check_keys_apply(spec: Source, files: list[DataFile]) -> None:
    if files and all(file.format in TABLE_FORMATS for file in files):
        _refuse_keys(spec, ["encoding"], "parquet or Arrow data")
    if files and all(file.format == "text" for file in files):
        _refuse_keys(spec, ["columns", "ignore", *([] if Path(spec.path).is_dir() else ["split"])], "plain text")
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
