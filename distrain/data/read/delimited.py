"""CSV and TSV. Every cell stays text. The header is the first line whose cells make a known row."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from distrain.data.read.fields import FieldNames, fold
from distrain.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Record, RowError

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 50


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def read_delimited(file: DataFile, text: TextIO, same_text: TextIO, names: FieldNames) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file, text)
    if (header := _find_header(file, lines, names)) is None:
        return
    if header.dialect["delimiter"] == "\t" and not _quotes_pair_up(file, same_text, header):
        header.dialect["quoting"] = csv.QUOTE_NONE  # TSV is written both with and without quoting
    reader = csv.reader(lines, **header.dialect)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not _repeats(header, cells):
                yield _record(file, line, header, cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        mend = "Close the cell's quotes, and double each quote within it"
        cause = TOO_LARGE if "field limit" in str(error) else f"a quoted cell is broken ({error}). {mend}"
        raise file.error(line, cause) from None


def _lines(file: DataFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise file.error(number, TOO_LARGE)
        yield line


def _find_header(file: DataFile, lines: Iterator[str], names: FieldNames) -> _Header | None:
    """None for a file of blank lines."""
    misses = []
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for number, line in itertools.islice(filled, _LINES_ABOVE_HEADER):
        readings = [_as_header(number, line, separator) for separator in _SEPARATORS[file.format]]
        for header in sorted(readings, key=lambda header: -len(header.names)):
            try:
                if _is_header(header, names, misses):
                    return header
            except RowError as error:
                raise file.error(number, str(error)) from None
        misses.append(max(readings, key=lambda header: len(header.names)))
    if not misses:
        return None
    likeliest = _likeliest(misses)
    raise file.error(likeliest.line, f"as a header, {names.no_shape(dict.fromkeys(likeliest.names, '?'))}")


def _as_header(number: int, line: str, separator: str) -> _Header:
    spaced = separator != "\t" and f"{separator} " in line  # typed as `a, b`: the spaces are not part of the cells
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    return _Header(number, next(csv.reader([line], **dialect)), dialect | {"strict": True})


def _is_header(header: _Header, names: FieldNames, lines_above: list[_Header]) -> bool:
    # Below a header of unknown names, a cell that happens to say "text" is data.
    filled = [sum(bool(name.strip()) for name in line.names) for line in (header, *lines_above)]
    if filled[0] > 1 and filled[1:].count(filled[0]) > 0 and sum(map(names.uses, header.names)) < 2:
        same_width = [line for line, count in zip(lines_above, filled[1:], strict=True) if count == filled[0]]
        if any(line.dialect == header.dialect and line.line == header.line - 1 for line in same_width):
            return False
    return names.shape(names.renaming(header.names)) is not None


def _likeliest(lines: list[_Header]) -> _Header:
    """The first line that is as wide as most are, since a title is narrower."""
    widths = [sum(bool(name.strip()) for name in line.names) for line in lines]
    return lines[widths.index(max(widths, key=widths.count))]


def _quotes_pair_up(file: DataFile, text: TextIO, header: _Header) -> bool:
    try:
        for _ in csv.reader(itertools.islice(_lines(file, text), header.line, None), **header.dialect):
            pass
    except csv.Error:
        return False
    return True


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Files joined by `cat` repeat their header."""
    return len(cells) > 1 and cells[1:] == header.names[1:] and fold(cells[0]) == fold(header.names[0])


def _record(file: DataFile, line: int, header: _Header, cells: list[str]) -> Record:
    width = len(header.names)
    unnamed = itertools.chain(cells[width:], [cells[-1]] if len(cells) == width and not header.names[-1] else [])
    if any(name.strip() for name in header.names[len(cells) :]) or any(cell.strip() for cell in unnamed):
        raise file.error(
            line,
            f"the row has {len(cells)} cells, but the header on line {header.line} names "
            f"{sum(bool(name.strip()) for name in header.names)}. "
            f"Fill in missing cells, and put quotes round a cell that holds {header.dialect['delimiter']!r}",
        )
    size = sum(map(len, cells))
    if size > MAX_ROW_CHARACTERS:
        raise file.error(line, TOO_LARGE)
    return Record(line, dict(zip(header.names, cells, strict=False)), size)
