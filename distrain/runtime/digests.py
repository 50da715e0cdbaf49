"""A hash of a call's arguments that is the same in every process, by which ranks compare them."""

import dataclasses
from collections.abc import Iterator, Mapping
from os import PathLike

import numpy as np
import xxhash


def digest_of(value: object) -> int:
    """Of containers, dataclasses, arrays and plain values. Of any other object, only the type counts."""
    digest = xxhash.xxh3_64()
    for part in _parts(value):
        digest.update(part)
    return digest.intdigest()


def _parts(value: object) -> Iterator[bytes]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
    elif isinstance(value, np.ndarray) and value.dtype != object:
        value = value.tobytes()
    elif as_plain := getattr(value, "tolist", None) or getattr(value, "to_dict", None):  # a tensor, or a table
        value = as_plain()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple) and all(type(item) is int for item in value):
        yield ascii(list(value)).encode()
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item)
    elif isinstance(value, bytes):
        yield b"<%d" % len(value) + value
    else:
        yield ascii(value if isinstance(value, str | int | float | PathLike) else type(value)).encode() + b","
