"""Atomic writes and removals: a reader, or a restart after a kill, finds all of a file or folder, or none of it."""

import glob
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

UNFINISHED = ".unfinished-"  # prefixes a folder that is being written or removed
_MOVES = f"{UNFINISHED}moves.json"  # the digests of the files that `building` is moving into a folder
_MOVED_LAST = ("config.json", "adapter_config.json")  # so that half a model never loads
_LEFT_BY_THE_SYSTEM = {"lost+found", ".DS_Store", "__pycache__"}
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """A `private` file is readable by its owner alone."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Removes what killed writes of `path` have left. Nobody may be writing it."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.partial"):
        partial.unlink()


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json_text(content))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def json_object_in(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, damaged or holds anything else."""
    try:
        return json_object_of(path.read_bytes())
    except OSError:
        return {}


def json_object_of(text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def sampled_digest(paths: Iterable[Path]) -> str:
    """A hash of evenly spaced blocks of each file, which is quick at any size. It covers all of a file up to 1 MiB."""
    digest = xxhash.xxh3_64()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def files_in(folder: Path) -> list[str]:
    """The relative names of all files at any depth."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(name) for name in names if not _LEFT_BY_THE_SYSTEM & set(name.parts))


def is_vacant(path: Path) -> bool:
    """Whether nothing is there, or only an empty folder such as a fresh mount point, or what a killed write left."""
    if not path.is_dir():
        return not os.path.lexists(path)
    ignored = _LEFT_BY_THE_SYSTEM | {entry.name for entry in _moved_before_a_kill(path)}
    return all(entry.name in ignored or _is_unfinished(entry) for entry in path.iterdir())


def _is_unfinished(entry: Path) -> bool:
    return entry.name.startswith((UNFINISHED, f".{_MOVES}."))  # the latter is a partial write of that file


def _moved_before_a_kill(folder: Path) -> list[Path]:
    """The entries that `building` had moved into `folder` when it was cut short, if they are still as it wrote them."""
    digests = json_object_in(folder / _MOVES)
    entries = [entry for entry in folder.iterdir() if entry.name in digests]
    return [entry for entry in entries if _digest_of_entry(entry) == digests[entry.name]]


def _digest_of_entry(entry: Path) -> str:
    return sampled_digest([entry / name for name in files_in(entry)] if entry.is_dir() else [entry])


def unused_name(path: Path, may_replace: Callable[[Path], bool] = lambda _: False) -> Path:
    """`path`, or else the first of `NAME-2`, `NAME-3` ... at which nothing has to be kept."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name) or may_replace(name))


def set_aside(damaged: Path) -> Path:
    return damaged.rename(unused_name(damaged.with_name(f"damaged-{damaged.name}")))


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """A new folder whose content becomes that of the vacant `folder` if the block ends well."""
    in_place = folder.is_dir()  # it may be a mount point, a link or the working directory, which no rename replaces
    unfinished = (folder if in_place else folder.parent) / (UNFINISHED + folder.name)
    for leftover in [unfinished, *(_moved_before_a_kill(folder) if in_place else ())]:
        remove(leftover)
    try:
        unfinished.mkdir(parents=True)
        yield unfinished
        for path in [*unfinished.rglob("*"), unfinished]:
            flush_to_disk(path)
        if in_place:
            _move_entries(unfinished, folder)
        else:
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _move_entries(source: Path, folder: Path) -> None:
    """Lists them first, so that after a kill the next attempt can tell them from the user's files."""
    entries = sorted(source.iterdir(), key=lambda entry: entry.name in _MOVED_LAST)
    remove_partials(folder / _MOVES)
    write_json(folder / _MOVES, {entry.name: _digest_of_entry(entry) for entry in entries})
    for entry in entries:
        entry.rename(folder / entry.name)
    remove(folder / _MOVES)


def remove(path: Path) -> None:
    """Removes a file or folder if it is there. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(folder: Path) -> None:
    """Renames first, so that a kill never leaves half a folder under the name of a whole one."""
    doomed = folder.with_name(f"{UNFINISHED}old-{folder.name}")
    remove(doomed)
    remove(folder.rename(doomed))


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
