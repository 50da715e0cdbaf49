"""Rows that a recipe holds itself, as a list of dicts, and how such a list is told from a list of sources."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any


class GivenRows:
    """A list of dicts as one value, so that it is not copied, measured or printed as settings are."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        return f"<{len(self.rows):,} rows>"


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")  # importing pandas would slow every start


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and _is_plain_mapping(value[0])


def with_rows_held(sources: Any, source_keys: Collection[str]) -> Any:
    """The value of `data.train` or `data.eval`, with each list of rows in it as `GivenRows`."""
    if not isinstance(sources, list | tuple):
        return _held(sources)
    is_rows = all(map(_is_plain_mapping, sources)) and not all(_is_a_source(each, source_keys) for each in sources)
    return GivenRows(sources) if is_rows else [_held(source) for source in sources]


def _held(source: Any) -> Any:
    if type(source) is dict and is_list_of_dicts(source.get("path")):
        return source | {"path": GivenRows(source["path"])}
    return GivenRows(source) if is_list_of_dicts(source) else source


def _is_plain_mapping(value: Any) -> bool:
    return hasattr(value, "keys") and not hasattr(value, "column_names") and not is_data_frame(value)


def _is_a_source(keys: Any, source_keys: Collection[str]) -> bool:
    """A mistyped key or a missing path makes no row either, and as a source's it gets the better error."""
    return all(key in source_keys or difflib.get_close_matches(str(key), source_keys, cutoff=0.8) for key in keys)
