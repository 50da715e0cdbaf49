"""A file of data, a record in it, and the limits on a record."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from distrain.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2000
NEXT_ON_LINE = 1 << 34  # added to a line's number for each earlier record on it, as in a minified JSON list
TABLE_FORMATS = ("parquet", "arrow")
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it into several rows"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep, which is the limit. Flatten it"


@dataclass(frozen=True)
class DataFile:
    """A file of data, and how to decode it."""

    path: Path
    format: str
    compression: str | None = None
    encoding: str | None = None
    url: str | None = None  # where it was fetched from, without credentials

    @property
    def label(self) -> str:
        """As the user knows it."""
        return self.url or str(self.path)

    @property
    def is_prose(self) -> bool:
        """Whether it is a text file, and neither source code nor a log."""
        name = Path(self.path.stem) if self.compression else self.path
        return self.format == "text" and name.suffix.lower() in (".txt", ".text", ".raw", ".tokens", ".md", ".markdown")

    @property
    def folder(self) -> str:
        """Where the relative paths in its rows start."""
        return str(self.path.absolute().parent)

    def open(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

    def place(self, number: int) -> str:
        earlier_on_line, line = divmod(number, NEXT_ON_LINE)
        unit = "row" if self.format in TABLE_FORMATS else "line"
        return f"{self.label}, {unit} {line}" + (f", record {earlier_on_line + 1}" if earlier_on_line else "")

    def error(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.place(number)}: {cause}.")


class Passage(NamedTuple):
    """A stretch of one document."""

    text: str
    before: str = ""  # the end of the passage before; empty for a document's first
    last: bool = True


class Record(NamedTuple):
    """One row of a file as it was read, or a passage of a text file."""

    number: int  # the line that it starts on, or its row in a table; from 1
    content: dict[str, Any] | Passage
    size: int  # roughly, in characters
    fault: str = ""  # why it cannot be learned, where the reader can go on after it; worded as a `RowError`
    note: str = ""  # a fact about the reading, worded to follow "3 record(s)"


class RowError(Exception):
    """What is wrong with one record, and how to fix it. Whoever knows the file and line adds them."""


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for holder in level for item in (holder.values() if isinstance(holder, dict) else holder))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return False
    return True
