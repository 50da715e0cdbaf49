"""Pre-tokenized rows: `input_ids` with labels and masks, as transformers and TRL write them."""

import numpy as np

from distrain.data.encode.values import Values, from_json_text
from distrain.data.read.fields import MASKS, fold, is_blank
from distrain.data.read.objections import ANSWER_POSITIONS, PACKED_ROW
from distrain.data.read.records import RowError
from distrain.data.row import IGNORE_INDEX


def ids_and_labels(values: Values) -> tuple[np.ndarray, np.ndarray]:
    ids = values.integers("input_ids")
    given = {name: values.integers(name) for name in ("labels", "attention_mask", *MASKS) if name in values.values}
    for name, array in given.items():
        if len(array) != len(ids):
            raise RowError(
                f"field {values.theirs[name]!r} has {len(array)} values, but {values.theirs['input_ids']!r} has "
                f"{len(ids)}. Give one for each id, unshifted"
            )
        if name != "labels" and ((array != 0) & (array != 1)).any():
            raise RowError(f"field {values.theirs[name]!r} must hold only 0 and 1. Correct it")
    labels = given.get("labels", ids)
    for name in given.keys() & MASKS:
        labels = np.where(given[name], labels, IGNORE_INDEX)
    is_token = given.get("attention_mask", np.ones_like(ids)) == 1
    _refuse_packed(values, is_token)
    if not given.keys() - {"attention_mask"}:
        for name, value in values.record.items():
            if ANSWER_POSITIONS.fullmatch(fold(name)) and not is_blank(value):
                cause = "marks the answer, but every token would be learned. Save labels or a completion_mask"
                values.findings.refuse(name, cause)
    ids, labels = ids[is_token], labels[is_token]
    if (ids < 0).any():
        raise RowError(f"field {values.theirs['input_ids']!r} has the id {ids.min()}, but ids start at 0. Correct it")
    if len(wrong := labels[(labels < 0) & (labels != IGNORE_INDEX)]):
        raise RowError(f"field {values.theirs['labels']!r} has {wrong[0]}. Use -100 for a token that is not learned")
    labels[:1] = IGNORE_INDEX
    return ids, labels


def _refuse_packed(values: Values, is_token: np.ndarray) -> None:
    """The examples of a packed row would attend to each other here."""
    for name, value in values.record.items():
        if PACKED_ROW.fullmatch(key := fold(name)) and isinstance(row := from_json_text(value), list | np.ndarray):
            restarts = [at for at, token in zip(row, is_token, strict=False) if token and at == 0]
            if len({"seq_lengths": row, "cu_seqlens": row[1:], "position_ids": restarts}[key]) > 1:
                values.findings.refuse(name, "shows that several examples are packed in this row. Save them unpacked")
