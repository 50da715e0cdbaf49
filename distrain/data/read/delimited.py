"""CSV and TSV. Every cell stays text. The header is the first line whose cells make a known row."""

import csv
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from distrain.data.read.fields import FieldNames, fold
from distrain.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Record, RowError

log = logging.getLogger(__name__)

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 50


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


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
        fix = "Close the cell's quotes, and double each quote within it"
        cause = TOO_LARGE if "field limit" in str(error) else f"a quoted cell is broken ({error}). {fix}"
        raise file.error(line, cause) from None


def _lines(file: DataFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise file.error(number, TOO_LARGE)
        yield line


def _find_header(file: DataFile, lines: Iterator[str], names: FieldNames) -> _Header | None:
    """None for a file of blank lines."""
    above: list[_Header] = []
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for number, line in itertools.islice(filled, _LINES_ABOVE_HEADER):
        readings = sorted((_as_header(number, line, mark) for mark in _SEPARATORS[file.format]), key=lambda h: -h.width)
        try:
            header = next((header for header in readings if _is_header(header, names, above)), None)
        except RowError as error:
            raise file.error(number, str(error)) from None
        if header:
            if above:
                log.info(f"{file.path}: the header is on line {number}; the lines above it are left out")
            return header
        above += [reading for reading in readings[:1] if reading.width]
    if not above:
        return None
    widths = [line.width for line in above]
    likeliest = above[widths.index(max(widths, key=lambda width: (widths.count(width), width)))]  # not a title
    raise file.error(likeliest.line, f"as a header, {names.no_shape(dict.fromkeys(likeliest.names, '?'))}")


def _as_header(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line], delimiter=separator))
    # Typed as `a, b`: then the spaces are not part of the cells.
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and cells[0] == cells[0].strip()
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    return _Header(number, next(csv.reader([line], **dialect)), dialect | {"strict": True})


def _is_header(header: _Header, names: FieldNames, above: list[_Header]) -> bool:
    """Within a table whose header we do not know, a cell that happens to say "text" is data."""
    is_within_a_table = len(above) > 1 and above[-2].width == above[-1].width == header.width > 1
    if is_within_a_table and sum(map(names.uses, header.names)) < 2:
        return False
    return names.shape(names.renaming(header.names)) is not None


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
            f"the row has {len(cells)} cells, but the header on line {header.line} names {header.width}. "
            f"Fill in missing cells, and put quotes round a cell that holds {header.dialect['delimiter']!r}",
        )
    size = sum(map(len, cells))
    if size > MAX_ROW_CHARACTERS:
        raise file.error(line, TOO_LARGE)
    return Record(line, dict(zip(header.names, cells, strict=False)), size)
