"""Where the `distrain` logger's lines go. Modules only call `logging.getLogger(__name__)`."""

import logging
from typing import TextIO

from distrain.runtime.secrets import redact


class _Lines(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            tqdm.write(prefix + redact(self.format(record)), file=self.stream)  # keeps a progress bar below the text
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
