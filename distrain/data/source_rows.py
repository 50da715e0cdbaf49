"""One source's rows, checked against the model, and what there is to say about them."""

import logging
from collections import Counter
from dataclasses import dataclass

from distrain.data.cache import Cache
from distrain.data.examples import Examples, Pairs
from distrain.data.limits import past_the_vocabulary
from distrain.data.read.fields import fold
from distrain.data.read.flat import FlatFile
from distrain.data.read.sources import FoundSource
from distrain.data.report import FieldReport, count_warnings
from distrain.data.store import StoredPart, mixed_kinds
from distrain.data.windows import CachedText, FlatText, Windows
from distrain.errors import UserError

log = logging.getLogger(__name__)

_SHAPE_NAMES = {
    "text": "running text",
    "completion": "prompt and completion",
    "format": "through a prompt format",
    "chat": "through the chat template",
    "ids": "pre-tokenized",
}


@dataclass(frozen=True)
class RowRules:
    """How tokens become rows, and what the model can take."""

    max_length: int
    overlong: str
    pack: bool
    vocabulary: int | None
    eos: int | None


class SourceRows:
    """The rows of one source, in file order."""

    def __init__(self, source: FoundSource, parts: list[StoredPart], rules: RowRules, cache: Cache) -> None:
        self.label, self.name, self.weight = source.label, source.spec.name, source.spec.weight
        self.source, self.fields = source, FieldReport(source, parts)
        self.is_text = source.is_flat or any(part.summary.kind == "text" for part in parts)
        self.counts, self.styles, self.stops = (
            sum((Counter(getattr(part.summary, name)) for part in parts), Counter[str]())
            for name in ("counts", "styles", "stops")
        )
        self.rows: Windows | Examples
        if source.spec.dtype:
            files = [FlatFile(file.path, source.spec.dtype, rules.vocabulary) for file in source.files]
            self.rows = _flat_windows(files, rules)
            self.digests = [file.digest for file in files]
            self.largest_id = max(file.largest_id for file in files)
        else:
            self.rows = _cached_rows([part for part in parts if part.summary.tokens], rules, cache, source.has_pairs)
            self.digests = [digest for part in parts for digest in part.digests]
            self.largest_id = max((part.summary.largest_id for part in parts), default=0)
        if isinstance(self.rows, Examples):
            self.counts += self.rows.counts
        self._report(rules.max_length)
        for ours, theirs in source.spec.columns.items():  # an optional field may be missing from some rows, not all
            if not self.counts[f"column {fold(ours)}"]:
                raise UserError(f"{self.label}: no row has the field {theirs!r}, which columns names. Correct columns.")

    def _report(self, max_length: int) -> None:
        notes = count_warnings(self.counts, max_length)
        if not len(self.rows):
            too_long = self.counts["dropped"] or self.counts["no target left"]
            fix = "Raise data.max_length" if too_long else "Point the source at data with something to learn"
            raise UserError(f"{self.label} has no rows to learn from: {'; '.join(notes) or 'it is empty'}. {fix}.")
        shapes = sorted({_SHAPE_NAMES[style.partition(":")[0]] for style in self.styles}) or ["flat token ids"]
        unit = "pairs" if self.source.has_pairs else "rows"
        log.info(f"{self.source.title}: {len(self.rows):,} {unit}, {self.rows.tokens:,} tokens ({', '.join(shapes)})")
        if self.counts["several rows"]:
            log.info(
                f"{self.label}: {self.counts['several rows']:,} chat(s) became several rows, "
                "as a later prompt does not repeat the earlier turns token for token"
            )
        for note in notes + self.fields.warnings():
            log.warning(f"{self.source.title}: {note}")


def check_vocabulary(parts: list[StoredPart], vocabulary: int | None) -> None:
    for part in parts:
        if vocabulary is not None and part.summary.largest_id >= vocabulary:
            field = ", field 'input_ids' or 'labels'" if "ids" in part.summary.styles else ""
            place = part.place(*part.summary.largest_id_at) + field
            raise past_the_vocabulary(place, part.summary.largest_id, vocabulary)


def _flat_windows(files: list[FlatFile], rules: RowRules) -> Windows:
    if not rules.pack:
        raise UserError(f"{files[0].path}: flat token files are always packed. Remove data.pack=false, or the source.")
    for file in (file for file in files if file.is_column_major):
        raise UserError(
            f"{file.path} is stored column by column (Fortran order), so its ids are read out of order. "
            "Save it with np.save(path, np.ascontiguousarray(ids))."
        )
    if rules.eos is None:
        raise UserError(
            f"{files[0].path}: documents in a flat token file end in EOS, but no EOS token is known. "
            "Set model.tokenizer, or model.special_tokens.eos."
        )
    return Windows([FlatText(file, rules.eos) for file in files], rules.max_length)


def _cached_rows(parts: list[StoredPart], rules: RowRules, cache: Cache, has_pairs: bool) -> Windows | Examples:
    check_vocabulary(parts, rules.vocabulary)
    for part in parts:
        if part.summary.kind != parts[0].summary.kind:
            raise mixed_kinds(str(part.part.paths[0]), str(part.summary.kind))
    if parts and (parts[0].summary.kind == "examples" or not rules.pack):
        return (Pairs if has_pairs else Examples)(parts, rules.max_length, rules.overlong, cache)
    return Windows([CachedText(part) for part in parts], rules.max_length)
