"""CSV and TSV. Every cell stays text. The header is the first line, or the first below a title."""

import csv
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, NamedTuple, TextIO

from distrain.data.read.fields import FieldNames, fold
from distrain.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Record, RowError

Reopen = Callable[[], AbstractContextManager[TextIO]]

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 50
_LONGEST_NAME = 64
_BELOW_A_TITLE = "follow a header with lines above it, which are left out as a title"
_STRAY_QUOTE = (
    "a quote opens here and closes on a later line, though each of those lines looks like a row of its own. "
    "If the quote is text, put its cell in quotes and double it; if the lines are one cell, save the file as JSONL"
)
_OTHER_HEADER = "this looks like the header of another table, with other columns. Save each table as a file of its own"


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]
    note: str = ""

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read_delimited(file: DataFile, text: TextIO, reopen: Reopen, names: FieldNames) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file, text)
    first = _find_header(file, lines, names)
    if not isinstance(first, _Header):
        yield from first
        return
    if first.dialect["delimiter"] == "\t" and not _is_well_quoted(file, reopen, first):
        first.dialect["quoting"] = csv.QUOTE_NONE  # TSV is written both with and without quoting
    has_cells_of_several_lines = cache(lambda: _has_cells_of_several_lines(file, reopen, first))
    reader = csv.reader(lines, **first.dialect)
    header, note, line = first, first.note, first.line + 1
    try:
        for cells in reader:
            next_line = first.line + reader.line_num + 1
            as_names = _as_names(cells, names)
            if as_names and _has_the_same_fields(as_names, header, names):  # files joined by `cat`
                header = header._replace(line=line, names=as_names)
            elif as_names and _make_a_row_of_several(as_names, names):
                yield Record(line, {}, 0, _OTHER_HEADER)
            elif any(cell.strip() for cell in cells):
                is_stray = next_line > line + 1 and _lines_are_rows(cells, header) and not has_cells_of_several_lines()
                yield _record(file, line, header, cells)._replace(fault=_STRAY_QUOTE if is_stray else "", note=note)
                note = ""
            line = next_line
    except csv.Error as error:
        fix = "Close the cell's quotes, and double each quote within it"
        cause = TOO_LARGE if "field limit" in str(error) else f"a quoted cell is broken ({error}). {fix}"
        raise file.error(line, cause) from None


def _lines(file: DataFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise file.error(number, TOO_LARGE)
        yield line


def _find_header(file: DataFile, lines: Iterator[str], names: FieldNames) -> _Header | list[Record]:
    """Without a header: no record for a file of blank lines, else one with the fault."""
    above: list[_Header] = []
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for number, line in itertools.islice(filled, _LINES_ABOVE_HEADER):
        readings = sorted((_as_header(number, line, mark) for mark in _SEPARATORS[file.format]), key=lambda h: -h.width)
        try:
            header = next((header for header in readings if names.shape(names.renaming(header.names))), None)
        except RowError as error:
            raise file.error(number, str(error)) from None
        if header and _is_below_a_title(header, above, names):
            is_hint = len(above) == 1 and above[0].names[0].startswith("sep=")
            return header._replace(note=_BELOW_A_TITLE if above and not is_hint else "")
        if header:
            break
        above += [reading for reading in readings[:1] if reading.width]
    if not above:
        return []
    widths = [line.width for line in above]
    likeliest = above[widths.index(max(widths, key=lambda width: (widths.count(width), width)))]  # not a title
    return [Record(likeliest.line, {}, 0, f"as a header, {names.no_shape(dict.fromkeys(likeliest.names, '?'))}")]


def _as_header(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line], delimiter=separator))
    # Typed as `a, b`: then the spaces are not part of the cells.
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and cells[0] == cells[0].strip()
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    return _Header(number, next(csv.reader([line], **dialect)), dialect | {"strict": True})


def _is_below_a_title(header: _Header, above: list[_Header], names: FieldNames) -> bool:
    """Whether the lines above are a title. If they are a table, a cell that happens to say "text" is data."""
    above = [line for line in above if not line.names[0].startswith("sep=")]
    if header.width == 1:
        return len(above) <= 1 and all(line.width == 1 or len(header.names) == 1 for line in above)
    like_rows = [line for line in above if line.width > 1 and len(line.names) >= len(header.names)]
    known = sum(map(names.uses, header.names))
    is_title = all(line.width < header.width for line in like_rows) or (known == header.width and len(like_rows) < 2)
    return not like_rows or (known > 1 and is_title)


def _rows_again(file: DataFile, reopen: Reopen, header: _Header) -> Iterator[list[str]]:
    with reopen() as text:
        yield from csv.reader(itertools.islice(_lines(file, text), header.line, None), **header.dialect)


def _is_well_quoted(file: DataFile, reopen: Reopen, header: _Header) -> bool:
    try:
        for _ in _rows_again(file, reopen, header):
            pass
    except csv.Error:
        return False
    return True


def _has_cells_of_several_lines(file: DataFile, reopen: Reopen, header: _Header) -> bool:
    """Whether some cell is beyond doubt one of several lines. The file's writer then knew how to quote."""
    with suppress(csv.Error):  # the reading proper reports it, with its line
        rows = _rows_again(file, reopen, header)
        return any("\n" in "".join(cells) and not _lines_are_rows(cells, header) for cells in rows)
    return False


def _lines_are_rows(cells: list[str], header: _Header) -> bool:
    """Whether each line of a record that spans several would be a whole row without the quotes."""
    separator = header.dialect["delimiter"]
    lines = [line.split(separator) for line in separator.join(cells).split("\n") if line]
    may_be_prose = separator in ",;" and not header.dialect["skipinitialspace"]

    def is_row(line: list[str]) -> bool:
        is_prose = may_be_prose and all(cell.startswith(" ") for cell in line[1:])
        return len(line) == len(header.names) and sum(map(bool, line)) > 1 and not is_prose

    return len(lines) > 1 and all(map(is_row, lines))


def _as_names(cells: list[str], names: FieldNames) -> list[str]:
    """The cells as the names of columns, if one of them is a field's name; else none."""
    if len(cells) < 2 or max(map(len, cells)) > _LONGEST_NAME:
        return []
    spelled = [cell.lstrip("\ufeff").strip('" ') for cell in cells]
    return spelled if any(map(names.uses, spelled)) else []


def _has_the_same_fields(others: list[str], header: _Header, names: FieldNames) -> bool:
    """Whether a row names the header's columns, in any order; unused ones may differ where it has several in use."""
    before, now = set(map(fold, header.names)), set(map(fold, others))
    used = set(filter(names.uses, before))
    return before == now or (len(used) > 1 and used <= now)


def _make_a_row_of_several(others: list[str], names: FieldNames) -> bool:
    """One cell that says "text" is data."""
    return names.shape(set(map(fold, others))) in ("completion", "instruction", "pair")


def _record(file: DataFile, line: int, header: _Header, cells: list[str]) -> Record:
    width = len(header.names)
    unnamed = itertools.chain(cells[width:], [cells[-1]] if len(cells) == width and not header.names[-1] else [])
    if any(name.strip() for name in header.names[len(cells) :]) or any(cell.strip() for cell in unnamed):
        raise file.error(
            line,
            f"the row has {len(cells)} cells, but the header on line {header.line} names {header.width}. "
            f"Fill in missing cells, and put quotes round a cell that holds {header.dialect['delimiter']!r}",
        )
    size = sum(map(len, cells))
    if size > MAX_ROW_CHARACTERS:
        raise file.error(line, TOO_LARGE)
    return Record(line, dict(zip(header.names, cells, strict=False)), size)
