"""Splits a recipe's sources into the rows to train on and the rows to evaluate on."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distrain.data import held_out
from distrain.data.by_position import held_by_position
from distrain.data.cache import Cache, key_of
from distrain.data.groups import MEMBER
from distrain.data.held_out import Decision
from distrain.data.history import DataHistory
from distrain.data.ranges import Ranges, joined
from distrain.data.selections import (
    EvalSet,
    SelectedRows,
    TrainingRemainder,
    TrainingSource,
    eval_set,
    training_source,
)
from distrain.data.source_rows import SourceRows
from distrain.errors import UserError
from distrain.recipe import DataConfig
from distrain.runtime.files import read_json, write_json

log = logging.getLogger(__name__)

_MOST_MEMBERS_UNCACHED = 1 << 20  # with more, deciding takes seconds, so one rank does it once


@dataclass(frozen=True)
class Split:
    """What each source of `data.train` gives to training, all rows to evaluate on, and what a later run inherits."""

    train: list[TrainingSource]
    eval: list[EvalSet]
    history: DataHistory


def split_rows(
    train: list[SourceRows],
    evaluation: list[SourceRows],
    data: DataConfig,
    seed: int,
    history: DataHistory,
    cache: Cache,
) -> Split:
    target = held_out.target_rows([len(source.rows) for source in train], data.eval_rows, data.eval_fraction)
    if data.eval_rows == 0 or data.hold_out == "position":
        history = history.with_nothing_held()
    inherited = history
    history, held_rows = held_by_position(train, data, seed, history)
    others = [source for source in train if source not in held_rows]
    if data.hold_out == "position":
        decision = Decision.of_nothing(others, history)
    else:
        room = sum(len(source.rows) - 1 for source in others)
        missing = min(max(0, target - sum(map(len, held_rows.values()))), room)
        decision = _decided(others, evaluation, history, missing, seed, cache)
    sources: dict[SourceRows, TrainingSource] = {}
    held: dict[SourceRows, EvalSet] = {}
    for source, rows in held_rows.items():
        sources[source] = TrainingRemainder(source, rows)
        held[source] = EvalSet(source.name, SelectedRows(source.rows, Ranges(rows, np.ones_like(rows))))
    for source, left_out, evaluated in zip(others, decision.left_out, decision.evaluated, strict=True):
        sources[source], held[source] = training_source(source, left_out), eval_set(source, evaluated)
    sets = [EvalSet(source.name, source.rows) for source in evaluation] or [held[s] for s in train if len(held[s])]
    split = Split([sources[source] for source in train], sets, decision.history)
    _check(split, data, target, has_history=bool(history.trained))
    _warn_of_trained_rows(evaluation, inherited, decision)
    _report(others, decision)
    return split


def unsplit(sources: list[SourceRows], history: DataHistory) -> Split:
    """For an evaluation alone, on all of these rows."""
    train = [training_source(source, joined([], MEMBER)) for source in sources]
    return Split(train, [EvalSet(source.name, source.rows) for source in sources], history)


def _decided(
    train: list[SourceRows], evaluation: list[SourceRows], history: DataHistory, target: int, seed: int, cache: Cache
) -> Decision:
    if sum(source.member_count for source in train) <= _MOST_MEMBERS_UNCACHED:
        return held_out.by_content(train, evaluation, history, target, seed)

    def decide_into(folder: Path) -> None:
        decision = held_out.by_content(train, evaluation, history, target, seed)
        np.savez(folder / "members.npz", *decision.left_out, *decision.evaluated)
        write_json(folder / "history.json", decision.history.as_json())
        write_json(folder / "counts.json", [decision.copies, decision.evaluates_on_training_rows])

    identities = [[(source.identity, bool(source.name)) for source in side] for side in (train, evaluation)]
    folder = cache.made_once("splits", key_of(identities, history.as_json(), target, seed), decide_into)
    with np.load(folder / "members.npz") as stored:
        members = [stored[name] for name in stored.files]
    history = DataHistory.from_json(read_json(folder / "history.json"))
    return Decision(members[: len(train)], members[len(train) :], history, *read_json(folder / "counts.json"))


def _check(split: Split, data: DataConfig, target: int, *, has_history: bool) -> None:
    key = "data.eval_fraction" if data.eval_fraction else "data.eval_rows"
    if not any(source.tokens for source in split.train):
        raise UserError(
            "Every row of data.train is held out, by data.eval or by the run that this one starts from. "
            "To train on the rows that it held out, set data.eval_rows=0."
        )
    count = 0 if data.eval else sum(map(len, split.eval))
    cause = "have been in this model's training data" if has_history else "are copies, or belong together"
    if target and not count:
        raise UserError(
            f"{key} finds nothing unseen to hold out: the rows of data.train {cause}. Name other rows in data.eval, "
            f"set {key}=null, or set data.hold_out=position to evaluate on such rows all the same."
        )
    if count < target / 2:
        log.warning(f"Only {count:,} of the {target:,} rows that {key} asks for are held out: the others {cause}")
    elif target:
        log.info(f"{count:,} rows of data.train are held out for evaluation")
    elif count:
        log.info(f"{count:,} rows stay held out, as in the run that this one starts from; data.eval_rows=0 frees them")


def _warn_of_trained_rows(evaluation: list[SourceRows], history: DataHistory, decision: Decision) -> None:
    """The history may claim a row by chance, so only a number well above chance is reported."""
    if decision.evaluates_on_training_rows or not history.trained:
        return
    for source in evaluation:
        found = sum(int(history.may_be_trained(source.kind, some["key"]).sum()) for some in source.members())
        chance = history.chance(source.kind)
        expected = chance * source.member_count
        if found > expected + 4 * math.sqrt(expected) + 1:
            log.warning(
                f"{source.source.title}: about {round((found - expected) / (1 - chance)):,} of its rows have been in "
                "this model's training data, so their loss says little about unseen rows"
            )


def _report(sources: list[SourceRows], decision: Decision) -> None:
    for source, left_out, evaluated, copies in zip(
        sources, decision.left_out, decision.evaluated, decision.copies, strict=True
    ):
        unit = "document(s)" if source.is_text else "row(s)"
        if copies:
            log.info(f"{source.label}: {copies:,} {unit} are left out of training, as data.eval has them")
        if (inherited := len(left_out) - len(evaluated) - copies) > 0:
            log.info(f"{source.label}: {inherited:,} {unit} are left out of training, as an earlier run held them out")
