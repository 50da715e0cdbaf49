"""One source's rows, checked against the model, and what there is to say about them."""

import logging
from collections import Counter
from dataclasses import dataclass

from distrain.data.cache import Cache
from distrain.data.examples import Examples
from distrain.data.limits import past_the_vocabulary
from distrain.data.read.fields import fold
from distrain.data.read.flat import FlatFile
from distrain.data.read.sources import FoundSource
from distrain.data.store import StoredPart, mixed_kinds
from distrain.data.windows import CachedText, FlatText, Windows
from distrain.errors import UserError

log = logging.getLogger(__name__)

_SHAPE_NAMES = {
    "text": "running text",
    "completion": "prompt and completion",
    "format": "through a prompt format",
    "chat": "through the chat template",
    "ids": "ready-made ids",
}
_WARNINGS = {
    "cut": "{n} example(s) are longer than data.max_length={limit} and were truncated, by {cut_tokens} tokens in all",
    "dropped": "{n} example(s) are longer than data.max_length={limit} and were dropped",
    "no target left": "{n} example(s) were dropped, as truncating to data.max_length={limit} leaves them no target",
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


@dataclass(frozen=True)
class RowRules:
    max_length: int
    overlong: str
    vocabulary: int | None
    eos: int | None


class SourceRows:
    def __init__(self, source: FoundSource, parts: list[StoredPart], rules: RowRules, cache: Cache) -> None:
        self.label, self.name, self.weight = source.label, source.spec.name, source.spec.weight
        self.counts, self.styles, self.stops = (
            sum((Counter(getattr(part.summary, name)) for part in parts), Counter[str]())
            for name in ("counts", "styles", "stops")
        )
        self.rows: Windows | Examples
        if source.spec.dtype:
            files = [FlatFile(file.path, source.spec.dtype, rules.vocabulary) for file in source.files]
            self.rows = _flat_windows(files, rules)
            self.digests = [file.digest for file in files]
        else:
            self.rows = _cached_rows([part for part in parts if part.summary.tokens], rules, cache)
            self.digests = [digest for part in parts for digest in part.digests]
        if isinstance(self.rows, Examples):
            self.counts += self.rows.counts
        self._report(rules.max_length)
        for ours, theirs in source.spec.columns.items():  # an optional field may be missing from some rows, not all
            if not self.counts[f"column {fold(ours)}"]:
                raise UserError(f"{self.label}: no row has the field {theirs!r}, which columns names. Correct columns.")

    @property
    def is_text(self) -> bool:
        return isinstance(self.rows, Windows)

    def _report(self, max_length: int) -> None:
        notes = [
            message.format(n=f"{self.counts[name]:,}", limit=max_length, cut_tokens=f"{self.counts['cut tokens']:,}")
            for name, message in _WARNINGS.items()
            if self.counts[name]
        ]
        if not len(self.rows):
            too_long = self.counts["dropped"] or self.counts["no target left"]
            fix = "Raise data.max_length" if too_long else "Point the source at data with something to learn"
            raise UserError(f"{self.label} has no rows to learn from: {'; '.join(notes) or 'it is empty'}. {fix}.")
        shapes = sorted({_SHAPE_NAMES[style.partition(":")[0]] for style in self.styles}) or ["flat token ids"]
        log.info(f"{self.label}: {len(self.rows):,} rows, {self.rows.tokens:,} tokens ({', '.join(shapes)})")
        if self.counts["several rows"]:
            log.info(
                f"{self.label}: {self.counts['several rows']:,} chat(s) became several rows, "
                "as a later prompt does not repeat the earlier turns token for token"
            )
        for note in notes:
            log.warning(f"{self.label}: {note}")


def check_vocabulary(parts: list[StoredPart], vocabulary: int | None) -> None:
    for part in parts:
        if vocabulary is not None and part.summary.largest_id >= vocabulary:
            field = ", field 'input_ids' or 'labels'" if "ids" in part.summary.styles else ""
            place = part.place(*part.summary.largest_id_at) + field
            raise past_the_vocabulary(place, part.summary.largest_id, vocabulary)


def _flat_windows(files: list[FlatFile], rules: RowRules) -> Windows:
    if rules.eos is None:
        raise UserError(
            f"{files[0].path}: documents in a flat token file end in EOS, but no EOS token is known. "
            "Set model.tokenizer, or model.special_tokens.eos."
        )
    return Windows([FlatText(file, rules.eos) for file in files], rules.max_length)


def _cached_rows(parts: list[StoredPart], rules: RowRules, cache: Cache) -> Windows | Examples:
    check_vocabulary(parts, rules.vocabulary)
    for part in parts:
        if part.summary.kind != parts[0].summary.kind:
            raise mixed_kinds(str(part.part.paths[0]), str(part.summary.kind))
    if parts and parts[0].summary.kind == "examples":
        return Examples(parts, rules.max_length, rules.overlong, cache)
    return Windows([CachedText(part) for part in parts], rules.max_length)
