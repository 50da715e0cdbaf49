"""The image files that a part's rows name, by which a start tells that one has changed without reading the rows."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from distrain.data.cache import Cache, key_of
from distrain.data.images.files import find, is_file
from distrain.data.images.stored import Entry, as_lines
from distrain.data.parts import Part
from distrain.errors import UserError

log = logging.getLogger(__name__)

_FILES_AT_A_TIME = 1024


class ImageFileList:
    """A file in the cache, with a line for each path. Its name depends on the rows alone, and not on the model."""

    def __init__(self, part: Part, digests: list[str], limit: int | None, cache: Cache) -> None:
        names = part.names
        key = key_of(digests, names.columns, sorted(names.skipped), names.split, names.role, limit)
        self._part, self._cache, self.path = part, cache, cache.root / "image_files" / key

    def digest(self) -> str | None:
        """A hash of what the files hold now; None if there is no list."""
        try:
            return _digest_of((file, name, now) for (file, name, _), now in self._with_digests())
        except (OSError, ValueError):
            return None

    def report_a_change(self) -> None:
        with suppress(OSError, ValueError):
            for (file, name, before), now in self._with_digests():
                if before != now:
                    log.info(f"The image {name} has changed, so {self._part.paths[file]} is read again")
                    return

    def move_from(self, part_folder: Path) -> str:
        """Takes the list of a part that has just been written. Returns the hash of the files as they were read."""
        written = part_folder / "image_files.bin"
        written.touch()
        digest = _digest_of(_entries_in(written))
        written.replace(self._cache.folder("image_files") / self.path.name)
        return digest

    def _with_digests(self) -> Iterator[tuple[Entry, str]]:
        entries, folders = _entries_in(self.path), [file.folder for file in self._part.files]
        while some := list(itertools.islice(entries, _FILES_AT_A_TIME)):
            yield from zip(some, self._digests([find(name, folders[file]) for file, name, _ in some]), strict=True)

    def _digests(self, paths: list[Path]) -> list[str]:
        present = list(filter(is_file, paths))
        try:
            known = dict(zip(present, self._cache.digests(present), strict=True))
        except UserError:  # one cannot be read
            return [""] if len(paths) == 1 else [digest for path in paths for digest in self._digests([path])]
        return [known.get(path, "") for path in paths]


def _entries_in(path: Path) -> Iterator[Entry]:
    with path.open() as lines:
        yield from (tuple(json.loads(line)) for line in lines)


def _digest_of(entries: Iterable[Entry]) -> str:
    digest = xxhash.xxh3_128()
    for entry in entries:
        digest.update(as_lines([entry]))
    return digest.hexdigest()
