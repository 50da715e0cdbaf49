"""One source's rows, checked against the model, and what there is to say about them."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distrain.data.cache import Cache, key_of
from distrain.data.encode.findings import LOOSE_MARK
from distrain.data.examples import Examples, Pairs, Prompts
from distrain.data.images.stored import ImageTotals
from distrain.data.limits import LengthLimit, past_the_vocabulary
from distrain.data.ranges import Ranges
from distrain.data.read.fields import fold
from distrain.data.read.flat import FlatFile
from distrain.data.read.sources import FoundSource
from distrain.data.report import FieldReport, count_warnings
from distrain.data.store import StoredPart, mixed_kinds
from distrain.data.windows import CachedText, FlatText, SplicedText, Windows
from distrain.errors import UserError

log = logging.getLogger(__name__)

_NAME_LENGTH = 16  # of a file's hash in a checkpoint, which may list many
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

    max_length: int | None  # as the recipe has it
    window: int
    limit: LengthLimit
    overlong: str
    pack: bool
    vocabulary: int | None
    eos: int | None
    drops_bad_rows: bool = False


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
        self.numbers = {name for part in parts for name in part.summary.fields}  # those that any row has
        self.images = sum((part.image_totals for part in parts), ImageTotals())
        self.image_files = [part.image_files for part in parts if part.image_files]
        if self.images.images:
            self.fields.refuse_any(LOOSE_MARK)
        self.kind, self.cache, self._rules = "text" if self.is_text else "examples", cache, rules
        self.rows: Windows | Examples
        self.file_sizes: list[tuple[str, int]]  # each file's hash, with its examples or its tokens
        if source.spec.dtype:
            self._open_flat(
                [FlatFile(file.path, source.spec.dtype, rules.vocabulary, file.label) for file in source.files]
            )
        else:
            self._open_cached(parts)
        self.content = key_of(self.digests)
        self.identity = key_of(self.content, [part.folder.name for part in parts], rules)  # of the rows
        self.fields.check(rules.drops_bad_rows)
        self._report(rules.limit)
        for ours, theirs in source.spec.columns.items():  # an optional field may be missing from some rows, not all
            if not self.counts[f"column {fold(ours)}"]:
                raise UserError(f"{self.label}: no row has the field {theirs!r}, which columns names. Correct columns.")

    def _open_flat(self, files: list[FlatFile]) -> None:
        _check_flat(files, self._rules)
        self.digests, self.largest_id = [file.digest for file in files], max(file.largest_id for file in files)
        self._join([FlatText(file, self._rules.eos) for file in files], self.digests, [file.tokens for file in files])
        self.member_count = len(files)

    def _open_cached(self, parts: list[StoredPart]) -> None:
        rules, self.digests = self._rules, [digest for part in parts for digest in part.digests]
        self.largest_id = max((part.summary.largest_id for part in parts), default=0)
        parts = [part for part in parts if part.summary.tokens]
        _check_cached(parts, rules)
        digests = [digest for part in parts for digest in part.digests]
        if parts and not (self.is_text and rules.pack):
            kind = Prompts if self.source.has_prompts else Pairs if self.source.has_pairs else Examples
            self.rows = kind(parts, rules.limit, rules.overlong, self.cache)
            self.counts += self.rows.counts
            self.file_sizes = [(d[:_NAME_LENGTH], n) for d, n in zip(digests, self.rows.file_rows, strict=True)]
            self.size, self.width, self.member_count = len(self.rows), 1, len(self.rows)
        else:
            self._join(list(map(CachedText, parts)), digests, [n for part in parts for n in part.summary.file_tokens])
            self.member_count = sum(part.summary.rows for part in parts)

    def _join(self, texts: Sequence[CachedText | FlatText], digests: list[str], file_tokens: list[int]) -> None:
        self._texts = [text for text in texts if text.tokens]
        ranges = Ranges(np.zeros(len(self._texts)), [text.tokens for text in self._texts])
        self.rows = Windows(SplicedText(self._texts, ranges), self._rules.window)
        self.file_sizes = [(f"text {d[:_NAME_LENGTH]}", n) for d, n in zip(digests, file_tokens, strict=True)]
        self.size, self.width = ranges.total, self._rules.window

    def members(self) -> Iterator[np.ndarray]:
        """Each example or document as a `MEMBER` of its group. Their sizes add up to `size`; a row takes `width`."""
        if isinstance(self.rows, Examples):
            yield from self.rows.members()
            return
        for text, place in zip(self._texts, self.rows.text.ranges.places, strict=True):
            for documents in text.documents():
                documents["start"] += place
                yield documents

    def is_as_with(self, max_length: int | None) -> bool:
        """Whether that `data.max_length` would give the same rows."""
        if max_length is None or max_length == self._rules.max_length:
            return max_length == self._rules.max_length
        if isinstance(self.rows, Windows):
            return max_length == self.width
        is_whole = not any(self.counts[name] for name in ("cut", "dropped", "no target left"))
        return max_length == self._rules.limit.tokens or (is_whole and self.rows.longest_sequence <= max_length)

    def _report(self, limit: LengthLimit) -> None:
        notes = count_warnings(self.counts, limit.name)
        if not len(self.rows):
            too_long = self.counts["dropped"] or self.counts["no target left"]
            fix = limit.fix if too_long else "Point the source at data with something to learn"
            raise UserError(f"{self.label} has no rows to learn from: {'; '.join(notes) or 'it is empty'}. {fix}.")
        shapes = sorted({_SHAPE_NAMES[style.partition(":")[0]] for style in self.styles}) or ["flat token ids"]
        if self.source.has_prompts:
            shapes = ["as they are" if shape == _SHAPE_NAMES["completion"] else shape for shape in shapes]
        unit = "prompts" if self.source.has_prompts else "pairs" if self.source.has_pairs else "rows"
        log.info(f"{self.source.title}: {len(self.rows):,} {unit}, {self.rows.tokens:,} tokens ({', '.join(shapes)})")
        if count := self.images.images // (2 if self.source.has_pairs else 1):
            mean = self.images.tokens / self.images.images
            log.info(f"{self.source.title}: {count:,} image(s), of {mean:,.0f} tokens on average")
        if self.counts["several rows"]:
            log.info(
                f"{self.label}: {self.counts['several rows']:,} chat(s) became several rows, "
                "as a later prompt does not repeat the earlier turns token for token"
            )
        for note in self.fields.notes():
            log.info(f"{self.source.title}: {note}")
        for note in notes + self.fields.warnings():
            log.warning(f"{self.source.title}: {note}")


def check_vocabulary(parts: list[StoredPart], vocabulary: int | None) -> None:
    for part in parts:
        if vocabulary is not None and part.summary.largest_id >= vocabulary:
            field = ", field 'input_ids' or 'labels'" if "ids" in part.summary.styles else ""
            place = part.place(*part.summary.largest_id_at) + field
            raise past_the_vocabulary(place, part.summary.largest_id, vocabulary)


def _check_flat(files: list[FlatFile], rules: RowRules) -> None:
    if not rules.pack:
        raise UserError(f"{files[0].path}: flat token files are always packed. Remove data.pack=false, or the source.")
    for file in (file for file in files if file.is_column_major):
        raise UserError(
            f"{file.path} is stored column by column (Fortran order), so its ids are read out of order. "
            "Save it with np.save(path, np.ascontiguousarray(ids))."
        )
    if rules.eos is None and not all(file.index for file in files):
        raise UserError(
            f"{files[0].path}: documents in a flat token file end in EOS, but no EOS token is known. "
            "Set model.tokenizer, or model.special_tokens.eos."
        )


def _check_cached(parts: list[StoredPart], rules: RowRules) -> None:
    check_vocabulary(parts, rules.vocabulary)
    for part in parts:
        if part.summary.kind != parts[0].summary.kind:
            raise mixed_kinds(str(part.part.paths[0]), str(part.summary.kind))
