"""What a start says about each source: its rows, what was cut or dropped, and the fields that go unused."""

import json
import shlex
from collections import Counter, defaultdict

from distrain.data.encode.findings import CONTEXT, LEARNED, SELECTS, UNUSED, WARNING, Finding
from distrain.data.read.fields import FieldNames
from distrain.data.read.sources import FoundSource
from distrain.data.store import StoredPart

_NAMED_FIELDS = 20
_COUNTED = {
    "cut": "{n} example(s) are longer than data.max_length={limit} and were truncated, by {cut_tokens} tokens in all",
    "dropped": "{n} example(s) are longer than data.max_length={limit} and were dropped",
    "no target left": "{n} example(s) were dropped, as truncating to data.max_length={limit} leaves them no target",
    "same answers": "{n} pair(s) were dropped, as both answers are the same within data.max_length={limit}",
    "cut messages": "{n} more message(s) of long chats lie past data.max_length={limit}, and were not tokenised",
    "nothing to learn": "{n} record(s) were dropped, as they have no answer or label to learn",
    "empty": "{n} empty document(s) were skipped",
    "unknown": "{n} token(s) are the unknown token: the tokenizer cannot spell all of this text",
    "empty answer": "{n} example(s) have an empty answer, which teaches the model to stop at once",
    "empty prompt": "{n} example(s) have an empty prompt",
    "prompt ends in a space": "{n} prompt(s) end in a space, which makes an unusual token boundary; "
    "move the space to the start of the answer",
    "no stop in template": "the chat template ends an answer with no token of the tokenizer's, so EOS was added; "
    "if it has an end marker, list that in model.new_tokens",
}


def count_warnings(counts: Counter[str], max_length: int) -> list[str]:
    return [
        message.format(n=f"{counts[name]:,}", limit=max_length, cut_tokens=f"{counts['cut tokens']:,}")
        for name, message in _COUNTED.items()
        if counts[name]
    ]


class FieldReport:
    """What became of each field of a source's records, over all its files."""

    def __init__(self, source: FoundSource, parts: list[StoredPart]) -> None:
        self._source, self._names = source, FieldNames({}, ignore=source.spec.ignore)
        self._counts: Counter[Finding] = Counter()
        self._places: dict[Finding, str] = {}
        for part in parts:
            for kind, field, reason, count, file_index, line in part.summary.findings:
                self._counts[finding := Finding(kind, field, reason)] += count
                self._places.setdefault(finding, part.place(file_index, line))

    def warnings(self) -> list[str]:
        lines, plain = [], dict[str, str]()
        for finding, count in self._counts.items():
            where = f"{count:,} record(s) (first: {self._places[finding]})"
            if finding.kind == WARNING:
                lines.append(f"{where} {finding.reason}")
            elif finding.kind == UNUSED and not self._names.ignores(finding.field):
                if finding.reason:
                    lines.append(f"field {finding.field!r} is unused in {where}: {finding.reason}")
                elif len(plain) < _NAMED_FIELDS:
                    plain[finding.field] = f"{finding.field[:60]!r} ({count:,})"
        if plain:
            ignore = json.dumps([*self._source.spec.ignore, *plain], ensure_ascii=False, separators=(",", ":"))
            override = shlex.quote(f"{self._source.key}.ignore={ignore}")
            lines.append(
                f"unused field(s), with the number of records: {', '.join(plain.values())}. "
                f"Map one with columns to use it, or silence this with {override}"
            )
        return lines

    def by_role(self, learns_context: bool) -> dict[str, list[str]]:
        roles: dict[str, dict[str, None]] = defaultdict(dict)
        holders = {field.partition(".")[0] for _, field, _ in self._counts if "." in field}  # lists of messages
        for kind, field, _ in (finding for finding in self._counts if finding.field not in holders):
            roles[LEARNED if kind == CONTEXT and learns_context else kind][field] = None
        for field in [field for field in roles[UNUSED] if self._names.ignores(field)]:
            roles["ignored"][field] = roles[UNUSED].pop(field)
        return {role: list(roles[role]) for role in (LEARNED, CONTEXT, SELECTS, UNUSED, "ignored") if roles[role]}
