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
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item)
    elif isinstance(value, np.ndarray | np.generic | bytes):
        content = value if isinstance(value, bytes) else value.tobytes()
        yield b"<%d" % len(content)
        yield content
    else:
        yield ascii(value if isinstance(value, str | int | float | PathLike) else type(value)).encode() + b","
