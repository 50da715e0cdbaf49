"""Turns a batch of records into arrays of ids and labels. This is the work that tokenizing processes do."""

import functools
from typing import Any

import numpy as np

from distrain.data.cache import key_of
from distrain.data.encode.chats import RenderedChat
from distrain.data.encode.findings import DROPPED, LOOSE_TOKEN, NOTE, SELECTS, Findings
from distrain.data.encode.image_marks import RecordImages
from distrain.data.encode.layouts import read_row
from distrain.data.encode.prompt_maker import PromptMaker, TrainingPromptNames
from distrain.data.encode.prompts import PromptFormat
from distrain.data.encode.shapes import Draft, Encoded, ExampleMaker
from distrain.data.encode.values import as_text
from distrain.data.images.processing import ImageProcessing
from distrain.data.read.fields import FieldNames, fold, is_split_column, pandas_layout
from distrain.data.read.records import DataFile, Passage, Record, RowError
from distrain.data.read.split_names import split_in_cell, split_named
from distrain.data.read.suspect_fields import strings_in
from distrain.data.row import IGNORE_INDEX, Fields
from distrain.recipe import DataConfig

Located = tuple[int, DataFile, Record]  # the first is the file's place in its part


def format_fields(data: DataConfig) -> list[str]:
    return [name for text in data.prompt_format or () for name in PromptFormat(text).fields]


def record_texts(record: Record, names: FieldNames) -> list[str]:
    """The texts that a record's rows are made of, to train a tokenizer on."""
    if record.fault:
        raise RowError(record.fault)
    if isinstance(record.content, Passage):
        return [record.content.text]
    if _is_of_another_split(record.content, Findings(names), Encoded()):
        return []
    values = read_row(record.content, Findings(names))
    if values.shape in ("text", "ids"):
        return [values.text("text")] if values.shape == "text" else []
    return [
        as_text(text, values.theirs[name]) for name in sorted(values.values) for text in strings_in(values.values[name])
    ]


class RecordEncoder:
    """Tokenizes batches of records, and counts what there is to say about them."""

    def __init__(
        self, tokenizer: Any, data: DataConfig, max_length: int, images: ImageProcessing | None = None
    ) -> None:
        self.images = images
        self.max_length, self._maker = max_length, ExampleMaker(tokenizer, data, max_length, images)
        self._tokenizer, self._data = tokenizer, data
        self.data, self._drops_bad_rows = data, data.bad_rows == "drop"
        self._unknown: int | None = None
        if tokenizer is not None:
            in_other_use = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
            self._unknown = None if tokenizer.unk_token in in_other_use else tokenizer.unk_token_id

    @functools.cached_property
    def _prompt_maker(self) -> PromptMaker:
        return PromptMaker(self._tokenizer, self._data, self.images)

    def encode(self, batch: list[Located], names: FieldNames) -> Encoded:
        out = Encoded()
        folders = {file: file.folder for file in {file for _, file, _ in batch}}
        ignoring_nothing = names.ignoring_nothing() if names.skipped else None
        drafts: list[tuple[Draft, Fields]] = []
        for file_index, file, record in batch:
            findings = Findings(names, RecordImages(folders[file]))
            try:
                drafts.append(self._draft(record, findings, out))
                if ignoring_nothing and isinstance(record.content, dict):
                    self._note_change_by_ignore(record, drafts[-1], Findings(ignoring_nothing, findings.images), out)
            except RowError as error:
                cause = pandas_layout(record.content) or str(error)
                if not self._drops_bad_rows:
                    raise file.error(record.number, cause) from None
                drafts.append(([], {}))
                out.counts["bad rows"] += 1
                findings.found = {(DROPPED, "", cause): None}
            out.image_files += [(file_index, *entry) for entry in findings.images.files.items()]
            for finding in findings.found:
                out.tally.add(finding, 1, file_index, record.number)
        # Chats are tokenized once all are rendered: taking turns, Jinja and the tokenizer evict each other's caches.
        for (file_index, _, record), draft in zip(batch, drafts, strict=True):
            out.pieces += [(file_index, record.number, piece) for piece in self._maker.tokenized(*draft, out)]
        if self.images and self.images.settings.token_id is not None:
            _note_loose_tokens(out, self.images.settings.token_id)
        if self._unknown is not None and not out.styles["ids"]:
            out.counts["unknown"] += sum(int((piece.ids == self._unknown).sum()) for _, _, piece in out.pieces)
        return out

    def _draft(self, record: Record, findings: Findings, out: Encoded) -> tuple[Draft, Fields]:
        if record.fault:
            raise RowError(record.fault)
        if record.note:
            findings.add(NOTE, "", record.note)
        if isinstance(record.content, Passage):
            return self._maker.document(record.content, out, split_at_eos=True), {}
        if _is_of_another_split(record.content, findings, out):
            return [], {}
        maker = self._prompt_maker if isinstance(findings.names, TrainingPromptNames) else self._maker
        return maker.draft(record.content, findings, out)

    def _note_change_by_ignore(
        self, record: Record, draft: tuple[Draft, Fields], findings: Findings, out: Encoded
    ) -> None:
        """Adds to a checksum of the rows that `ignore` changes, by which a resume tells if it may change."""
        try:
            unchanged = self._draft(record, findings, Encoded())
        except RowError:  # an `ignore` that settles a refusal must be allowed at a resume
            return
        if _signature(*unchanged) != (signature := _signature(*draft)):
            out.counts["changed by ignore"] += 1 + int(signature[:8], 16)


def _note_loose_tokens(out: Encoded, token_id: int) -> None:
    """The model would look for an image there. One that is learned, as a sampled answer's may be, is only text."""
    cause = f"the row has the model's token for an image (id {token_id}) where it has no image. Remove it"
    for file_index, line, piece in out.pieces:
        is_loose = piece.ids == token_id
        if piece.labels is not None:
            is_loose &= piece.labels == IGNORE_INDEX
        for image in piece.images:
            is_loose[image.start : image.end] = False
        if is_loose.any():
            out.tally.add((LOOSE_TOKEN, "", cause), 1, file_index, line)


def _is_of_another_split(record: dict[str, Any], findings: Findings, out: Encoded) -> bool:
    """Whether a column says that the record is not of the source's `split`, or is held out from training."""
    names = findings.names
    cells = {name: record[name] for name in record if is_split_column(name) and not names.skips(name)}
    if not cells and not names.split:
        return False
    splits = {split_in_cell(fold(name), value) for name, value in cells.items()} - {None}
    if names.split:
        if not cells:
            raise RowError(
                f"there is no field 'split' to find the split {names.split!r} in. Remove split from the source"
            )
        wanted = fold(names.split)
        is_other = wanted not in (fold(str(value)) for value in cells.values()) and split_named(wanted) not in splits
    elif names.role == "train":
        is_other = bool(splits - {"train"})
    else:
        out.counts["of the train split" if splits == {"train"} else "of a held-out split"] += bool(splits)
        return False
    out.counts["other split"] += is_other
    for name in cells if is_other else ():
        findings.add(SELECTS, name)
    return is_other


def _signature(draft: Draft, fields: Fields) -> str:
    numbers = {name: np.asarray(value).tolist() for name, value in fields.items()}
    if isinstance(draft, RenderedChat):
        return key_of(draft.rows, numbers)
    return key_of([(piece.ids.tolist(), piece.labels is None or piece.labels.tolist()) for piece in draft], numbers)
