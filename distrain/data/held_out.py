"""Decides which groups of `data.train` are kept out of training, and which of those are evaluated."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distrain.data.choosing import choose_groups
from distrain.data.groups import HEAD_TOKENS, MEMBER
from distrain.data.history import WHOLE, DataHistory, HeldGroups
from distrain.data.order import ranks_of
from distrain.data.ranges import joined
from distrain.data.source_rows import SourceRows
from distrain.errors import UserError

_NEAR_ENOUGH = 0.1  # of the target


@dataclass(frozen=True)
class Decision:
    """For each source, a `MEMBER` for each example or range of text that is not trained on; and the run's history."""

    left_out: list[np.ndarray]
    evaluated: list[np.ndarray]  # those among them that are held out for this run's evaluation
    history: DataHistory
    copies: list[int]  # how many of them are left out because data.eval has them
    evaluates_on_training_rows: bool = False  # data.eval has all of them, so the user means it

    @classmethod
    def of_nothing(cls, train: list[SourceRows], history: DataHistory) -> "Decision":
        none = [joined([], MEMBER)] * len(train)
        return cls(none, none, history, [0] * len(train))


def target_rows(sizes: Sequence[int], eval_rows: int | None, eval_fraction: float | None) -> int:
    count = max(1, round(eval_fraction * sum(sizes))) if eval_fraction else eval_rows or 0
    if count > sum(sizes) - len(sizes):
        raise UserError(
            f"Holding out {count:,} of the {sum(sizes):,} rows of data.train would leave a source nothing to train on. "
            f"Lower data.{'eval_fraction' if eval_fraction else 'eval_rows'}, or add data."
        )
    return count


def by_content(
    train: list[SourceRows], evaluation: list[SourceRows], history: DataHistory, target: int, seed: int
) -> Decision:
    held = _topped_up(train, history, target, seed) if target else history.held
    evaluated = [held_members(source, held) for source in train]
    left_out, copies, has_all = evaluated, [0] * len(train), False
    if evaluation:
        of_eval = _groups_of(evaluation)
        found = [held_members(source, of_eval) for source in train]
        has_all = all(members["size"].sum() == source.size for source, members in zip(train, found, strict=True))
        if not has_all:
            left_out = [held_members(source, held | of_eval) for source in train] if len(held.keys) else found
            copies = [len(members) for members in found]
        evaluated = [members[:0] for members in evaluated]
    elif 0 < target < history.target:
        evaluated = _fewer(train, evaluated, target, seed)
    history = replace(history, held=held, target=max(target, history.target))
    return Decision(left_out, evaluated, after_training(history, train, left_out), copies, has_all)


def after_training(
    history: DataHistory, train: list[SourceRows], left_out: list[np.ndarray] | None = None
) -> DataHistory:
    """The history with all of these sources as trained, but for the members that are wholly `left_out`."""
    pairs = list(zip(train, left_out or [joined([], MEMBER)] * len(train), strict=True))
    for kind in sorted({source.kind for source in train}):
        of_kind = [(source, members) for source, members in pairs if source.kind == kind]
        count = sum(source.member_count for source, _ in of_kind)
        history = history.after_training_on(kind, _trained_keys(of_kind), count)
    return history


def _trained_keys(sources: Iterable[tuple[SourceRows, np.ndarray]]) -> Iterator[np.ndarray]:
    for source, left_out in sources:
        held = HeldGroups(left_out["key"], left_out["size"])
        for members in source.members():
            yield members["key"][members["size"] > held.sizes_of(members["key"])]


def held_members(source: SourceRows, held: HeldGroups) -> np.ndarray:
    """The source's members of those groups, each cut to the size that is held of it."""
    found = []
    for members in source.members() if len(held.keys) else ():
        members["size"] = np.minimum(members["size"], held.sizes_of(members["key"]))
        found.append(members[members["size"] > 0])
    return joined(found, MEMBER)


def _groups_of(evaluation: list[SourceRows]) -> HeldGroups:
    """A long document is known by its start, so a longer one with that start loses only as many tokens as it has."""
    members = joined((some for source in evaluation for some in source.members()), MEMBER)
    return HeldGroups(members["key"], np.where(members["size"] < HEAD_TOKENS, WHOLE, members["size"]))


def _topped_up(train: list[SourceRows], history: DataHistory, target: int, seed: int) -> HeldGroups:
    """The inherited groups, and as many more that no earlier run trained on as the target needs."""
    held = history.held

    def rows_held(source: SourceRows) -> float:
        return int(held_members(source, held)["size"].sum()) / source.width

    def add(source: SourceRows, rows: float, has: float) -> float:
        nonlocal held
        if (wanted := round(rows) * source.width) <= 0:
            return 0

        def is_free(keys: np.ndarray) -> np.ndarray:
            return (held.sizes_of(keys) == 0) & ~history.may_be_trained(source.kind, keys)

        held |= choose_groups(source, wanted, source.size - round(has * source.width), is_free, seed)
        return rows_held(source) - has

    missing = target - sum(map(rows_held, train))
    is_inherited = missing < target
    for source, share in zip(train, apportion(target, [len(source.rows) for source in train]), strict=True):
        has = rows_held(source)
        is_owed = not is_inherited or (source.name and not has)  # a named source has an eval_loss of its own
        missing -= add(source, share - has if is_owed else min(share - has, missing), has)
    if history.trained:  # new sources make up for those that have been trained on
        for source in train:
            if (missing := target - sum(map(rows_held, train))) > _NEAR_ENOUGH * target:
                has = rows_held(source)
                add(source, min(missing, len(source.rows) / 2 - has), has)
    return held


def _fewer(train: list[SourceRows], held: list[np.ndarray], target: int, seed: int) -> list[np.ndarray]:
    """A part of the inherited groups, for a run that asks for clearly fewer rows than an earlier one did."""
    rows = sum(members["size"].sum() / source.width for source, members in zip(train, held, strict=True))
    if rows <= (1 + _NEAR_ENOUGH) * target:
        return held
    fewer = []
    for members in held:
        ranks = ranks_of(members["key"], seed)
        groups = np.unique(ranks)
        fewer.append(members[np.isin(ranks, groups[: math.ceil(len(groups) * target / rows)])])
    return fewer


def apportion(count: int, sizes: Sequence[int]) -> list[int]:
    """In proportion to size, but so that each source gives one row if there are enough, and keeps one."""
    least = [int(size > 1 and count >= len(sizes)) for size in sizes]
    room = [size - 1 - given for size, given in zip(sizes, least, strict=True)]
    rest, total = count - sum(least), max(1, sum(room))
    shares = [given + rest * space // total for given, space in zip(least, room, strict=True)]
    for at in sorted(range(len(sizes)), key=lambda at: -(rest * room[at] % total))[: count - sum(shares)]:
        shares[at] += 1
    return shares
