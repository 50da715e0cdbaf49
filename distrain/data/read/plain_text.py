"""A text file is one document. It is read in passages, cut where tokenizers cut too."""

import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from distrain.data.read.records import DataFile, Passage, Record

PASSAGE_CHARACTERS = 1 << 14
CONTEXT_CHARACTERS = 48  # longer than any special token

# Best first: before a space between words, after a line break, before the punctuation of a script without spaces.
_CUTS = [
    re.compile(rf"(?s:.*){cut}") for cut in (r"\w(?= \w)", r"\S\n(?=\w)", r"\S(?= )", r"\w(?=[，。、,;])", r"\S(?=\n)")
]
_LONGEST_UNCUT = 1 << 20
_JSON_ROW = re.compile(r'\s*\{\s*"(text|messages|conversations?|prompt|instruction|input|input_ids)"\s*:', re.I)


def read_text(file: DataFile, text: TextIO) -> Iterator[Record]:
    line = 1
    for passage in passages(iter(lambda: text.read(PASSAGE_CHARACTERS), "")):
        if not passage.before and _JSON_ROW.match(passage.text):
            raise file.error(1, "this file is named as plain text but holds JSON rows. Rename it to end in .jsonl")
        if (nul := passage.text.find("\0")) >= 0:
            raise file.error(
                line + passage.text.count("\n", 0, nul),
                'there is a NUL byte, so this is not text. If it is UTF-16, set "encoding": "utf-16-le" in the source',
            )
        yield Record(line, passage, len(passage.text))
        line += passage.text.count("\n")


def passages(blocks: Iterable[str]) -> Iterator[Passage]:
    held, before = "", ""
    for block in blocks:
        if cut := _last_cut(held):
            yield Passage(held[:cut], before, last=False)
            held, before = held[cut:], (before + held[:cut])[-CONTEXT_CHARACTERS:]
        held += block
    yield Passage(held, before)


def _last_cut(text: str) -> int:
    fresh = max(0, len(text) - PASSAGE_CHARACTERS)  # what came before has been searched
    for pattern in _CUTS:
        if match := pattern.match(text, fresh):
            return match.end()
    return len(text) if len(text) >= _LONGEST_UNCUT else 0
