"""Tells a file's format by its name, and reads it."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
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
_LFS_POINTER = b"version https://git-lfs."
KNOWN_FORMATS = ".jsonl, .json, .csv, .tsv, .parquet, .arrow, .txt or source code (also with .gz, .bz2, .xz or .zst)"


def recognise(path: Path, encoding: str | None = None) -> DataFile | None:
    if path.name.lower().endswith((".parquet.gz", ".parquet.gzip")):  # pandas' name for compression within the file
        return DataFile(path, "parquet", None, encoding)
    compression = _COMPRESSIONS.get(path.suffix.lower())
    file_format = _FORMATS.get((Path(path.stem) if compression else path).suffix.lower())
    if file_format is None or (compression and file_format in TABLE_FORMATS):
        return None
    return DataFile(path, file_format, compression, encoding)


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
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        kind = file.compression or file.format
        raise UserError(f"{file.path} is not a whole {kind} file: {error}. Copy or write it again.") from None


def _refuse_lfs_pointer(file: DataFile, raw: IO[bytes]) -> None:
    """A clone made without Git LFS has these in place of a data set's files. As text, one would be learned."""
    if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise UserError(f"{file.path} is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file.")
    raw.seek(0)


def _read_characters(file: DataFile, raw: IO[bytes], names: FieldNames) -> Iterator[Record]:
    text = _as_text(file, raw)
    if file.format == "text":
        yield from read_text(file, text, names)
    elif file.format == "json":
        yield from read_json_rows(file, text)
    else:
        with file.path.open("rb") as again:
            yield from read_delimited(file, text, _as_text(file, again), names)


def _as_text(file: DataFile, raw: IO[bytes]) -> TextIO:
    is_utf8 = codecs.lookup(file.encoding or "utf-8").name == "utf-8"
    return io.TextIOWrapper(_decompressed(raw, file.compression), encoding="utf-8-sig" if is_utf8 else file.encoding)


def _decompressed(raw: IO[bytes], compression: str | None) -> Any:
    if compression in ("zstd", "lz4"):
        import pyarrow  # unlike zstandard's reader, its reader notices a file that is cut short

        return pyarrow.CompressedInputStream(raw, compression)
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](raw) if compression else raw


def _undecodable_line(file: DataFile) -> int:
    number = 1
    with file.path.open("rb") as raw:
        text = _as_text(file, raw)
        try:
            while line := text.readline(1 << 20):
                number += line.endswith("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
    return number
