"""Sources that are fsspec URLs. Their files are fetched into the cache before step 1, and are then read as any others.

Each object is kept once, under its address and version. A source is a folder of links to those, named by its listing.
So a new shard costs one download, and no file changes under a run that is reading it.
"""

import glob
import logging
import os
import posixpath
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from distrain.data.cache import Cache, is_whole, key_of, read_note
from distrain.errors import RunError, UserError
from distrain.runtime.files import write_json
from distrain.runtime.object_store import Remote, StoreError
from distrain.runtime.secrets import HIDDEN, redact_address, without_credentials

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 4
_TRIES = 3
_CONTENT = "content"  # the one file in an object's folder
# What stores call the mark that changes with an object's content, the surest first.
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "blob_id", "CRC"),
    *("LastModified", "last_modified", "Last-Modified", "mtime", "modify", "created"),
)
_WEB_QUERY = re.compile(r"https?://[^?]*\?")
_MEGATRON_SUFFIXES = (".bin", ".idx")


@dataclass(frozen=True)
class LocalCopy:
    """Where a source's files are on this machine."""

    folder: Path
    pattern: str  # what the URL is below that folder
    address: str  # of that folder, without credentials

    @property
    def path(self) -> str:
        return str(self.folder / self.pattern)

    def as_addresses(self, text: str) -> str:
        """For messages: the user knows the files by their URLs."""
        return text.replace(str(self.folder), self.address)


@dataclass(frozen=True)
class _Object:
    path: str  # as its file system names it
    size: int | None
    key: str


def local_copy(url: str, cache: Cache) -> LocalCopy:
    """The last one made if the store is down, or if the URL is from a saved recipe and lacks its credentials."""
    note = cache.root / "remote" / f"{key_of(without_credentials(url))}.json"
    if HIDDEN in url and (earlier := _noted_copy(note)):
        return earlier
    remote = Remote(url)
    try:
        copy = _fetch(remote, without_credentials(url), cache)
    except StoreError as error:
        if error.is_lasting or not (earlier := _noted_copy(note)):
            raise UserError(f"Cannot read {remote.label}: {error}. Check the URL and your credentials.") from None
        log.warning("%s cannot be listed: %s. Its copy in the cache is used.", remote.label, error)
        return earlier
    if _noted_copy(note) != copy:
        with suppress(OSError):  # the cache may be read-only
            write_json(note, [copy.folder.name, copy.pattern, copy.address])
    return copy


def _noted_copy(note: Path) -> LocalCopy | None:
    noted = read_note(note)
    folder = note.parent / noted[0] if noted else None
    return LocalCopy(folder, *noted[1:]) if folder and folder.is_dir() else None


def _fetch(remote: Remote, address: str, cache: Cache) -> LocalCopy:
    pattern, listing = remote.unless_silent(lambda: _listing(remote))
    if not listing:
        raise UserError(
            f"No file matches {remote.label}. Correct the URL, and check that your credentials may list it."
        )
    address, _, query = address.partition("?") if _WEB_QUERY.match(address) else (address.rstrip("/"), "", "")
    address = address.rsplit("/", pattern.count("/") + 1)[0] if pattern else address
    objects = {name: _object(f"{address}/{name}?{query}", info) for name, info in sorted(listing.items())}
    _download_missing(remote, list(objects.values()), cache)
    folder = cache.root / "remote" / key_of({name: each.key for name, each in objects.items()})
    if not folder.is_dir():
        _link(folder, objects, cache)
    return LocalCopy(folder, pattern, address)


def _object(address: str, info: dict[str, Any]) -> _Object:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
    return _Object(info["name"], info.get("size"), key_of(address, info.get("size"), version))


def _listing(remote: Remote) -> tuple[str, dict[str, dict[str, Any]]]:
    """The files by their names below the URL's folder, and the pattern for them there: empty for a whole folder."""
    path, info = remote.path, remote.info(remote.path)
    if info and info["type"] == "directory":
        root, matches = path, [info]
    elif _WEB_QUERY.match(path):  # it is no glob, and no part of the name
        name = unquote(posixpath.basename(urlsplit(path).path)).replace("/", "_")
        return name, {name: info | {"name": path}} if info else {}
    elif info or not glob.has_magic(path):
        root, matches = posixpath.dirname(path), [info] if info else []
    else:
        root, matches = posixpath.dirname(re.split(r"[*?[]", path)[0]), remote.glob(path)
    files = {match["name"]: match for match in matches if match["type"] != "directory"}
    for folder in _outermost([match["name"] for match in matches if match["type"] == "directory"]):
        files |= remote.find(folder)
    files |= _megatron_pairs(remote, [*files] or [f"{path}.bin"], files)
    names = {name.lstrip("/").removeprefix(root.lstrip("/")).lstrip("/"): info for name, info in files.items()}
    return path.removeprefix(root).lstrip("/"), {name: info for name, info in names.items() if _is_wanted(name)}


def _outermost(folders: list[str]) -> list[str]:
    """`**` matches a folder and those in it."""
    known = {folder.rstrip("/") for folder in folders}
    return [folder for folder in sorted(known) if posixpath.dirname(folder) not in known]


def _megatron_pairs(remote: Remote, named: list[str], known: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """NAME.bin and NAME.idx go together, whichever of them the URL names, or if it is only NAME."""
    stems = {name.rpartition(".")[0] for name in named if name.endswith(_MEGATRON_SUFFIXES)}
    wanted = {stem + suffix for stem in stems for suffix in _MEGATRON_SUFFIXES} - known.keys()
    folders = {posixpath.dirname(name) for name in wanted}
    return {info["name"]: info for folder in folders for info in remote.entries(folder) if info["name"] in wanted}


def _is_wanted(name: str) -> bool:
    """A folder such as .git holds no data, and a key may have any text, such as `../x`."""
    *folders, file = name.split("/")
    return all(folder and not folder.startswith(".") for folder in folders) and file not in ("", ".", "..")


def _download_missing(remote: Remote, objects: list[_Object], cache: Cache) -> None:
    """Ranks and runs that start together share the work, by the cache's locks."""
    missing = [each for each in objects if not is_whole(cache.root / "objects" / each.key)]
    if not missing:
        return
    size, free = sum(each.size or 0 for each in missing), shutil.disk_usage(cache.folder("objects")).free
    if size > free:
        raise UserError(
            f"{remote.label} needs {size / 2**30:,.1f} GiB more in the cache {cache.root}, whose disk has "
            f"{free / 2**30:,.1f} GiB free. Set data.cache_dir, or name fewer files."
        )
    log.info("fetching %s: %d file(s), %.1f MiB", remote.label, len(missing), size / 2**20)

    def download(each: _Object) -> None:
        cache.made_once("objects", each.key, lambda folder: _download(remote, each, folder / _CONTENT))

    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE if remote.serves_many_threads else 1, "distrain-fetch")
    try:
        list(pool.map(download, missing))
    finally:
        pool.shutdown(cancel_futures=True)


def _download(remote: Remote, wanted: _Object, file: Path) -> None:
    for _ in range(_TRIES):
        try:
            remote.fetch(wanted.path, file)
        except StoreError as error:
            failure = str(error)
        else:
            if wanted.size in (None, file.stat().st_size):
                return
            failure = "it is not of the size that was listed"
    name = redact_address(wanted.path)
    raise RunError(f"Could not fetch {name}: {failure}. The same command goes on with the files that are left.")


def _link(folder: Path, objects: dict[str, _Object], cache: Cache) -> None:
    """The links are relative, so the cache may be moved, or mounted elsewhere."""
    with cache.lock(folder.name), cache.building(folder.name) as partial:
        for name, each in objects.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            content = cache.root / "objects" / each.key / _CONTENT
            (partial / name).symlink_to(os.path.relpath(content, (folder / name).parent))
        if not folder.is_dir():
            partial.rename(cache.folder("remote") / folder.name)
