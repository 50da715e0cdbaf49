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
_JSON_ROWS = re.compile(r'\s*(\[\s*\{\s*"[^"\n]*"\s*:|\{ *"[^"\n]*" *:.*\},?\s*(\n\s*\{|\Z))')
_JSON_ROW = re.compile(r'\s*\{\s*"(text|messages|conversations?|prompt|instruction|input|input_ids)"\s*:', re.I)


def read_text(file: DataFile, text: TextIO, names: FieldNames) -> Iterator[Record]:
    line = 1
    for passage in passages(iter(lambda: text.read(PASSAGE_CHARACTERS), "")):
        if not passage.before and (fault := _holds_rows(file, passage.text, names)):
            yield Record(1, {}, 0, f"this file is named as plain text but {fault}")
            return
        if (nul := passage.text.find("\0")) >= 0:
            raise file.error(
                line + passage.text.count("\n", 0, nul),
                'there is a NUL byte, so this is not text. If it is UTF-16, set "encoding": "utf-16-le" in the source',
            )
        yield Record(line, passage, len(passage.text))
        line += passage.text.count("\n")


def _holds_rows(file: DataFile, start: str, names: FieldNames) -> str:
    """What shows that a text file is rows, with the fix. Source code and logs may look like anything."""
    if _JSON_ROW.match(start):
        return "holds JSON rows. Rename it to end in .jsonl"
    if not file.is_prose:
        return ""
    as_text = "or in .log to learn it as one document"
    if _JSON_ROWS.match(start):
        return f"holds JSON rows. Rename it to end in .jsonl, {as_text}"
    lines = [line.strip() for line in start.split("\n", _LINES_LOOKED_AT)[:_LINES_LOOKED_AT] if line.strip()]
    tabs = {line.count("\t") for line in lines[:-1]}
    has_header = any(
        sum(map(names.uses, line.replace('"', "").split(mark))) > 1 for line in lines[:1] for mark in ",;|\t"
    )
    if has_header or (len(lines) > 2 and len(tabs) == 1 and 0 not in tabs):
        return f"holds a table. Rename it to end in .csv and give it a header, {as_text}"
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
