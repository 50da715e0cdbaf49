"""Hashes of the content that a run trains on, and what differs between two sets of them.

A checkpoint stores one for the tokenizer, the chat template, each file (or each source of many files) and each
source's place in the recipe, such as `data.train.0`. Files are compared by content and order, so they may move.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distrain.data.cache import Cache, key_of
from distrain.data.images.file_list import ImageFileList
from distrain.data.parts import bundles_of, parts_of
from distrain.data.read.flat import FlatFile
from distrain.data.read.folders import FolderRules
from distrain.data.read.sources import FoundSource, find_source, is_hub_name, rules_with_eval
from distrain.errors import UserError
from distrain.recipe import DataConfig

_FILES_NAMED_SINGLY = 16
_SETTINGS = ("tokenizer", "template", "rows", "image processor")  # the last two only for pairs, and for images
_READING, _READING_VERSION = "reading", "3"  # it rises when a correction changes the rows that some files give
_SOURCE = re.compile(r"data\.(train|eval)\.\d+(\.ignore|\.images)?")
_CAUSES = {
    "ignore": "it now leaves out other fields that are read",
    "images": "the content of an image that its rows name has changed",
}


def is_read_differently(stored: Mapping[str, str]) -> bool:
    """Whether the reading of files has been corrected since these fingerprints were stored."""
    return stored[_READING] != _READING_VERSION


def source_fingerprints(sources: Iterable[tuple[FoundSource, list[str]]]) -> dict[str, str]:
    """The fingerprints of sources, given the digests of the files that were read of each."""
    fingerprints: dict[str, str] = {_READING: _READING_VERSION}
    for source, digests in sources:
        fingerprints[source.key] = key_of(digests)
        if len(source.files) > _FILES_NAMED_SINGLY or source.is_in_the_cache:
            entries = {source.label: key_of(digests)}
        else:
            entries = {str(file.path): digest for file, digest in zip(source.files, digests, strict=False)}
        for label, digest in entries.items():
            is_taken = label in _SETTINGS or fingerprints.get(label, digest) != digest  # two splits of one data set
            fingerprints[f"{label} ({source.key})" if is_taken else label] = digest
    return fingerprints


def changed_content(before: Mapping[str, str], now: Mapping[str, str], *, has_moved: bool = False) -> list[str]:
    """A line for each difference that changes the rows. A file that only moved gives none.

    `has_moved` is whether the recipe names other paths than it did.
    """
    lines = [f"{label}: its content has changed" for label in _SETTINGS if before.get(label) != now.get(label)]
    return lines + _changed_sources(before, now, has_moved)


def changed_files(before: Mapping[str, str], data: DataConfig, *, has_moved: bool = False) -> list[str]:
    """As `changed_content`, but with no tokenizer. Data on the hub, or that is no longer there, is passed over."""
    cache, before = Cache(data.cache_dir), with_corrected_files(before, data)
    found = _found(data, cache)
    now = source_fingerprints((source, _digests(source, cache)) for source in found)
    of_images = {key: before.pop(key) for key in list(before) if key.endswith(".images")}
    images = _image_fingerprints([source for source in found if f"{source.key}.images" in of_images], data, cache)
    if sum(map(bool, map(_SOURCE.fullmatch, now))) == len(data.train) + len(data.eval or ()):
        before = {key: value for key, value in before.items() if not key.endswith(".ignore")}
    else:
        before, now = ({key: side[key] for key in now if key in before} for side in (before, now))
    return _changed_sources(before | {key: of_images[key] for key in images}, now | images, has_moved)


def _image_fingerprints(sources: list[FoundSource], data: DataConfig, cache: Cache) -> dict[str, str]:
    """Of the sources whose lists of image files the cache still has."""
    fingerprints = {}
    for source in sources:
        lists = [
            ImageFileList(part, cache.digests(part.paths), source.spec.limit, cache) for part in parts_of(source, data)
        ]
        if digests := list(filter(None, (each.digest() for each in lists))):
            fingerprints[f"{source.key}.images"] = key_of(digests)
    return fingerprints


def with_corrected_files(before: Mapping[str, str], data: DataConfig) -> dict[str, str]:
    """Stored fingerprints, brought up to date for each source that is unchanged but of which other files are read."""
    updated, cache = dict(before), Cache(data.cache_dir)
    for source in _found(data, cache) if is_read_differently(before) else ():
        stored = before.get(source.key) or before.get(source.label)
        if stored and any(key_of(_digests(other, cache)) == stored for other in _other_selections(source, cache)):
            updated.pop(source.label, None)
            updated |= source_fingerprints([(source, _digests(source, cache))]) | {_READING: before[_READING]}
    return updated


def _other_selections(source: FoundSource, cache: Cache) -> Iterator[FoundSource]:
    """What another reading may have taken: the held-out split too, or no files of some compression."""
    with_held_out = {file.path: file for file in source.files}
    with suppress(UserError):
        with_held_out |= {file.path: file for file in find_source(source.spec, "eval", 0, cache).files}
    for files in (source.files, tuple(with_held_out[path] for path in sorted(with_held_out))):
        for unread in {"none", *(file.compression for file in files if file.compression)}:
            selection = tuple(file for file in files if file.compression != unread)
            if selection != source.files:
                yield replace(source, files=selection)


def _found(data: DataConfig, cache: Cache) -> list[FoundSource]:
    """The local sources that are still there. Under a limit, only tokenizing tells which of several files are read."""
    rules = FolderRules(drops_bad_files=data.bad_rows == "drop")
    evaluation = _findable(data, "eval", cache, rules)
    found = _findable(data, "train", cache, rules_with_eval(rules, evaluation)) + evaluation
    return [source for source in found if not source.spec.limit or len(source.files) == 1]


def _findable(data: DataConfig, role: str, cache: Cache, rules: FolderRules) -> list[FoundSource]:
    found = []
    for index, spec in enumerate(getattr(data, role) or ()):
        if not (isinstance(spec.path, str) and is_hub_name(spec.path)):
            with suppress(UserError):
                found.append(find_source(spec, role, index, cache, rules))
    return found


def _digests(source: FoundSource, cache: Cache) -> list[str]:
    if source.spec.dtype:
        return [FlatFile(file.path, source.spec.dtype, None).digest for file in source.files]
    return [digest for bundle in bundles_of(source.files) for digest in cache.digests([file.path for file in bundle])]


def _changed_sources(before: Mapping[str, str], now: Mapping[str, str], has_moved: bool) -> list[str]:
    old, new = _files(before), _files(now)
    changed = [key for key in {**before, **now} if _SOURCE.fullmatch(key) and before.get(key) != now.get(key)]
    if is_read_differently(before):
        if not has_moved:  # a file that is still there, and is no longer read, is left out by the correction
            return _changed_entries({key: old[key] for key in old if key in new or not Path(key).is_file()}, new)
        changed = [] if list(old.values()) == list(new.values()) else changed or ["data"]
    if not changed:
        return []
    causes = (
        _CAUSES.get(key.rpartition(".")[2], "it has other files, or the same in another order") for key in changed
    )
    return _changed_entries(old, new) or [f"{key}: {cause}" for key, cause in zip(changed, causes, strict=True)]


def _files(fingerprints: Mapping[str, str]) -> dict[str, str]:
    others = (*_SETTINGS, _READING)
    return {key: digest for key, digest in fingerprints.items() if key not in others and not _SOURCE.fullmatch(key)}


def _changed_entries(old: dict[str, str], new: dict[str, str]) -> list[str]:
    gained = Counter(new.values())
    gained.subtract(old.values())
    lines = []
    for label in old | new:
        if label in old and label in new:
            lines += [f"{label}: its content has changed"] * (old[label] != new[label])
        elif label in old and gained[old[label]] < 0:
            lines.append(f"{label}: it is gone")
        elif label in new and gained[new[label]] > 0:
            lines.append(f"{label}: it is new")
    return lines
