"""Pre-tokenized rows: `input_ids` with labels and masks, as transformers and TRL write them."""

from typing import Any, NamedTuple, Self

import numpy as np

from distrain.data.encode.values import Values, from_json_text
from distrain.data.read.fields import MASKS, fold, is_blank
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import ANSWER_POSITIONS, PACKED_ROW
from distrain.data.row import IGNORE_INDEX


class SpecialIds(NamedTuple):
    """The ids by which padding is told where a row has no mask."""

    pad: int | None = None
    bos: int | None = None
    eos: int | None = None

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        return cls(*(getattr(tokenizer, f"{name}_token_id", None) for name in cls._fields))


class TokenIds(NamedTuple):
    """A pre-tokenized row without its padding, and with its labels unshifted."""

    ids: np.ndarray
    labels: np.ndarray
    label_places: np.ndarray  # where each label was in the record's lists
    given_length: int  # of those lists


def ids_and_labels(values: Values, special: SpecialIds) -> tuple[np.ndarray, np.ndarray]:
    return read_token_ids(values, special)[:2]


def read_token_ids(values: Values, special: SpecialIds) -> TokenIds:
    ids = values.integers("input_ids")
    given = {name: values.integers(name) for name in ("labels", "attention_mask", *MASKS) if name in values.values}
    for name, array in given.items():
        if len(array) != len(ids):
            raise RowError(
                f"field {values.theirs[name]!r} has {len(array)} values, but {values.theirs['input_ids']!r} has "
                f"{len(ids)}. Give one for each id"
            )
        if name != "labels" and ((array != 0) & (array != 1)).any():
            raise RowError(f"field {values.theirs[name]!r} must hold only 0 and 1. Correct it")
    labels = given.get("labels", ids)
    for name in given.keys() & MASKS:
        labels = np.where(given[name], labels, IGNORE_INDEX)
    is_token = given["attention_mask"] == 1 if "attention_mask" in given else np.ones(len(ids), bool)
    _refuse_packed(values, is_token)
    if not given.keys() - {"attention_mask"}:
        for name, value in values.record.items():
            if ANSWER_POSITIONS.fullmatch(fold(name)) and not is_blank(value):
                cause = "marks the answer, but every token would be learned. Save labels or a completion_mask"
                values.findings.refuse(name, cause)
    ids, labels, places = ids[is_token], labels[is_token], np.flatnonzero(is_token)
    if np.count_nonzero(ids < 0):
        raise RowError(f"field {values.theirs['input_ids']!r} has the id {ids.min()}, but ids start at 0. Correct it")
    if "labels" in given and len(wrong := labels[(labels < 0) & (labels != IGNORE_INDEX)]):
        raise RowError(f"field {values.theirs['labels']!r} has {wrong[0]}. Use -100 for a token that is not learned")
    if "labels" in given and _are_shifted(ids, given["labels"][is_token]):
        if given.keys() & MASKS:
            raise RowError(
                f"field {values.theirs['labels']!r} is shifted by one, so it is not clear what the masks mark. "
                "Save the labels unshifted"
            )
        last = labels[-1:][labels[-1:] != IGNORE_INDEX]
        ids, labels = np.append(ids, last), np.insert(labels, 0, IGNORE_INDEX)[: len(ids) + len(last)]
        places = np.insert(places, 0, 0)[: len(ids)]
    kept = slice(None) if "attention_mask" in given else _without_padding(ids, labels, special)
    labels[kept][:1] = IGNORE_INDEX
    return TokenIds(ids[kept], labels[kept], places[kept], len(is_token))


def _are_shifted(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each label is the id after its own, as in nanoGPT's and torchtitan's batches."""
    is_learned = labels != IGNORE_INDEX
    if not (labels != ids)[is_learned].any():
        return False
    return bool((labels[:-1] == ids[1:])[is_learned[:-1]].all())


def looks_padded(ids: list[int], labels: list[int], special: SpecialIds) -> bool:
    """Whether reading such a row without an attention mask would take ids off it."""
    return len(ids[_without_padding(np.array(ids), np.array(labels), special)]) < len(ids)


def _without_padding(ids: np.ndarray, labels: np.ndarray, special: SpecialIds) -> slice:
    """Padding is a run of the pad id or of EOS at either end, or one pad id that lies outside BOS and EOS."""
    fillers = {special.pad, special.eos}
    start, end = 0, len(ids)
    if len(ids) > 1 and int(ids[-1]) in fillers:
        run = _run_length(ids[::-1])
        if ids[-1] == special.eos:
            run -= 1  # the first ends the text
        elif run == 1 and ids[-2] != special.eos:
            run = 0
        end -= run if (labels[end - run :] != IGNORE_INDEX).any() else 0
    if end > 1 and int(ids[0]) in fillers:
        run = _run_length(ids[:end])
        if ids[0] == special.bos:
            start = run - 1
        elif ids[0] == special.eos:
            start = run if run > 2 else 0  # EOS may open a text
        elif run > 1 or ids[1] == special.bos:
            start = run
    return slice(start, end) if end - start > 1 else slice(None)  # padding surrounds a text


def _run_length(ids: np.ndarray) -> int:
    others = np.flatnonzero(ids != ids[0])
    return int(others[0]) if len(others) else len(ids)


def _refuse_packed(values: Values, is_token: np.ndarray) -> None:
    """The examples of a packed row would attend to each other here."""
    for name, value in values.record.items():
        if PACKED_ROW.fullmatch(key := fold(name)) and isinstance(row := from_json_text(value), list | np.ndarray):
            restarts = [at for at, token in zip(row, is_token, strict=False) if token and at == 0]
            if len({"seq_lengths": row, "cu_seqlens": row[1:], "position_ids": restarts}[key]) > 1:
                values.findings.refuse(name, "shows that several examples are packed in this row. Save them unpacked")
