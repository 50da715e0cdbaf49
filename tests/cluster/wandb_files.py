"""Reads back what the real wandb client wrote offline."""

import json
import struct
from pathlib import Path

_BLOCK = 32768
_HEADER = 7
_WHOLE, _LAST_PART = 1, 4


def records(output_dir):
    """The records of every start, in order. A run file is a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path(output_dir).glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        data, at, message = file.read_bytes(), _HEADER, b""
        while at + _HEADER <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            message += data[at + _HEADER : at + _HEADER + length]
            at += _HEADER + length
            at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
            if kind in (_WHOLE, _LAST_PART):
                yield Record.FromString(message)
                message = b""


def of_kind(output_dir, kind):
    return [getattr(record, kind) for record in records(output_dir) if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(output_dir):
    return [as_dict(row.item) for row in of_kind(output_dir, "history")]
