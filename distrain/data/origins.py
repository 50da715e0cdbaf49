"""Where a row's tokens came from: their files and lines, in words."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distrain.data.read.flat import FlatFile
from distrain.data.read.records import NEXT_ON_LINE
from distrain.data.store import StoredPart
from distrain.data.windows import Stretch

_BLOCK_TOKENS = 1 << 16


class Origins:
    """Finds the files and lines of stored tokens. The tokenizer tells where the lines of a plain text file end."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._breaks_before_block: dict[StoredPart, np.ndarray] = {}

    def of(self, stretches: Iterable[Stretch]) -> str:
        """Such as `web.jsonl, line 3 to 7; tokens.bin, token 0 to 99`. Tokens count from 0."""
        return "; ".join(place for stretch in stretches for place in self._places(*stretch))

    def _places(self, stored: StoredPart | FlatFile, start: int, stop: int) -> Iterator[str]:
        if isinstance(stored, FlatFile):
            yield f"{stored.label}, token {start} to {stop - 1}"
        elif stored.summary.kind == "text":
            yield from self._of_documents(stored, start, stop)
        else:
            examples = stored.array("examples")
            example = examples[bisect.bisect_right(examples["start"], start) - 1]
            yield stored.place(int(example["file"]), int(example["line"]))

    def _of_documents(self, part: StoredPart, start: int, stop: int) -> Iterator[str]:
        first, last = np.searchsorted(part.array("ends"), [start, stop - 1], side="right")
        bounds = [0, *itertools.accumulate(part.summary.file_tokens)]
        for file, places in itertools.groupby(part.array("places")[first : last + 1].tolist(), lambda place: place[0]):
            lines = [line for _, line in places]
            if part.part.files[file].format == "text":  # its documents span many lines
                tokens = (max(start, bounds[file]), min(stop, bounds[file + 1]) - 1)
                lines = [1 + self._breaks_before(part, at) - self._breaks_before(part, bounds[file]) for at in tokens]
            until = f" to {lines[-1] % NEXT_ON_LINE}" if (lines[-1] - lines[0]) % NEXT_ON_LINE else ""
            yield part.place(file, lines[0]) + until

    def _breaks_before(self, part: StoredPart, position: int) -> int:
        """The line breaks in a part's tokens before that one. The part is read once, for a sum at every block."""
        tokens, breaks = part.array("tokens"), self._breaks_in_token
        if part not in self._breaks_before_block:
            blocks = (tokens[start : start + _BLOCK_TOKENS] for start in range(0, len(tokens), _BLOCK_TOKENS))
            self._breaks_before_block[part] = np.cumsum([0, *(breaks[block].sum() for block in blocks)])
        block = position // _BLOCK_TOKENS
        return int(self._breaks_before_block[part][block] + breaks[tokens[block * _BLOCK_TOKENS : position]].sum())

    @functools.cached_property
    def _breaks_in_token(self) -> np.ndarray:
        texts = self._tokenizer.batch_decode([[id] for id in range(max(self._tokenizer.get_vocab().values()) + 1)])
        return np.array([text.count("\n") for text in texts])
