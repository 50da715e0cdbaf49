"""CSV and TSV. Every cell stays text. The header is the first line, or the first below a title."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from distrain.data.read.fields import FieldNames, fold
from distrain.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Record, RowError

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 50
_BELOW_A_TITLE = "follow a header with lines above it, which are left out as a title"
_HEADER_IN_A_CELL = "follow a header that looks like a row of data, which a new run would refuse"
_STRAY_QUOTE = "have a quoted cell over several lines that each look like a row. Check it for a stray quote"


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]
    warning: str = ""

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read_delimited(file: DataFile, text: TextIO, same_text: TextIO, names: FieldNames) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file, text)
    if (header := _find_header(file, lines, names)) is None:
        return
    warning = header.warning
    if header.dialect["delimiter"] == "\t":
        warning = _settle_quoting(file, same_text, header, names) or warning
    reader = csv.reader(lines, **header.dialect)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not _repeats(header, cells):
                spans_rows = header.line + reader.line_num > line + 1 and _lines_are_rows(cells, header)
                yield _record(file, line, header, cells)._replace(warning=warning or _STRAY_QUOTE * spans_rows)
                warning = ""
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
            header = next((header for header in readings if names.shape(names.renaming(header.names))), None)
        except RowError as error:
            raise file.error(number, str(error)) from None
        if header and _is_below_a_title(header, above, names):
            is_hint = len(above) == 1 and above[0].names[0].startswith("sep=")
            return header._replace(warning=_BELOW_A_TITLE if above and not is_hint else "")
        if header and names.lenient:
            return header._replace(warning=_HEADER_IN_A_CELL)
        if header:
            break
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


def _is_below_a_title(header: _Header, above: list[_Header], names: FieldNames) -> bool:
    """Whether the lines above are a title. If they are a table, a cell that happens to say "text" is data."""
    above = [line for line in above if not line.names[0].startswith("sep=")]
    if header.width == 1:
        return len(above) <= 1 and all(line.width == 1 or len(header.names) == 1 for line in above)
    like_rows = [line for line in above if line.width > 1 and len(line.names) >= len(header.names)]
    known = sum(map(names.uses, header.names))
    is_title = all(line.width < header.width for line in like_rows) or (known == header.width and len(like_rows) < 2)
    return not like_rows or (known > 1 and is_title)


def _settle_quoting(file: DataFile, text: TextIO, header: _Header, names: FieldNames) -> str:
    """TSV is written both with and without quoting. A file that gives other rows either way is refused."""
    reader = csv.reader(itertools.islice(_lines(file, text), header.line, None), **header.dialect)
    merged, lines_read, fits_unquoted = 0, 0, header.width > 1
    try:
        for cells in reader:
            if reader.line_num > lines_read + 1:
                fits_unquoted &= _lines_are_rows(cells, header)
                merged = merged or header.line + lines_read + 1
            lines_read = reader.line_num
    except csv.Error:
        header.dialect["quoting"] = csv.QUOTE_NONE
        return ""
    if not (merged and fits_unquoted and file.format == "tsv"):
        return ""
    if names.lenient:
        return f"are in a file that a new run would refuse: a quote on line {merged} joins several rows into one"
    raise file.error(
        merged,
        "a quote opens here and closes on a later line, though each line between looks like a row of its own. "
        "Put the cell in quotes and double the quote within it, or save the file as CSV or JSONL",
    )


def _lines_are_rows(cells: list[str], header: _Header) -> bool:
    """Whether each line of a record that spans several would be a whole row without the quotes."""
    separator = header.dialect["delimiter"]
    lines = [line.split(separator) for line in separator.join(cells).split("\n") if line]
    return header.width > 1 and all(len(line) == len(header.names) and line[0] for line in lines)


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
