"""Tells the other ranks of a failure in tokenizing, through a file, as a collective would wait for the slowest."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from distrain.data.cache import Cache, read_note
from distrain.errors import RunError, UserError
from distrain.runtime.files import write_json


class Peers:
    """The other ranks that tokenize the same data.

    Without this, each rank in turn would take over a broken file and read it up to the same mistake.
    """

    def __init__(self, cache: Cache, work: str, rank: int, ranks: int) -> None:
        self.rank = rank
        self._note = cache.root / "locks" / f"{work}.failed" if ranks > 1 else None
        self._of_an_earlier_start = self._read()

    def check(self) -> None:
        if (failure := self._read()) not in (None, self._of_an_earlier_start):
            raise (UserError if failure["by_user"] else RunError)(failure["message"])

    @contextlib.contextmanager
    def told_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._note and self._read() in (None, self._of_an_earlier_start):
                by_user = isinstance(error, UserError)
                message = str(error) if by_user else f"Tokenizing failed on rank {self.rank}: {error!r}"
                with contextlib.suppress(OSError):  # the others then find out by trying
                    write_json(self._note, {"id": uuid.uuid4().hex, "by_user": by_user, "message": message})
            raise

    def _read(self) -> Any:
        return read_note(self._note) if self._note else None
