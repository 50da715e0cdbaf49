"""`data.hold_out=position`: rows chosen by their numbers, whatever they hold, and how later runs keep to them."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from distrain.data.held_out import after_training, apportion, held_members, target_rows
from distrain.data.history import WHOLE, DataHistory, HeldGroups
from distrain.data.order import permute, shuffle_keys
from distrain.data.ranges import joined
from distrain.data.source_rows import SourceRows
from distrain.recipe import DataConfig

log = logging.getLogger(__name__)

_HELD_OUT_EPOCH = np.array([-1])  # gives a key that no epoch of training has
_LEFT_OUT = ("bad rows", "empty answer", "empty prompt", "other split")  # rows that a migrated run has numbered
_RENUMBERED = "renumbered"  # marks settings that no longer choose the rows that were held out


def held_by_position(
    train: list[SourceRows], data: DataConfig, seed: int, history: DataHistory
) -> tuple[DataHistory, dict[SourceRows, np.ndarray]]:
    """The rows that this run or an earlier one holds out by position, ascending, for each source that has some."""
    runs = []
    for settings in history.by_position:
        # What was trained on is not known row by row, so a source that has changed in place counts as trained.
        history = after_training(history, [s for s in train if _path_hash(s) in settings.get("paths", ())])
        runs.append(_by_content(settings, train))
    own: dict[str, Any] = {}
    if data.hold_out == "position":
        own = data.model_dump(include={"max_length", "eval_rows", "eval_fraction"})
        own |= {"sources": [source.content for source in train], "seed": seed}
        if any(settings.get(_RENUMBERED) and settings["sources"] == own["sources"] for settings in runs):
            own[_RENUMBERED] = True
        if own.get(_RENUMBERED) and (data.eval_rows or data.eval_fraction):
            log.warning(
                "data.train gives other rows than when this model began on it, so the held-out ones are others too, "
                "and may have been trained on. For a loss on unseen rows, give `distrain eval` a data.eval."
            )
        runs = [*(settings for settings in runs if settings["sources"] != own["sources"]), own]
    held: dict[SourceRows, np.ndarray] = {}
    for settings in runs:
        sources = _with_contents(train, settings["sources"])
        history = after_training(history, sources)
        if settings.get(_RENUMBERED) and settings is not own:
            continue
        if len(sources) == len(settings["sources"]) and all(s.is_as_with(settings["max_length"]) for s in sources):
            held |= {
                source: rows for source, rows in zip(sources, _chosen(sources, settings), strict=True) if len(rows)
            }
    groups = history.held
    for source, rows in () if own.get(_RENUMBERED) else held.items():
        groups |= _whole_groups(source, rows)
    return replace(history, held=groups, by_position=tuple(runs)), held


def _by_content(settings: Mapping[str, Any], train: list[SourceRows]) -> dict[str, Any]:
    """The settings without paths. A source that they know only by its path is taken to be the one that is there now."""
    found = {key: value for key, value in settings.items() if key != "paths"}
    if "paths" not in settings:
        return found
    now = {_path_hash(source): source.content for source in train}
    named = list(zip(settings["sources"], settings["paths"], strict=True))
    then = [content or now.get(path) for content, path in named]
    sources = [content if content in now.values() else now.get(path, content) for content, path in named]
    lacks_rows = any(source.counts[name] for source in train if source.content in sources for name in _LEFT_OUT)
    if lacks_rows or sources != then:
        return found | {"sources": sources, _RENUMBERED: True}
    return found | {"sources": then}


def _path_hash(source: SourceRows) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(source.source.spec.path))


def _with_contents(train: list[SourceRows], contents: list[str]) -> list[SourceRows]:
    found: list[SourceRows] = []
    for content in contents:
        found += [source for source in train if source.content == content and source not in found][:1]
    return found


def _chosen(sources: list[SourceRows], settings: Mapping[str, Any]) -> list[np.ndarray]:
    sizes = [len(source.rows) for source in sources]
    shares = apportion(target_rows(sizes, settings["eval_rows"], settings["eval_fraction"]), sizes)
    keys = shuffle_keys(settings["seed"], np.arange(len(sizes)), _HELD_OUT_EPOCH)
    return [
        np.sort(permute(np.arange(share), np.array(size), key))
        for size, share, key in zip(sizes, shares, keys, strict=True)
    ]


def _whole_groups(source: SourceRows, rows: np.ndarray) -> HeldGroups:
    """The groups of examples that lie wholly within these rows. Other sources must not train on their copies."""
    if source.width > 1:
        return HeldGroups()
    keys = joined((some["key"][np.isin(some["start"], rows)] for some in source.members()), np.uint64)
    members = held_members(source, HeldGroups(keys, np.full(len(keys), WHOLE)))
    keys = np.setdiff1d(keys, members["key"][~np.isin(members["start"], rows)])
    return HeldGroups(keys, np.full(len(keys), WHOLE))
