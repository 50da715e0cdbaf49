"""Where the `distrain` logger's lines go. Modules only call `logging.getLogger(__name__)`."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from distrain.runtime.secrets import redact


class _Lines(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        encoding = getattr(self.stream, "encoding", None) or "utf-8"  # a user's own script may have any
        line = (prefix + redact(self.format(record))).encode(encoding, "backslashreplace").decode(encoding)
        try:
            tqdm.write(line, file=self.stream)  # keeps a progress bar below the text
            self.stream.flush()
        except (OSError, ValueError):
            pass  # a closed pipe or a full log disk must not end a run


def log_to(stream: TextIO, *, silent: bool = False) -> None:
    """Send distrain's lines to `stream`. Ranks other than the first are `silent`, so that each line appears once."""
    logger = logging.getLogger("distrain")
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _Lines)]
    logger.addHandler(_Lines(stream))
    logger.setLevel(logging.CRITICAL if silent else logging.INFO)
    logger.propagate = False


@contextmanager
def restored() -> Iterator[None]:
    """Undoes each `log_to` of the block."""
    logger = logging.getLogger("distrain")
    handlers, level, propagate = list(logger.handlers), logger.level, logger.propagate
    try:
        yield
    finally:
        others = [each for each in logger.handlers if not isinstance(each, _Lines)]
        logger.handlers = others + [each for each in handlers if isinstance(each, _Lines)]
        logger.setLevel(level)
        logger.propagate = propagate


def write_utf8() -> None:
    """Makes a command's output UTF-8, as its files are. A batch job's locale may allow only ASCII."""
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=errors)
