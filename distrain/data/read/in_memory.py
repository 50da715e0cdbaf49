"""`Dataset` objects are saved in the cache by content, and read from there like any other folder."""

from pathlib import Path
from typing import Any

import xxhash

from distrain.data.cache import Cache
from distrain.data.read.folders import choose_split
from distrain.errors import UserError
from distrain.recipe import Recipe, Source


def store_datasets(recipe: Recipe) -> Recipe:
    """The recipe with a folder in place of each `Dataset`, so that it can be saved and run again."""
    cache = Cache(recipe.data.cache_dir)
    stored = {
        role: tuple(stored_source(source, role, cache) for source in sources)
        for role, sources in (("train", recipe.data.train), ("eval", recipe.data.eval))
        if sources and not all(isinstance(source.path, str) for source in sources)
    }
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=stored)}) if stored else recipe


def stored_source(source: Source, role: str, cache: Cache) -> Source:
    if isinstance(source.path, str):
        return source
    dataset = source.path
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(list(dataset), source.split, role, "The DatasetDict")]
    elif source.split is not None:
        raise UserError(f"data.{role}: a Dataset has no splits. Remove split, or pass the DatasetDict.")
    return source.model_copy(update={"path": str(store(dataset, cache)), "split": None})


def store(dataset: Any, cache: Cache) -> Path:
    if not hasattr(dataset, "save_to_disk"):
        raise UserError(
            f"A source cannot be a {type(dataset).__name__}, as its rows must be the same on every start. "
            "Pass a datasets.Dataset, or write the rows to a file."
        )
    if dataset.format["type"] == "custom":
        raise UserError("A Dataset's transform would not be applied. Use .map() in place of .with_transform().")
    plain = dataset.with_format(None)
    return cache.made_once("datasets", _content_key(dataset), lambda folder: plain.save_to_disk(str(folder)))


def _content_key(dataset: Any) -> str:
    digest = xxhash.xxh3_128(str(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(batch_size=1000):
        for batch in table.combine_chunks().to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
