"""Our names for a record's fields, and the shape that they make."""

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from distrain.data.read.records import RowError
from distrain.data.read.split_names import HELD_OUT_FLAG, SPLIT_COLUMN
from distrain.data.read.suspect_fields import PAIRS, may_be_refused, suspect_field_named
from distrain.data.row import LOSS_WEIGHT
from distrain.errors import UserError

CHAT_FIELDS = ("messages", "conversations", "conversation")
MASKS = ("completion_mask", "assistant_masks")  # TRL's
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MESSAGE_SWITCHES = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")  # as other trainers name it
PAIR_FIELDS = ("chosen", "rejected")
IMAGE_FIELDS = ("images", "image")
PANDAS_CALL = 'Save the table with df.to_json(path, orient="records", lines=True), or with df.to_parquet(path)'
MEDIA = NotImplemented  # stands for a table's column of media that is not read; it survives pickling
# The first that fits is taken: Alpaca rows also have a `text`, and many chats a `prompt`.
_SHAPES = (
    ("ids", ("input_ids",)),
    *(("chat", (name,)) for name in CHAT_FIELDS),
    ("completion", ("prompt", "completion")),
    ("instruction", ("instruction", "output")),
    ("instruction", ("input", "output")),
    ("formatted", ("output",)),
    ("formatted", ("completion",)),
    ("text", ("text",)),
)
_TEMPLATE_FIELDS = ("tools", "functions", "chat_template_kwargs")
_ASKING_FIELDS = (*CHAT_FIELDS, "prompt", "instruction", "input")
_PROMPT_FIELDS = frozenset((*_ASKING_FIELDS, "context", "system", "history", *_TEMPLATE_FIELDS, *IMAGE_FIELDS))
_OUR_FIELDS = _PROMPT_FIELDS | {name for _, needed in _SHAPES for name in needed}
_OUR_FIELDS |= {"labels", "attention_mask", *MASKS, *REASONING_FIELDS}

# What API providers and much-used data sets call our fields. `answer` is not among them: it is often only a label.
_OTHER_OPTIONAL_NAMES = {
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction", "preamble"),
    "tools": ("toolconfig",),
}
_OTHER_PROMPT_NAMES = {
    "messages": ("contents", "chat", "dialog", "dialogue", "interactions"),
    "instruction": ("question", "query", "problem", "inputs", "input_text", "text_input"),
}
_OTHER_ANSWER_NAMES = {
    "output": ("response", "solution", "targets", "output_text"),
    "completion": ("response", "output"),
}
_OTHER_PAIR_NAMES = {
    # Gemini's `completions` holds both. In ms-swift's rows, the chat or the response is the chosen one.
    "chosen": ("preferred_output", "chosen_response", "response_chosen", "completions", "messages", "response"),
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected", "completions", "rejected_messages"),
}
XLAM_FIELDS = ("query", "answers", "tools")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    return name.strip().lstrip("\ufeff").casefold()


@lru_cache(maxsize=1024)
def is_split_column(name: str) -> bool:
    return bool(SPLIT_COLUMN.fullmatch(fold(name)) or HELD_OUT_FLAG.fullmatch(fold(name)))


def is_missing(value: Any) -> bool:
    """Null, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and value != value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("", "[]")
    return is_missing(value) or (hasattr(value, "__len__") and not len(value))


def pandas_layout(record: Any) -> str | None:
    """The message for a record that is really a whole table, as `to_json` or `to_dict` writes it by default."""
    if not isinstance(record, dict) or not record:
        return None
    indexes = [record, *record.values()] if all(isinstance(cells, dict) for cells in record.values()) else []
    by_column = any(index and all(map(str.isdecimal, index)) for index in indexes)
    lists = all(isinstance(cells, list) and cells and isinstance(cells[0], str) for cells in record.values())
    if by_column or (lists and len(record) > 1) or {"columns", "data"} <= record.keys():
        return f"this is a whole table in one JSON object, not a row. {PANDAS_CALL}"
    return None


class NumberFields(NamedTuple):
    """The numeric fields that are kept on a row, besides `loss_weight`."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()  # those that every row must have


NO_NUMBERS = NumberFields()


class FieldNames:
    """How one source's fields are read: its `columns`, the prompt formats' fields, its `ignore` and its `split`."""

    takes_pairs = False

    def __init__(
        self,
        columns: Mapping[str, str],
        format_fields: Collection[str] = (),
        ignore: Collection[str] = (),
        *,
        split: str | None = None,  # to be found in a column
        role: str = "train",
        numbers: NumberFields = NO_NUMBERS,
    ) -> None:
        self.columns = {fold(ours): theirs for ours, theirs in columns.items()}
        self.format_fields = {fold(name) for name in format_fields}
        self.ignored, self.split, self.role = set(map(fold, ignore)), split, role
        self._known = (_PROMPT_FIELDS | {*PAIR_FIELDS} if self.takes_pairs else _OUR_FIELDS) | self.format_fields
        for name in (name for name in numbers.names if fold(name) in self._known - self.format_fields):
            raise UserError(f"data.fields has {name!r}, which is part of the row itself. Name a copy of that field.")
        self.numbers = {fold(name): name for name in (*numbers.names, LOSS_WEIGHT)}  # as a loss asks for each
        self.required_numbers = {fold(name) for name in numbers.required} - {LOSS_WEIGHT}
        self._known |= self.numbers.keys()
        answers = _OTHER_PAIR_NAMES if self.takes_pairs else _OTHER_ANSWER_NAMES
        others = _OTHER_OPTIONAL_NAMES | _OTHER_PROMPT_NAMES | answers
        self._readable = self._known.union(XLAM_FIELDS, *others.values(), map(fold, self.columns.values()))
        self._renamings: dict[tuple[str, ...], dict[str, str]] = {}
        for ours in self.columns.keys() - self._known:
            if ours in PAIR_FIELDS:
                raise UserError(f"columns has the key {ours!r}, which {PAIRS}.")
            raise UserError(
                f"columns has the key {ours!r}. Its keys are our names ({', '.join(sorted(self._known))}) and its "
                'values are the file\'s: {"prompt": "question", "completion": "answer"}.'
            )
        for name in self.ignored & {*map(fold, self.columns.values()), *self.format_fields, *self.required_numbers}:
            users = "data.fields" if name in self.required_numbers else "columns or data.prompt_format"
            raise UserError(f"ignore has the field {name!r}, which {users} uses. Remove one.")
        # Ignoring plain metadata changes only the report, so it need not change the key of the cached tokens.
        readable = {*self._readable, *REASONING_FIELDS}
        self.skipped = {name for name in self.ignored if name in readable or "." in name or self.watches(name)}
        self._shapes = self._possible_shapes()
        self._needs = [(shape, frozenset(needed)) for shape, needed in self._shapes]

    @property
    def reading(self) -> list[object]:
        """All of it that decides which rows a file gives."""
        numbers = [self.numbers, sorted(self.required_numbers)]
        return [self.columns, sorted(self.skipped), self.takes_pairs, self.split, self.role, numbers]

    @property
    def maps_texts(self) -> bool:
        """Whether `columns` chooses any of the fields that a row's tokens are made of."""
        return bool(self.columns.keys() - self.numbers.keys() - {*IMAGE_FIELDS})

    def how_to_ignore(self, field: str) -> str:
        return f"add {field!r} to the source's ignore"

    def ignoring_nothing(self) -> Self:
        """But for images, which have a fingerprint of their own."""
        names, kept = copy.copy(self), self.skipped & {*IMAGE_FIELDS}
        names.ignored, names.skipped, names._renamings = kept, kept, {}
        return names

    def ignores(self, field: str) -> bool:
        """Whether `ignore` names a field, which may be a message's: `name` and `messages.name` both do."""
        return fold(field) in self.ignored or fold(field).rpartition(".")[2] in self.ignored

    def skips(self, field: str) -> bool:
        """Whether the field is ignored, and could otherwise be read or refused."""
        return fold(field) in self.skipped or fold(field).rpartition(".")[2] in self.skipped

    def refusal_cause(self, field: str, value: Any) -> str | None:
        """Why a record cannot be learned with this field left unused; None for plain metadata."""
        found = suspect_field_named(fold(field))
        if not found or is_blank(value) or (found.cause == PAIRS and self.takes_pairs):
            return None
        return found.cause if found.applies(value) else None

    @staticmethod
    def watches(name: str) -> bool:
        """Whether an unused field's value decides if its record is refused or left out."""
        return may_be_refused(fold(name)) or is_split_column(name)

    def _possible_shapes(self) -> list[tuple[str, tuple[str, ...]]]:
        """A mapping says which shape the user means, whatever other fields the rows have."""
        if self.takes_pairs:
            return [("pair", PAIR_FIELDS)]
        meant = {shape for shape, needed in _SHAPES if self.columns.keys() & needed}
        if meant & {"completion", "instruction"}:
            meant.add("formatted")
        shapes = [pair for pair in _SHAPES if pair[0] in meant or not meant]
        shapes = [pair for pair in shapes if self.format_fields or pair[0] != "formatted"]
        return sorted(shapes, key=lambda pair: -len(self.columns.keys() & pair[1]))

    def uses(self, name: str) -> bool:
        return fold(name) in self._readable

    def renaming(self, names: Sequence[str]) -> dict[str, str]:
        """Our name to the record's own, for each field that is used."""
        names = tuple(names)
        if names not in self._renamings:
            if len(self._renamings) > 1000:
                self._renamings.clear()
            self._renamings[names] = self._rename(names)
        return self._renamings[names]

    def _rename(self, names: tuple[str, ...]) -> dict[str, str]:
        taken = {fold(theirs) for theirs in self.columns.values()} - self.format_fields - self.required_numbers
        wanted = {name: name for name in self._known - taken} | self.columns
        renaming = {}
        for ours, theirs in wanted.items():
            matches = [name for name in names if fold(name) == fold(theirs) and not self.skips(name)]
            if ours in self.columns and theirs in matches:
                matches = [name for name in matches if name == theirs]
            if len(matches) > 1:
                raise RowError(f"the fields {_listed(matches)} have the same name. Rename or remove one of them")
            if matches:
                renaming[ours] = matches[0]
        free = {fold(name): name for name in names if not self.skips(name) and fold(name) not in taken}
        renaming = _under_other_names(_OTHER_OPTIONAL_NAMES, free) | renaming
        return self._completed(renaming, free)

    def _completed(self, renaming: dict[str, str], free: dict[str, str]) -> dict[str, str]:
        """Where our own names make no shape, the one that other names do. `free` is the record's, by their fold."""
        if self.shape(renaming):
            return renaming
        others = _under_other_names(_OTHER_PROMPT_NAMES | _OTHER_ANSWER_NAMES, free)
        if free.keys() >= set(XLAM_FIELDS):
            others["output"] = free["answers"]
        needed = next((needed for _, needed in self._needs if needed <= {*others, *renaming}), ())
        return {ours: others[ours] for ours in needed if ours in others} | renaming

    def shape(self, present: Collection[str]) -> str | None:
        """The shape that these fields, by our names, make."""
        return next((shape for shape, needed in self._needs if needed.issubset(present)), None)

    def no_shape(self, record: Mapping[str, Any]) -> RowError:
        renaming = self.renaming(list(record))
        for name in record:
            if self.refusal_cause(name, "?") == PAIRS and not (self.uses(name) or self.ignores(name)):
                columns = '{"messages": "chosen"}' if "prompt" not in renaming else '{"completion": "chosen"}'
                return RowError(f"field {name!r} {PAIRS}, or give the source columns {columns} and ignore rejected")
        for ours, theirs in self.columns.items():
            if ours not in renaming and ours not in self.numbers:
                close = difflib.get_close_matches(theirs, list(record), n=1)
                return RowError(
                    f"there is no field {theirs!r}, which columns names; the fields are {_listed(record)}. "
                    + (f"Did you mean {close[0]!r}? " if close else "")
                    + "Correct columns or the row"
                )
        for _, needed in self._shapes:
            if all(name in renaming for name in needed):
                empty = next(renaming[name] for name in needed if is_blank(record[renaming[name]]))
                return RowError(f"field {empty!r} is null or empty. Fill it in, or remove the row")
        return RowError(f"{self._what_is_missing(record, renaming)}. {_PAIR_HELP if self.takes_pairs else _SHAPE_HELP}")

    def _what_is_missing(self, record: Mapping[str, Any], renaming: Mapping[str, str]) -> str:
        for _, needed in self._shapes:
            if missing := any(name in renaming for name in needed) and [n for n in needed if n not in renaming]:
                return f"field {missing[0]!r} is missing; the fields are {_listed(record)}"
        for name, value in record.items():
            inner = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
            if any(map(self.uses, inner)) and not any(map(self.watches, inner.keys() - self._readable)):
                return f"the rows are wrapped in the field {name!r}; save that list as the whole file"
        return f"the fields ({_listed(record)}) make no known row"


class PairNames(FieldNames):
    """The fields of preference rows: a prompt of any shape, and two answers."""

    takes_pairs = True

    def _completed(self, renaming: dict[str, str], free: dict[str, str]) -> dict[str, str]:
        answers = _under_other_names(_OTHER_PAIR_NAMES, free)
        if "rejected" in answers and renaming.keys().isdisjoint(PAIR_FIELDS):
            renaming = {ours: theirs for ours, theirs in renaming.items() if theirs != answers.get("chosen")} | answers
        if renaming.keys().isdisjoint(_ASKING_FIELDS):
            renaming |= _under_other_names(_OTHER_PROMPT_NAMES, free)
        return renaming


_PAIR_HELP = (
    "Under this objective.name a row is a pair, with chosen and rejected; unpaired rows, such as KTO's, cannot be "
    'used. Map other names in the source: {"path": ..., "columns": {"chosen": "better", "rejected": "worse"}}'
)
_SHAPE_HELP = (
    "A row has text; prompt and completion; instruction (or input) and output; messages; or input_ids. Map other "
    'names in the source: {"path": ..., "columns": {"prompt": "question", "completion": "answer"}}'
)


def _under_other_names(others: Mapping[str, Sequence[str]], free: Mapping[str, str]) -> dict[str, str]:
    return {ours: free[name] for ours, names in others.items() for name in reversed(names) if name in free}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
