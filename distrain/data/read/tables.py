"""Parquet and Arrow files, a few rows at a time. A column whose values do not matter is not decoded: they are `...`."""

import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrain.data.read.fields import MEDIA, FieldNames, fold
from distrain.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Record
from distrain.errors import UserError

_BATCH_ROWS = 128


def read_table(file: DataFile, raw: IO[bytes], names: FieldNames) -> Iterator[Record]:
    number = 0
    try:
        schema, batches = _parquet(raw, names) if file.format == "parquet" else _arrow(raw, names)
        unused = {column.name: MEDIA if is_media(column) else ... for column in schema}
        for batch in batches:
            size = batch.nbytes // max(1, len(batch))
            for row in _rows(batch):
                number += 1
                if batch.nbytes > MAX_ROW_CHARACTERS and _size(row) > MAX_ROW_CHARACTERS:
                    raise file.error(number, TOO_LARGE)
                yield Record(number, unused | row, size)
    except (pa.ArrowException, ValueError) as error:
        cause = str(error).rstrip(". \n")
        raise UserError(f"{file.label} is not a whole {file.format} file: {cause}. Copy or write it again.") from None


def _parquet(raw: IO[bytes], names: FieldNames) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    table = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)  # else a whole row group is read at once
    used = _columns_to_decode(table.schema_arrow, names)
    return table.schema_arrow, table.iter_batches(_BATCH_ROWS, columns=used, use_threads=False)


def _arrow(raw: IO[bytes], names: FieldNames) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    has_footer = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pa.ipc.open_file(raw) if has_footer else pa.ipc.open_stream(raw)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
    used = _columns_to_decode(reader.schema, names)
    return reader.schema, (
        batch.select(used).slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS)
    )


def _columns_to_decode(schema: pa.Schema, names: FieldNames) -> list[str]:
    is_document = names.shape(set(map(fold, schema.names))) == "text"

    def is_wanted(column: pa.Field) -> bool:
        if is_media(column) and names.ignores(column.name):
            return False
        may_belong_to_the_row = "string" in str(column.type) and not column.type.num_fields and not is_document
        is_watched = names.watches(column.name) and not names.ignores(column.name)
        return names.uses(column.name) or is_watched or may_belong_to_the_row

    return [column.name for column in schema if is_wanted(column)] or schema.names[:1]


def is_media(column: pa.Field) -> bool:
    """As `datasets` stores an image, a sound or a video, or a list of them."""
    return "struct<bytes: binary" in str(column.type)


def _rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = [_values(column) for column in batch.columns]
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and pa.types.is_integer(kind.value_type) and not column.null_count and not column.flatten().null_count:
        ends = np.cumsum(pc.list_value_length(column).to_numpy())
        return np.split(column.flatten().to_numpy(), ends[:-1])[: len(column)]  # token ids: too many for Python ints
    values = column.to_pylist(maps_as_pydicts="lossy")
    return [_as_written(value, kind) for value in values] if "struct" in str(kind) or "json" in str(kind) else values


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives each struct the keys of all the others, as nulls. A template would print them."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    return _parsed(value) if isinstance(kind, pa.JsonType) else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text  # `datasets` stores a plain string in a JSON column as it is


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | np.ndarray) else 1
