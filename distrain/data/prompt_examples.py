"""A prompt as a row of a run's data: its ids, and the record that its rewards read. The cache holds that as JSON."""

import base64
import datetime
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
from PIL import Image

from distrain.data.images.files import encode
from distrain.data.row import Row

# What every reward function may take, so that no column can have these names.
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_TAG = "\0type"
# The values of tables that JSON lacks, each as text and back. A datetime is also a date, so it comes first.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (datetime.timedelta.total_seconds, lambda seconds: datetime.timedelta(seconds=seconds)),
}


@dataclass(frozen=True)
class PromptRow(Row):
    """A row that learns nothing until the model has answered it."""

    prompt: str | list[dict[str, Any]] = ""  # as the record has it, before any template
    prompt_field: str | None = None  # the column that `prompt` stands for
    columns: Mapping[str, Any] = field(default_factory=dict)  # under the file's names
    place: str = ""  # its file and line

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.columns if name != self.prompt_field]


def packed_record(prompt: Any, prompt_field: str | None, columns: Mapping[str, Any]) -> bytes:
    """Raises `TypeError` for a value that cannot be stored."""
    is_copy = isinstance(stored := columns.get(prompt_field or ""), str | list) and stored == prompt
    return json.dumps([None if is_copy else prompt, prompt_field, columns], default=_tagged).encode()


def prompt_row(row: Row, record: bytes, place: str) -> PromptRow:
    prompt, prompt_field, columns = json.loads(record, object_hook=_untagged)
    prompt = columns[prompt_field] if prompt is None else prompt
    return PromptRow(**vars(row), prompt=prompt, prompt_field=prompt_field, columns=columns, place=place)


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Image.Image | os.PathLike):
        return encode(value) if isinstance(value, Image.Image) else os.fspath(value)
    for kind, (as_text, _) in _TYPES.items():
        if isinstance(value, kind):
            return {_TAG: kind.__name__, "value": as_text(value)}
    raise TypeError(f"a value of type {type(value).__name__}")


def _untagged(stored: dict[str, Any]) -> Any:
    readers = (read for kind, (_, read) in _TYPES.items() if kind.__name__ == stored[_TAG])
    return next(readers)(stored["value"]) if _TAG in stored else stored
