"""A place in an object store, or on any other file system that fsspec knows. Only this module calls fsspec."""

import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from distrain.errors import RunError, UserError
from distrain.runtime.files import UNFINISHED
from distrain.runtime.secrets import HIDDEN, redact_address, redact_quoted

T = TypeVar("T")

SILENT_SECONDS = 60  # a store that has neither answered nor moved a byte for this long counts as down
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]*://")
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):([^@]+)@(.*)", re.DOTALL)
_BLOCK_BYTES = 1 << 23
_LASTING_ERRORS = (PermissionError, FileNotFoundError, NotADirectoryError)


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.match(path))


class StoreError(RunError):
    """A request that failed. `is_lasting` is whether another try would fail too, as for a wrong key or bucket."""

    def __init__(self, message: str, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.is_lasting = is_lasting


class Remote:
    """What a URL names. Names are relative to it, no listing is cached, and no error quotes its credentials."""

    def __init__(self, url: str, folder: str = "") -> None:
        """With `folder`, it is that folder within the URL."""
        self._url, self._folder, self.label = url, folder, redact_address(url)
        self._heard_at = time.monotonic()
        self._also_heard_by: Remote | None = None
        self.fs, self.path = self._connect()
        if folder:
            self.path, self.label = self._path_of(folder), f"{self.label.rstrip('/')}/{folder}"
        # Stores with an asynchronous client hold objects: there are no folders, and a write appears whole.
        self._has_folders = not self.fs.async_impl

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if HIDDEN in self._url:
            raise UserError(f"{self.label} is from a saved recipe, which leaves credentials out. Give the whole URL.")
        url, options = self._url, {}
        if keys := _S3_WITH_KEYS.fullmatch(url):  # s3fs would take them for the bucket's name
            url, options = keys[1] + keys[4], {"key": unquote(keys[2]), "secret": unquote(keys[3])}
        try:
            with self._requesting():
                fs, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
        except StoreError as error:
            raise UserError(f"Cannot open {self.label}: {error}.") from None
        return fs, path.rstrip("/")

    @property
    def serves_many_threads(self) -> bool:
        """The client of FTP, say, has one connection."""
        return bool(self.fs.async_impl)

    def with_its_own_connections(self) -> "Remote":
        """The same place, for small requests that must not wait behind an upload's blocks.

        An asynchronous client reports no progress until large blocks are done, so on a slow link it is the answers to
        those requests that show the store to be alive.
        """
        other = Remote(self._url, self._folder)
        other._also_heard_by = self if self.fs.async_impl else None
        return other

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if self.fs.protocol == ("file", "local") else None

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        """Around each use of `fs`. Every client has errors of its own, and some quote the URL."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            is_lasting = isinstance(error, _LASTING_ERRORS) or "Credentials" in type(error).__name__
            text = " ".join(str(error).split()).rstrip(".")
            raise StoreError(redact_quoted(f"{type(error).__name__}: {text}", self._url)[:400], is_lasting) from None
        self.note_answer()

    def note_answer(self) -> None:
        self._heard_at = time.monotonic()
        if self._also_heard_by:
            self._also_heard_by.note_answer()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENT_SECONDS

    def unless_silent(self, work: Callable[[], T], seconds: float = float("inf")) -> T:
        """Does the work on a thread, and stops waiting for it if the store falls silent, or after `seconds`."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self.note_answer()
        deadline = time.monotonic() + seconds
        threading.Thread(target=run, name="distrain-store", daemon=True).start()
        while not wait([outcome], timeout=min(0.2, seconds)).done:
            if self.is_silent:
                raise StoreError(f"it has not answered for {SILENT_SECONDS} s")
            if time.monotonic() > deadline:
                raise StoreError(f"it was not done after {seconds:.0f} s")
        return outcome.result()

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def files(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """What the store says of each file at any depth below `folder`, by name."""
        start = len(self.path.lstrip("/"))
        return {path.lstrip("/")[start:].lstrip("/"): info for path, info in self.find(self._path_of(folder)).items()}

    def find(self, path: str) -> dict[str, dict[str, Any]]:
        """As `files`, with the file system's own paths."""
        with self._requesting(), suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            found = dict(self._walk(path)) if self._has_folders else self.fs.find(path, detail=True)
            return {name: info for name, info in found.items() if not name.endswith("/")}  # a console's folder marks
        return {}

    def info(self, path: str) -> dict[str, Any] | None:
        with self._requesting(), suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            return self.fs.info(path)
        return None

    def entries(self, folder: str) -> list[dict[str, Any]]:
        with self._requesting(), suppress(FileNotFoundError):
            return self.fs.ls(folder, detail=True)
        return []

    def glob(self, pattern: str) -> list[dict[str, Any]]:
        with self._requesting():
            return [info | {"name": name} for name, info in self.fs.glob(pattern, detail=True).items()]

    def _walk(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """fsspec's own `walk` takes a folder that it fails to list for an empty one."""
        for info in self.fs.ls(path, detail=True):
            if info["type"] != "directory":
                yield info["name"], info
            elif info["name"].strip("/") != path.strip("/"):
                with suppress(FileNotFoundError):
                    yield from self._walk(info["name"])

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        with self._requesting(), suppress(FileNotFoundError):
            return self.fs.cat_file(self._path_of(name))
        return b""

    def write(self, name: str, content: bytes) -> None:
        """A reader finds the old content or the new."""
        path = self._path_of(name)
        with self._requesting():
            if not self._has_folders:
                self.fs.pipe_file(path, content)
                return
            folder, file = posixpath.split(path)
            self.fs.makedirs(folder, exist_ok=True)
            self.fs.pipe_file(f"{folder}/{UNFINISHED}{file}", content)
            self.fs.mv(f"{folder}/{UNFINISHED}{file}", path)

    def upload(self, file: Path, name: str, check: Callable[[], None]) -> None:
        """`check` is called between blocks, and may raise. A failure may leave a part of the file."""
        path = self._path_of(name)
        with self._requesting():
            if not self._has_folders:
                self.fs.put_file(str(file), path, callback=self._after_each_block(check))
                return
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
            with file.open("rb") as source, self.fs.open(path, "wb") as target:
                self._copy(source, target, check)

    def download(self, name: str, file: Path) -> None:
        self.fetch(self._path_of(name), file)

    def fetch(self, path: str, file: Path) -> None:
        """As `download`, with the file system's own path."""
        with self._requesting():
            file.parent.mkdir(parents=True, exist_ok=True)
            if not self._has_folders:
                self.fs.get_file(path, str(file), callback=self._after_each_block(lambda: None))
                return
            with self.fs.open(path, "rb") as source, file.open("wb") as target:
                self._copy(source, target, lambda: None)

    def _copy(self, source: IO[bytes], target: IO[bytes], check: Callable[[], None]) -> None:
        """The `put_file` and `get_file` of some file systems report no progress."""
        while block := source.read(_BLOCK_BYTES):
            check()
            target.write(block)
            self.note_answer()

    def _after_each_block(self, check: Callable[[], None]) -> Any:
        from fsspec.callbacks import Callback

        def hook(*_: Any, **__: Any) -> None:
            self.note_answer()
            check()

        return Callback(hooks={"block": hook})

    def remove(self, name: str) -> None:
        """Removes a file if it is there, and the folders that this leaves empty."""
        with self._requesting(), suppress(FileNotFoundError):
            self.fs.rm_file(self._path_of(name))
        with suppress(OSError):
            while self._has_folders and (name := posixpath.dirname(name)) and not self.fs.ls(self._path_of(name)):
                self.fs.rmdir(self._path_of(name))
