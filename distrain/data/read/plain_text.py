"""A text file is one document. It is read in passages, cut where tokenizers cut too."""

import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from distrain.data.read.fields import FieldNames
from distrain.data.read.records import DataFile, Passage, Record

PASSAGE_CHARACTERS = 1 << 14
CONTEXT_CHARACTERS = 48  # longer than any special token

# Best first: before a space between words, after a line break, before the punctuation of a script without spaces.
_CUTS = [
    re.compile(rf"(?s:.*){cut}") for cut in (r"\w(?= \w)", r"\S\n(?=\w)", r"\S(?= )", r"\w(?=[，。、,;])", r"\S(?=\n)")
]
_LONGEST_UNCUT = 1 << 20
_LINES_LOOKED_AT = 20
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_JSON_ROW = re.compile(r'\s*\{\s*"(text|messages|conversations?|prompt|instruction|input|input_ids)"\s*:', re.I)


def read_text(file: DataFile, text: TextIO, names: FieldNames) -> Iterator[Record]:
    line = 1
    for passage in passages(iter(lambda: text.read(PASSAGE_CHARACTERS), "")):
        if not passage.before and _JSON_ROW.match(passage.text):
            raise file.error(1, "this file is named as plain text but holds JSON rows. Rename it to end in .jsonl")
        if (nul := passage.text.find("\0")) >= 0:
            raise file.error(
                line + passage.text.count("\n", 0, nul),
                'there is a NUL byte, so this is not text. If it is UTF-16, set "encoding": "utf-16-le" in the source',
            )
        is_first_of_prose = not passage.before and file.is_prose
        yield Record(line, passage, len(passage.text), _doubt(passage.text, names) if is_first_of_prose else "")
        line += passage.text.count("\n")


def _doubt(start: str, names: FieldNames) -> str:
    """A warning if the start of a text file looks like rows."""
    lines = [line.strip(" ") for line in start.split("\n", _LINES_LOOKED_AT)[:_LINES_LOOKED_AT] if line.strip()]
    if _JSON_START.match(start):
        return "are text files that look like JSON, and each is learned as one document. For rows, rename it to .jsonl"
    tabs = {line.strip().count("\t") for line in lines[:-1]}
    has_header = any(
        sum(map(names.uses, line.replace('"', "").split(mark))) > 1 for line in lines[:1] for mark in ",;|\t"
    )
    if has_header or (len(lines) > 2 and len(tabs) == 1 and 0 not in tabs):
        return "are text files that look like a table, and each is learned as one document. For rows, rename it to .csv"
    return ""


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
