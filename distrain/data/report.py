"""What a start says about each source: its rows, what was cut or dropped, and the fields that go unused."""

from collections import Counter, defaultdict

from distrain.data.encode.findings import (
    CONTEXT,
    DOUBT,
    DROPPED,
    FOR_REWARDS,
    LEARNED,
    LOOSE_MARK,
    NOTE,
    NUMBERS,
    SELECTS,
    UNUSED,
    WARNING,
    Finding,
)
from distrain.data.read.fields import FieldNames
from distrain.data.read.sources import FoundSource
from distrain.data.store import StoredPart
from distrain.errors import UserError

_NAMED_CAUSES = 3
_FEW_RECORDS, _FEW_TOKENS = 10, 100  # less is not enough to judge a source by
_COUNTED = {
    "cut": "{n} example(s) are longer than {limit} and were truncated, by {cut_tokens} tokens in all",
    "dropped": "{n} example(s) are longer than {limit} and were dropped",
    "no target left": "{n} example(s) were dropped, as truncating to {limit} leaves them no target",
    "same answers": "{n} pair(s) were dropped, as both answers are the same within {limit}",
    "cut messages": "{n} more message(s) of long chats lie past {limit}, and were not tokenized",
    "nothing to learn": "{n} record(s) were dropped, as they have no answer or label to learn",
    "empty answer": "{n} record(s) have an empty answer, which is left out",
    "empty prompt": "{n} record(s) were dropped, as their prompt is empty (a document belongs in the field text)",
    "unknown": "{n} token(s) are the unknown token: the tokenizer cannot spell all of this text",
}
_NOTED = {
    "other split": "{n} record(s) are left out, as a column puts them in another split. "
    "The source's split picks one, and ignore of that column takes all",
    "empty": "{n} empty document(s) were skipped",
    "prompt ends in a space": "{n} prompt(s) end in a space, and so must those at inference",
    "no stop in template": "the chat template ends an answer with no token of the tokenizer's, so EOS ends it; "
    "if it has an end marker, list that in model.new_tokens",
}
_NO_IMAGES = (
    "{n} record(s) have the mark <image> but no field images or image, so it is read as text, and the model sees no "
    'image. If another field has them, name it in the source\'s columns: {{"images": "FIELD"}}'
)


def count_warnings(counts: Counter[str], limit: str) -> list[str]:
    """`limit` is the words for the longest example, such as `data.max_length=512`."""
    return [
        message.format(n=f"{counts[name]:,}", limit=limit, cut_tokens=f"{counts['cut tokens']:,}")
        for name, message in _COUNTED.items()
        if counts[name]
    ]


class FieldReport:
    """What became of the records of a source and of each of their fields, over all its files."""

    def __init__(self, source: FoundSource, parts: list[StoredPart]) -> None:
        self._source, self._names = source, FieldNames({}, ignore=source.spec.ignore)
        self._records, self._tokens = (sum(getattr(p.summary, name) for p in parts) for name in ("records", "tokens"))
        self._totals = sum((Counter(part.summary.counts) for part in parts), Counter[str]())
        self._counts: Counter[Finding] = Counter()
        self._places: dict[Finding, str] = {}
        for part in parts:
            for kind, field, reason, count, file_index, line in part.summary.findings:
                self._counts[finding := Finding(kind, field, reason)] += count
                self._places.setdefault(finding, part.place(file_index, line))

    def check(self, drops_bad_rows: bool) -> None:
        """Refuses a source for what may be chance in one record, but is a mistake in most of them."""
        title, totals = self._source.title, self._totals
        if self._records and totals["other split"] == self._records:
            raise UserError(
                f"{title}: by its split column, no record is of the split {self._source.spec.split or 'train'!r}. "
                "Set the source's split, or add that column to its ignore."
            )
        if not self._tokens and (dropped := self._dropped()):
            raise UserError(f"{title} has no rows to learn from: {dropped[0]}.")
        if drops_bad_rows:
            return
        for doubt in self._doubts():
            raise UserError(f"{title}: {doubt}.")
        if totals["of the train split"] and totals["of a held-out split"]:
            raise UserError(f"{title} has a split column with both training and held-out rows. Set the source's split.")
        lost = max(totals["nothing to learn"], totals["empty answer"]) + totals["empty prompt"]
        if lost >= _FEW_RECORDS and self._is_most(lost):
            raise UserError(
                f"{title}: {lost:,} of {self._records:,} records have no prompt, or no answer or label to learn. "
                "Check the source's columns, or set data.bad_rows=drop to train on the rest."
            )
        if totals["unknown"] >= max(_FEW_TOKENS, self._tokens / 10):
            raise UserError(
                f"{title}: {totals['unknown']:,} of {self._tokens:,} tokens are the unknown token. Set model.tokenizer "
                "to one that can spell this text, or list what it lacks in model.new_tokens."
            )

    def refuse_any(self, kind: str) -> None:
        """For a finding that is a mistake only beside other rows."""
        for finding in self._of_kind(kind):
            raise UserError(f"{self._places[finding]}: {finding.reason}.")

    def notes(self) -> list[str]:
        counted = [text.format(n=f"{self._totals[name]:,}") for name, text in _NOTED.items() if self._totals[name]]
        return counted + [self._line(finding) for finding in self._of_kind(NOTE)]

    def warnings(self) -> list[str]:
        lines = [self._line(finding) for finding in self._of_kind(WARNING)]
        return self._dropped() + lines + self._doubts() + self._loose_marks()

    def _loose_marks(self) -> list[str]:
        """In a few records `<image>` may be meant as text. In most, the images are in a field of another name."""
        count = sum(self._counts[finding] for finding in self._of_kind(LOOSE_MARK))
        return [_NO_IMAGES.format(n=f"{count:,}")] if count and self._is_most(count) else []

    def _doubts(self) -> list[str]:
        return [self._line(finding) for finding in self._of_kind(DOUBT) if self._is_most(self._counts[finding])]

    def _dropped(self) -> list[str]:
        causes = [f"{self._places[finding]}: {finding.reason}" for finding in self._of_kind(DROPPED)[:_NAMED_CAUSES]]
        count = f"{self._totals['bad rows']:,} record(s) are left out under data.bad_rows=drop"
        return [f"{count}, such as {'; '.join(causes)}"] if causes else []

    def _is_most(self, records: int) -> bool:
        return 2 * records > self._records - self._totals["other split"]

    def _of_kind(self, kind: str) -> list[Finding]:
        return [finding for finding in self._counts if finding.kind == kind and not self._names.ignores(finding.field)]

    def _line(self, finding: Finding) -> str:
        return f"{self._counts[finding]:,} record(s) (first: {self._places[finding]}) {finding.reason}"

    def by_role(self, learns_context: bool) -> dict[str, list[str]]:
        roles: dict[str, dict[str, None]] = defaultdict(dict)
        holders = {field.partition(".")[0] for _, field, _ in self._counts if "." in field}  # lists of messages
        for kind, field, _ in (finding for finding in self._counts if finding.field not in holders):
            roles[LEARNED if kind == CONTEXT and learns_context else kind][field] = None
        for field in [field for field in roles[UNUSED] if self._names.ignores(field)]:
            roles["ignored"][field] = roles[UNUSED].pop(field)
        in_order = (LEARNED, CONTEXT, SELECTS, NUMBERS, FOR_REWARDS, UNUSED, "ignored")
        return {role: list(roles[role]) for role in in_order if roles[role]}
