"""Data in memory (a `Dataset`, a DataFrame, a list of dicts) is saved in the cache by content, and read from there."""

import datetime
import decimal
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from distrain.data.cache import Cache
from distrain.data.images.files import BadImage, as_data_uri, encode
from distrain.data.read.folders import choose_split
from distrain.data.read.records import TOO_DEEP
from distrain.data.read.tables import is_media
from distrain.errors import UserError
from distrain.recipe import Recipe, Source
from distrain.recipe.given_rows import GivenRows, is_data_frame

_SCALARS = {str, int, float, bool, type(None)}


def store_datasets(recipe: Recipe) -> Recipe:
    """The recipe with a path in place of all data in memory, so that it can be saved and run again."""
    cache = Cache(recipe.data.cache_dir)
    for role, sources in (("train", recipe.data.train), ("eval", recipe.data.eval)) if recipe.objective.rewards else ():
        for source in sources or ():
            _refuse_lost_values(source, f"data.{role}")
    stored = {
        role: tuple(stored_source(source, role, cache) for source in sources)
        for role, sources in (("train", recipe.data.train), ("eval", recipe.data.eval))
        if sources and not all(isinstance(source.path, str) for source in sources)
    }
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=stored)}) if stored else recipe


def _refuse_lost_values(source: Source, title: str) -> None:
    """Rewards read every column, and must not get the stand-in of an object that JSON cannot hold."""

    def refuse(place: str, value: Any) -> None:
        if not (isinstance(value, os.PathLike | datetime.date | bytes | bytearray) or hasattr(value, "getexif")):
            raise UserError(
                f"{place} holds a {type(value).__name__}, which cannot be kept for the rewards. Convert it to text, "
                "a number, a list or a dict, or name it in the source's ignore."
            )

    if isinstance(source.path, GivenRows) or is_data_frame(source.path):
        for index, row in enumerate(plain_rows(source.path, title)):
            for name in (name for name in row if type(row[name]) not in _SCALARS and name not in source.ignore):
                json.dumps(row[name], default=functools.partial(refuse, f"{title}[{index}][{name!r}]"))


def stored_source(source: Source, role: str, cache: Cache) -> Source:
    if isinstance(source.path, str):
        return source
    dataset = source.path
    if isinstance(dataset, GivenRows) or is_data_frame(dataset):
        return source.model_copy(update={"path": str(_store_rows(dataset, f"data.{role}", cache))})
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(list(dataset), source.split, role, "The DatasetDict")]
    elif source.split is not None:
        raise UserError(f"data.{role}: a Dataset has no splits. Remove split, or pass the DatasetDict.")
    return source.model_copy(update={"path": str(store(dataset, cache)), "split": None})


def is_stored(path: str, cache: Cache) -> bool:
    """Whether a source's path is that of data which was in memory."""
    return cache.root / "datasets" in Path(path).parents[:2]


def stored_name(path: str, cache: Cache) -> Path | None:
    """For data that was in memory, a name that follows from its content alone."""
    return Path(path).relative_to(cache.root) if is_stored(path, cache) else None


def plain_rows(rows: Any, title: str = "rows") -> Iterator[dict[str, Any]]:
    """The dicts of a list, DataFrame or `Dataset`, with Python's own values in place of arrays and tensors."""
    if isinstance(rows, GivenRows):
        rows = rows.rows
    elif is_data_frame(rows):
        if not rows.columns.is_unique:
            raise UserError(f"{title} has two columns named {rows.columns[rows.columns.duplicated()][0]!r}. Drop one.")
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "save_to_disk") and not isinstance(rows, Mapping) and rows.format["type"] != "custom":
        rows = _with_plain_media(rows)
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"{title} is a {type(rows).__name__}. Pass a list of dicts, one for each row, or a DataFrame.")
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f'{title}[{index}] is a {type(row).__name__}, but a row is a dict such as {{"text": ...}}.')
        try:
            yield plain_value(row)
        except RecursionError:
            raise UserError(f"{title}[{index}]: {TOO_DEEP}.") from None


def plain_value(value: Any) -> Any:
    """With dicts, lists and numbers in place of other mappings, tuples, arrays and tensors."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {str(key): plain_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(value) if _SCALARS.issuperset(map(type, value)) else list(map(plain_value, value))
    return float(value) if isinstance(value, decimal.Decimal) else value


def _store_rows(rows: Any, title: str, cache: Cache) -> Path:
    """As JSON lines, since a table cannot hold rows of different shapes, or a number in one and a list in the next."""

    def lines() -> Iterator[bytes]:
        for index, row in enumerate(plain_rows(rows, title)):
            try:
                yield json.dumps(row, default=_as_json).encode() + b"\n"
            except BadImage as error:
                raise UserError(f"{title}[{index}]: an image {error}. Correct it, or remove the row.") from None

    def write_into(folder: Path) -> None:
        with (folder / "rows.jsonl").open("wb") as file:
            file.writelines(lines())

    digest = xxhash.xxh3_128()
    for line in lines():
        digest.update(line)
    return cache.made_once("datasets", digest.hexdigest(), write_into) / "rows.jsonl"


def _as_json(value: Any) -> Any:
    """For what JSON has no form of. An unknown object keeps only its type, so it is refused where a row needs it."""
    if isinstance(value, os.PathLike | datetime.date):
        return str(value)
    if hasattr(value, "getexif"):  # a PIL image
        value = encode(value)
    if isinstance(value, bytes | bytearray):
        return as_data_uri(bytes(value))
    return {"type": type(value).__name__}


def store(dataset: Any, cache: Cache) -> Path:
    if not hasattr(dataset, "save_to_disk"):
        raise UserError(
            f"A source cannot be a {type(dataset).__name__}, as its rows must be the same on every start. "
            "Pass a list of dicts or a datasets.Dataset, or write the rows to a file."
        )
    if dataset.format["type"] == "custom":
        raise UserError("A Dataset's transform would not be applied. Use .map() in place of .with_transform().")
    plain = _with_plain_media(dataset.with_format(None))
    return cache.made_once("datasets", _content_key(dataset), lambda folder: plain.save_to_disk(str(folder)))


def _with_plain_media(dataset: Any) -> Any:
    """Its Image columns as their paths and bytes. To save or iterate one, `datasets` opens each path, and any URL."""
    import datasets

    if not any(map(is_media, dataset.features.arrow_schema)):
        return dataset
    table = dataset.with_format("arrow")[:].replace_schema_metadata()
    return datasets.Dataset(table, fingerprint="plain")  # without one, it would hash the table


def _content_key(dataset: Any) -> str:
    digest = xxhash.xxh3_128(str(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(batch_size=1000):
        for batch in table.combine_chunks().to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
