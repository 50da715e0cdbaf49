"""What became of each field of a record, and what the user should be warned of."""

from typing import Any, NamedTuple

from distrain.data.encode.image_marks import RecordImages
from distrain.data.read.fields import MEDIA, FieldNames, fold, is_blank
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import CONTEXT_FIELD, is_content, last_word, strings_in

LEARNED, CONTEXT, SELECTS, UNUSED = "learned", "context", "says what is learned", "unused"
NUMBERS, FOR_REWARDS = "numbers for the loss", "for the rewards"
NOTE, WARNING = "note", "warning"
DOUBT = "doubt"  # may be chance in one record; a source in which most have it is refused
DROPPED = "dropped"  # refused, under data.bad_rows=drop
LOOSE_MARK = "loose mark"  # `<image>` in a row without images; refused if its source has any
LOOSE_TOKEN = "loose token"  # the model's own token for an image, outside one; refused if the run has any
_MOST_OF_A_KIND = 100  # records may each have fields of their own


class Finding(NamedTuple):
    """One fact about a record: the role of a field, or something to say."""

    kind: str
    field: str = ""  # as the file spells it; `messages.name` for a field of a message
    reason: str = ""


class Findings:
    """The findings of one record. It refuses an unused field that looks as if it changes what is learned."""

    def __init__(self, names: FieldNames, images: RecordImages | None = None) -> None:
        self.names, self.images = names, images or RecordImages()
        self.found: dict[tuple[str, str, str], None] = {}  # each a `Finding`, in order

    def add(self, kind: str, field: str, reason: str = "") -> None:
        self.found[kind, field, reason] = None

    def warn(self, reason: str) -> None:
        self.add(WARNING, "", reason)

    def unused(self, field: str, value: Any) -> None:
        """For a field of a message, a part or a call."""
        if is_blank(value):
            return
        self.check(field, value)
        if CONTEXT_FIELD.fullmatch(last_word(fold(field))) and any(map(is_content, strings_in(value))):
            self.refuse(field, "holds text that the chat template does not render. Put it in the message's content")
        self.add(UNUSED, field)

    def check(self, field: str, value: Any) -> None:
        if cause := self.names.refusal_cause("image" if value is MEDIA else field, value):
            self.refuse(field, cause.replace("NAME", field))

    def refuse(self, field: str, cause: str) -> None:
        """Unless the source ignores the field."""
        if not self.names.ignores(field):
            raise RowError(f"field {field!r} {cause}, or {self.names.how_to_ignore(field)} to go on without it")


class Tally:
    """For each finding: how many records have it, and the file and line of the first."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, str, str], list[int]] = {}

    def add(self, finding: tuple[str, str, str], count: int, file_index: int, line: int) -> None:
        if entry := self.entries.get(finding):
            entry[0] += count
        elif sum(known[0] == finding[0] for known in self.entries) < _MOST_OF_A_KIND:
            self.entries[finding] = [count, file_index, line]
