"""Tells a file's format by its name, and reads it."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from distrain.data.read.delimited import read_delimited
from distrain.data.read.fields import FieldNames
from distrain.data.read.json_rows import read_json_rows
from distrain.data.read.plain_text import read_text
from distrain.data.read.records import TABLE_FORMATS, DataFile, Record
from distrain.errors import UserError

_ROW_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_TEXT_SUFFIXES = """
    txt text raw tokens md markdown mdx rst adoc org tex log srt html htm xml css yaml yml toml ini cfg
    py pyi pyx c h cc cpp cxx hpp cu cuh cs java kt scala go rs swift m js jsx mjs ts tsx vue rb php pl lua r jl
    hs ml ex exs erl clj lisp el dart zig sh bash zsh ps1 sql proto f90 v sv vhd asm s lean sol
"""
_FORMATS = _ROW_FORMATS | {f".{suffix}": "text" for suffix in _TEXT_SUFFIXES.split()}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_COMPRESSIONS[".zip"] = "zip"
_LFS_POINTER = b"version https://git-lfs."
KNOWN_FORMATS = (
    ".jsonl, .json, .csv, .tsv, .parquet, .arrow, .txt or source code (also with .gz, .bz2, .xz, .zst or .zip)"
)
# Archives, compressed files, spreadsheets, databases and tables; and JSON rows.
_DATA_SUFFIXES = """
    zip 7z rar tar tgz gz gzip bz2 xz zst zstd lz4 lzma br snappy xlsx xls ods db sqlite sqlite3 duckdb
    avro orc feather ipc pkl pickle h5 hdf5 tfrecord mds
"""
_START_OF_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*\{\s*"|\{ ?"[^\n]*\}\r?\n\{)|PAR1|ARROW1')
_LEFTOVERS = (".bak", ".old", ".orig", ".tmp", ".swp")


def recognise(path: Path, encoding: str | None = None) -> DataFile | None:
    if path.name.lower().endswith((".parquet.gz", ".parquet.gzip")):  # pandas' name for compression within the file
        return DataFile(path, "parquet", None, encoding)
    compression = _COMPRESSIONS.get(path.suffix.lower())
    file_format = _FORMATS.get((Path(path.stem) if compression else path).suffix.lower())
    if file_format is None or (compression and file_format in TABLE_FORMATS):
        return None
    return DataFile(path, file_format, compression, encoding)


def looks_like_data(path: Path) -> bool:
    """Whether a file of no known format may hold rows, by its suffix or its first bytes."""
    if path.suffix.lower() in _LEFTOVERS or path.name.endswith("~"):
        return False
    if path.suffix.lower().removeprefix(".") in _DATA_SUFFIXES.split():
        return True
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(_START_OF_ROWS.match(file.read(1 << 16)))


def read_records(file: DataFile, raw: IO[bytes], names: FieldNames) -> Iterator[Record]:
    """The records of `file`, whose bytes are `raw`, in constant memory."""
    try:
        _refuse_lfs_pointer(file, raw)
        if file.format in TABLE_FORMATS:
            from distrain.data.read.tables import read_table

            yield from read_table(file, raw, names)
        else:
            yield from _read_characters(file, raw, names)
    except UnicodeError:
        raise file.error(
            _undecodable_line(file),
            f"the bytes are not {file.encoding or 'UTF-8'} text. Save the file as UTF-8, or name its encoding "
            'in the source, such as {"path": ..., "encoding": "cp1252"} (or "utf-16", "gb18030")',
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        kind = file.compression or file.format
        raise UserError(f"{file.label} is not a whole {kind} file: {error}. Copy or write it again.") from None


def _refuse_lfs_pointer(file: DataFile, raw: IO[bytes]) -> None:
    """A clone made without Git LFS has these in place of a data set's files. As text, one would be learned."""
    if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise UserError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file.")
    raw.seek(0)


def _read_characters(file: DataFile, raw: IO[bytes], names: FieldNames) -> Iterator[Record]:
    text = _as_text(file, raw)
    if file.format == "text":
        yield from read_text(file, text, names)
    elif file.format == "json":
        yield from read_json_rows(file, text)
    else:
        yield from read_delimited(file, text, lambda: _text_again(file), names)


@contextmanager
def _text_again(file: DataFile) -> Iterator[TextIO]:
    with file.open() as raw:
        yield _as_text(file, raw)


def _as_text(file: DataFile, raw: IO[bytes]) -> TextIO:
    is_utf8 = codecs.lookup(file.encoding or "utf-8").name == "utf-8"
    return io.TextIOWrapper(_decompressed(file, raw), encoding="utf-8-sig" if is_utf8 else file.encoding)


def _decompressed(file: DataFile, raw: IO[bytes]) -> Any:
    compression = file.compression
    if compression == "zip":
        return _only_member(file, zipfile.ZipFile(raw))
    if compression in ("zstd", "lz4"):
        import pyarrow  # unlike zstandard's reader, its reader notices a file that is cut short

        return pyarrow.CompressedInputStream(raw, compression)
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](raw) if compression else raw


def _only_member(file: DataFile, archive: zipfile.ZipFile) -> IO[bytes]:
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise UserError(f"{file.label} holds {len(members):,} files, and only a zip of one is read. Unpack it.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # it has a password, or a method that Python lacks
        raise UserError(f"{file.label} cannot be read: {error}. Unpack it.") from None


def _undecodable_line(file: DataFile) -> int:
    number = 1
    with _text_again(file) as text:
        try:
            while line := text.readline(1 << 20):
                number += line.endswith("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
    return number
