"""Turns a batch of records into arrays of ids and labels. This is the work that tokenising processes do."""

from typing import Any

from distrain.data.cache import key_of
from distrain.data.encode.chats import RenderedChat
from distrain.data.encode.findings import Findings
from distrain.data.encode.prompts import PromptFormat
from distrain.data.encode.released import ReleasedNames
from distrain.data.encode.shapes import Draft, Encoded, ExampleMaker
from distrain.data.read.fields import FieldNames, pandas_layout
from distrain.data.read.records import DataFile, Passage, Record, RowError
from distrain.recipe import DataConfig

Located = tuple[int, DataFile, Record]  # the first is the file's place in its part


def format_fields(data: DataConfig) -> list[str]:
    return [name for text in data.prompt_format or () for name in PromptFormat(text).fields]


class RecordEncoder:
    """Tokenizes batches of records, and counts what there is to say about them."""

    def __init__(self, tokenizer: Any, data: DataConfig, max_length: int) -> None:
        self.max_length, self._maker = max_length, ExampleMaker(tokenizer, data, max_length)
        self._unknown: int | None = None
        if tokenizer is not None:
            in_other_use = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
            self._unknown = None if tokenizer.unk_token in in_other_use else tokenizer.unk_token_id

    def encode(self, batch: list[Located], names: FieldNames) -> Encoded:
        out = Encoded()
        released = ReleasedNames(names.columns, names.format_fields) if names.lenient else None
        ignoring_none = type(names)(names.columns, names.format_fields) if names.skipped else None
        drafts: list[Draft] = []
        for file_index, file, record in batch:
            findings = Findings(names)
            if record.warning:
                findings.warn(record.warning)
            try:
                if isinstance(record.content, Passage):
                    drafts.append(self._maker.document(record.content, out, split_at_eos=True))
                else:
                    drafts.append(self._draft(record.content, findings, out, released))
                    if ignoring_none:
                        self._note_change_by_ignore(record.content, drafts[-1], ignoring_none, out)
            except RowError as error:
                raise file.error(record.number, pandas_layout(record.content) or str(error)) from None
            for finding in findings.found:
                out.tally.add(finding, 1, file_index, record.number)
        # Chats are tokenised once all are rendered: taking turns, Jinja and the tokenizer evict each other's caches.
        for (file_index, _, record), draft in zip(batch, drafts, strict=True):
            out.pieces += [(file_index, record.number, piece) for piece in self._maker.tokenized(draft, out)]
        if self._unknown is not None and not out.styles["ids"]:
            out.counts["unknown"] += sum(int((piece.ids == self._unknown).sum()) for _, _, piece in out.pieces)
        return out

    def _draft(self, record: dict[str, Any], findings: Findings, out: Encoded, released: FieldNames | None) -> Draft:
        """`released` is given for a run of the first release, which is told where its rows differ."""
        try:
            draft = self._maker.draft(record, findings, out)
        except RowError as error:
            if not released or not self._signature_with(released, record):
                raise
            findings.warn(f"are read as when this run started, but a new run would refuse them: {error}")
            return self._maker.draft(record, Findings(released), out)
        is_text = isinstance(draft, list) and any(piece.labels is None for piece in draft)
        if released and not is_text and self._signature_with(released, record) != _signature(draft):
            findings.warn("give other rows than when this run started, as a fault in reading them has been fixed")
        return draft

    def _note_change_by_ignore(self, record: dict[str, Any], draft: Draft, names: FieldNames, out: Encoded) -> None:
        """Adds to a checksum of the rows that `ignore` changes, by which a resume tells if it may change."""
        if self._signature_with(names, record) not in (None, signature := _signature(draft)):
            out.counts["changed by ignore"] += 1 + int(signature[:8], 16)

    def _signature_with(self, names: FieldNames, record: dict[str, Any]) -> str | None:
        try:
            return _signature(self._maker.draft(record, Findings(names), Encoded()))
        except RowError:
            return None


def _signature(draft: Draft) -> str:
    if isinstance(draft, RenderedChat):
        return key_of(draft.rows)
    return key_of([(piece.ids.tolist(), piece.labels is None or piece.labels.tolist()) for piece in draft])
