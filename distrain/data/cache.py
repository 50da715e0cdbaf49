"""The cache folder. Things in it are named by their content, appear whole or not at all, and are rebuilt if damaged."""

import errno
import hashlib
import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from distrain.errors import RunError, UserError
from distrain.runtime.files import flush_to_disk, read_json, write_json

log = logging.getLogger(__name__)

# A file changed this recently could change again within one tick of its clock, so its times prove nothing.
_SETTLED_SECONDS = 2
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SIZES = "sizes.json"  # of the other files in a folder


def key_of(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, default=repr).encode())


def identity_of(paths: Sequence[Path]) -> str:
    """Changes whenever one of the files does, and costs no reading."""
    stats = [path.stat() for path in paths]
    return key_of(
        [(str(p.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in zip(paths, stats, strict=True)]
    )


def is_whole(folder: Path) -> bool:
    """Whether a folder of the cache has all its files, at the sizes that they were written with."""
    sizes = read_note(folder / _SIZES)
    try:
        return isinstance(sizes, dict) and all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def version_of(folder: Path) -> str:
    """Tells a rebuilt folder from the one that it replaced."""
    return identity_of([folder / _SIZES])


def read_note(path: Path) -> Any:
    """A JSON file of the cache; None if it is missing or cut short."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return None


class Cache:
    """The token cache: a folder that all ranks and runs share, guarded by file locks."""

    def __init__(self, cache_dir: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distrain"
        self.root = Path(cache_dir or default).expanduser().absolute()

    def folder(self, kind: str) -> Path:
        path = self.root / kind
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None
        return path

    def lock(self, name: str) -> FileLock:
        """The system frees it when its holder dies, so nobody waits for a dead process."""
        if not os.access(folder := self.folder("locks"), os.W_OK):
            raise self._unwritable(PermissionError(13, "Permission denied"))
        return FileLock(folder / f"{name}.lock")

    def made_once(self, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
        """The folder of that key. If it is missing, one process fills it while the others wait."""
        folder = self.root / kind / key
        if not is_whole(folder):  # a cache that has everything may be read-only
            with self.lock(key):
                if not is_whole(folder):
                    with self.building(key) as partial:
                        fill(partial)
                        self.publish(partial, folder)
        return folder

    @contextmanager
    def building(self, lock_name: str) -> Iterator[Path]:
        """A temporary folder to fill and `publish`. The caller holds the lock of that name."""
        workplace = self.folder("partial")
        for left_by_a_kill in workplace.glob(f"{lock_name}.*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        partial = workplace / f"{lock_name}.{uuid.uuid4().hex}"
        try:
            partial.mkdir()
            yield partial
        except OSError as error:
            if error.errno not in _FULL and not str(error.filename).startswith(str(self.root)):
                raise RunError(f"The system failed while the token cache was being filled: {error}.") from error
            fix = "Free some space, or set" if error.errno in _FULL else "Set"
            raise RunError(f"Cannot write to the token cache {self.root}: {error}. {fix} data.cache_dir.") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def publish(self, partial: Path, target: Path) -> None:
        for file in partial.iterdir():
            flush_to_disk(file)
        write_json(partial / _SIZES, {file.name: file.stat().st_size for file in partial.iterdir()})
        target.parent.mkdir(exist_ok=True)
        if target.exists() and not is_whole(target):
            log.warning(f"{target} in the token cache was damaged or out of date, and has been rebuilt")
            shutil.rmtree(target, ignore_errors=True)
        try:
            partial.rename(target)
        except OSError:
            if not is_whole(target):  # else the same content, under another name, got there first
                raise

    def remembered_digests(self, paths: Sequence[Path]) -> list[str] | None:
        return read_note(self.root / "digests" / f"{identity_of(paths)}.json")

    def digests(self, paths: Sequence[Path]) -> list[str]:
        """A hash of each file's bytes. It is remembered, so that a second start reads no data."""
        if (known := self.remembered_digests(paths)) is not None:
            return known
        identity = identity_of(paths)
        settled = all(abs(time.time() - path.stat().st_ctime) > _SETTLED_SECONDS for path in paths)
        digests = [_digest(path) for path in paths]
        if settled and os.access(folder := self.folder("digests"), os.W_OK):
            write_json(folder / f"{identity}.json", digests)
        return digests

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"Cannot write to the token cache {self.root}: {error.strerror}. Set data.cache_dir to a writable folder."
        )


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
