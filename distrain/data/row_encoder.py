"""Rows in memory, of any shape that training reads, as `Row`s. It is for one step's rows, and uses no cache."""

import copy
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from distrain.data.encode.encoder import RecordEncoder, format_fields
from distrain.data.encode.findings import DROPPED, LOOSE_TOKEN, WARNING
from distrain.data.encode.images import NO_TOWER
from distrain.data.encode.prompt_maker import RewardedPromptNames, TrainingPromptNames
from distrain.data.encode.prompts import commonest_style
from distrain.data.encode.shapes import Encoded, TokenizedExample
from distrain.data.examples import as_pair
from distrain.data.limits import past_the_vocabulary
from distrain.data.prompt_examples import prompt_row
from distrain.data.read.fields import IMAGE_FIELDS, FieldNames, NumberFields, PairNames, fold
from distrain.data.read.in_memory import plain_rows
from distrain.data.read.records import DataFile, Record
from distrain.data.report import count_warnings
from distrain.data.row import IGNORE_INDEX, LOSS_WEIGHT, Row
from distrain.data.source_rows import RowRules
from distrain.errors import UserError
from distrain.recipe import ObjectiveConfig, Recipe

log = logging.getLogger(__name__)


def number_fields(recipe: Recipe, *, are_needed: bool) -> NumberFields:
    """The numbers that rows carry. Those of `data.fields` may be absent unless they `are_needed`."""
    own = recipe.objective.traits.fields
    names = (*own, *recipe.data.fields)
    return NumberFields(names, names if are_needed else own)


def refuse_idle_weights(recipe: Recipe, title: str) -> None:
    """For training rows that have a `loss_weight`."""
    if recipe.moe.balance == "model":
        raise UserError(
            f"{title}: a {LOSS_WEIGHT} cannot apply, as moe.balance=model trains on the model's own loss. Remove one."
        )


@dataclass
class EncodedRows:
    """What some given rows became."""

    by_record: list[list[Row]]  # none if it has nothing to learn; several for some chats, and for a long text
    styles: Counter[str] = field(default_factory=Counter)  # as in `Encoded`
    stops: Counter[str] = field(default_factory=Counter)

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.by_record for row in rows]


class _GivenList(DataFile):
    """Stands for the file of rows that have none. A record's number is its index."""

    def place(self, number: int) -> str:
        return f"rows[{number}]"


class _GivenNames(FieldNames):
    def how_to_ignore(self, field: str) -> str:
        return "remove it from the row"


class _GivenPairNames(_GivenNames, PairNames):
    pass


class _GivenPromptNames(_GivenNames, TrainingPromptNames):
    pass


class _GivenRewardedPromptNames(_GivenNames, RewardedPromptNames):
    pass


_LIST = _GivenList(Path("rows"), "json")


class RowEncoder:
    """Encodes rows in memory as a recipe's files are encoded, except that no texts are joined into one row."""

    def __init__(self, recipe: Recipe, encoder: RecordEncoder, rules: RowRules, *, takes_images: bool = False) -> None:
        self._takes_images = takes_images
        self._recipe, self._encoder, self._rules = recipe, encoder, rules
        self._sources = [*recipe.data.train, *(recipe.data.eval or ())]
        self._warned: set[str] = set()

    def for_objective(self, objective: ObjectiveConfig) -> Self:
        """One that reads the rows of another objective."""
        other = copy.copy(self)
        other._recipe = self._recipe.model_copy(update={"objective": objective})
        return other

    def prompt_style(self, styles: Mapping[str, int]) -> dict[str, Any] | None:
        """For the added `styles` of encoded rows."""
        return commonest_style(self._encoder.data, Counter(styles))

    def encode(self, rows: Any, *, needs_fields: bool = True) -> EncodedRows:
        """`rows` are a list of dicts, a DataFrame or a `Dataset`. Without `needs_fields`, any number may be absent."""
        numbers = number_fields(self._recipe, are_needed=True)
        numbers = numbers if needs_fields else NumberFields(numbers.names)
        records = list(enumerate(plain_rows(rows)))
        result = EncodedRows([[] for _ in records])
        for columns, some in itertools.groupby(records, lambda record: self._columns_for(record[1])):
            batch = [(0, _LIST, Record(index, content, 0)) for index, content in some]
            encoded = self._encoder.encode(list(batch), self._names(columns, numbers))
            self._check_images(encoded)
            for index, pieces in itertools.groupby(encoded.pieces, lambda piece: piece[1]):
                examples = [example for _, _, example in pieces]
                result.by_record[index] = self._rows_of(examples, _LIST.place(index), encoded.counts)
            result.styles += encoded.styles
            result.stops += encoded.stops
            self._warn(encoded)
        if any(LOSS_WEIGHT in row.fields for row in result.rows):
            refuse_idle_weights(self._recipe, "rows")
        return result

    def _check_images(self, encoded: Encoded) -> None:
        for index in (index for _, index, example in encoded.pieces if example.images and not self._takes_images):
            raise _LIST.error(index, f"it {NO_TOWER}")
        for (kind, _, reason), (_, _, index) in encoded.tally.entries.items():
            if kind == LOOSE_TOKEN and self._takes_images:
                raise _LIST.error(index, reason)

    def _columns_for(self, record: dict[str, Any]) -> dict[str, str]:
        """The `columns` of the first of the recipe's sources whose fields the record has."""
        present = set(map(fold, record))
        for source in self._sources:
            fitting = {ours: theirs for ours, theirs in source.columns.items() if fold(theirs) in present}
            numbers = {LOSS_WEIGHT, *IMAGE_FIELDS, *map(fold, number_fields(self._recipe, are_needed=False).names)}
            if "input_ids" in present or any(fold(ours) not in numbers for ours in source.columns.keys() - fitting):
                fitting = {ours: theirs for ours, theirs in fitting.items() if fold(ours) in numbers}
            if fitting:
                return fitting
        return {}

    def _names(self, columns: dict[str, str], numbers: NumberFields) -> FieldNames:
        formats = format_fields(self._recipe.data)
        used = set(map(fold, [*columns.values(), *formats, *numbers.names, LOSS_WEIGHT]))
        ignored = {fold(name) for source in self._sources for name in source.ignore} - used
        objective = self._recipe.objective
        of_prompts = _GivenRewardedPromptNames if objective.rewards else _GivenPromptNames
        kind = {"examples": _GivenNames, "pairs": _GivenPairNames, "prompts": of_prompts}[objective.traits.rows]
        return kind(columns, formats, ignored, role="eval", numbers=numbers)  # no split column leaves a row out

    def _rows_of(self, examples: list[TokenizedExample], place: str, counts: Counter[str]) -> list[Row]:
        rules, rows = self._rules, list(map(_as_row, examples))
        largest = max(int(max(row.input_ids.max(), row.labels.max())) for row in rows)
        if rules.vocabulary is not None and largest >= rules.vocabulary:
            raise past_the_vocabulary(place, largest, rules.vocabulary)
        if examples[0].record:
            return [prompt_row(row, examples[0].record, place) for row in self._within_the_limit(rows, place, counts)]
        if examples[0].labels is None and rules.pack:
            return [row for row in _windows(rows[0], rules.limit.tokens) if row.learned]
        if not self._recipe.objective.takes_pairs:
            return [row for each in rows for row in self._within_the_limit([each], place, counts)]
        if not (sides := self._within_the_limit(rows, place, counts)):
            return []
        is_same = np.array_equal(sides[0].input_ids, sides[1].input_ids)
        counts["same answers"] += is_same
        return [] if is_same else [as_pair(*sides)]

    def _within_the_limit(self, sides: list[Row], place: str, counts: Counter[str]) -> list[Row]:
        """An example, or both sides of a pair, under `data.overlong`: all of them or none."""
        limit, overlong, longest = self._rules.limit, self._rules.overlong, max(map(len, sides))
        if longest <= limit.tokens:
            return sides
        if overlong == "error":
            raise limit.refusal(place, str(longest))
        cut = [_part_of(row, slice(row.end_within(limit.tokens))) for row in sides]
        outcome = "dropped" if overlong == "drop" else "cut" if all(row.learned for row in cut) else "no target left"
        counts[outcome] += 1
        counts["cut tokens"] += longest - limit.tokens if outcome == "cut" else 0
        return cut if outcome == "cut" else []

    def _warn(self, encoded: Encoded) -> None:
        """Each kind of warning once, since a loop would repeat it at every step."""
        warnings = count_warnings(encoded.counts, self._rules.limit.name)
        for (kind, _, reason), (count, _, index) in encoded.tally.entries.items():
            if kind == WARNING:
                warnings.append(f"{count} record(s) (first: {_LIST.place(index)}) {reason}")
            elif kind == DROPPED:
                warnings.append(f"{_LIST.place(index)} is left out under data.bad_rows=drop: {reason}")
        for warning in warnings:
            if (kind := "".join(filter(str.isalpha, warning))) not in self._warned:
                self._warned.add(kind)
                log.warning(f"rows: {warning}. This is said only once")


def _as_row(example: TokenizedExample) -> Row:
    ids = example.ids.astype(np.int64)
    labels = np.append(IGNORE_INDEX, ids[1:]) if example.labels is None else example.labels.astype(np.int64)
    return Row(ids, labels, fields=example.fields, images=example.images)


def _windows(document: Row, width: int) -> Iterator[Row]:
    return (_part_of(document, slice(start, start + width)) for start in range(0, len(document), width))


def _part_of(row: Row, tokens: slice) -> Row:
    fields = {name: value[tokens] if isinstance(value, np.ndarray) else value for name, value in row.fields.items()}
    images = tuple(image for image in row.images if image.end <= tokens.stop)  # a row with any is cut only at its end
    return Row(row.input_ids[tokens], np.append(IGNORE_INDEX, row.labels[tokens][1:]), fields=fields, images=images)
