"""JSON rows, one at a time: a line each, one after another, or in a list of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from distrain.data.read.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    NEXT_ON_LINE,
    TOO_DEEP,
    TOO_LARGE,
    DataFile,
    Record,
    is_too_deep,
)

_BLOCK = 1 << 18
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # files joined by `cat` have a byte-order mark in the middle
_LONGEST_LITERAL = 16  # a value cut off by the buffer's end fails within this many characters of it
_DECODER = json.JSONDecoder()


def read_json_rows(file: DataFile, text: TextIO) -> Iterator[Record]:
    scanner = _Scanner(file, text)
    list_line = None
    while character := scanner.peek():
        if character == ("[" if list_line is None else "]"):
            list_line = scanner.line if list_line is None else None
            scanner.advance(scanner.at + 1)
        elif character == "{":
            yield scanner.record()
        else:
            found = scanner.buffer[scanner.at : scanner.at + 30].partition("\n")[0]
            raise file.error(
                scanner.line, f'a row is a JSON object such as {{"text": "..."}}, not {found!r}. Fix or remove it'
            )
    if list_line is not None:
        raise file.error(scanner.line, f"the list from line {list_line} is never closed. Copy or write the file again")


class _Scanner:
    def __init__(self, file: DataFile, text: TextIO) -> None:
        self.file, self.text = file, text
        self.buffer, self.at, self.line = "", 0, 1
        self.number = 0  # of the latest record

    def peek(self) -> str:
        """The first character of the next value; empty at the file's end."""
        while not (match := _NEXT_VALUE.search(self.buffer, self.at)):
            self.advance(len(self.buffer))
            if not self._read_more():
                return ""
        self.advance(match.start())
        return match.group()

    def advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def record(self) -> Record:
        self.number = self.number + NEXT_ON_LINE if self.number % NEXT_ON_LINE == self.line else self.line
        content, end = self._decode()
        if end - self.at > MAX_ROW_CHARACTERS:
            raise self.file.error(self.number, TOO_LARGE)
        brackets = self.buffer.count("{", self.at, end) + self.buffer.count("[", self.at, end)
        if brackets > MAX_NESTING and is_too_deep(content):
            raise self.file.error(self.number, TOO_DEEP)
        record = Record(self.number, content, end - self.at)
        self.advance(end)
        return record

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return _DECODER.raw_decode(self.buffer, self.at)
            except RecursionError:
                raise self.file.error(self.number, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _LONGEST_LITERAL
                if cut_off and len(self.buffer) - self.at > MAX_ROW_CHARACTERS:
                    raise self.file.error(self.number, TOO_LARGE) from None
                if not (cut_off and self._read_more()):
                    raise self.file.error(self.number, self._explain(error)) from None
            except ValueError:
                raise self.file.error(self.number, "a number has thousands of digits. Put it in quotes") from None

    def _read_more(self) -> bool:
        if more := self.text.read(max(_BLOCK, len(self.buffer) - self.at)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self.buffer.count("\n", self.at, error.pos)
        where = f"its character {error.pos - self.at + 1}" if line == self.line else f"line {line}"
        return f"the row is not valid JSON ({error.msg.removesuffix(' at')} at {where}). Fix or remove it"
