"""A micro-batch: rows as tensors, flat or padded.

Shape suffixes, here and in `models/`: B lines of the batch, L a line's length, T all tokens (B times L), N learned
tokens, R rows, D hidden width, V vocabulary, H heads, E experts, K experts chosen, S choices (T times K).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from distrain.data.row import IGNORE_INDEX, Row


@dataclass(frozen=True)
class MicroBatch:
    """All that needs a look at the tokens is worked out here, on the host, so that the pass never waits for a GPU."""

    input_ids_BL: torch.Tensor
    position_ids_BL: torch.Tensor
    row_BL: torch.Tensor  # which row a token belongs to; `rows` for padding
    cu_seqlens: torch.Tensor  # int32: where each document starts, then where the last one ends, without padding
    predictor_N: torch.Tensor  # the flat positions whose next token is learned
    target_N: torch.Tensor
    document_lengths: tuple[int, ...]
    rows: int
    # 0 for the stand-in that a rank without rows runs, because sharded engines need every rank in every pass.
    weight: int

    @property
    def mask_BL(self) -> torch.Tensor:
        return self.row_BL < self.rows


def document_lengths(row: Row) -> list[int]:
    return np.diff(row.starts, append=len(row)).tolist()


def collate(rows: Sequence[Row], *, flat: bool, device: torch.device) -> MicroBatch:
    """Flat: one line without padding. Padded: a line a document, padded on the right. No rows: a weightless batch."""
    weight = 1 if rows else 0
    rows = rows or [Row(np.zeros(2, dtype=np.int64), np.array([IGNORE_INDEX, 0]))]
    lengths = np.concatenate([document_lengths(row) for row in rows])
    cu_seqlens = np.concatenate([[0], np.cumsum(lengths)])
    positions = np.arange(cu_seqlens[-1]) - np.repeat(cu_seqlens[:-1], lengths)
    is_token = np.ones((1, cu_seqlens[-1]), dtype=bool) if flat else np.arange(lengths.max()) < lengths[:, None]

    def lay_out(values: np.ndarray, padding: int) -> np.ndarray:
        lines = np.full(is_token.shape, padding, dtype=np.int64)
        lines[is_token] = values
        return lines

    labels = lay_out(np.where(positions > 0, np.concatenate([row.labels for row in rows]), IGNORE_INDEX), IGNORE_INDEX)
    learned = np.flatnonzero(labels != IGNORE_INDEX)
    return MicroBatch(
        input_ids_BL=_send(lay_out(np.concatenate([row.input_ids for row in rows]), 0), device),
        position_ids_BL=_send(lay_out(positions, 0), device),
        row_BL=_send(lay_out(np.repeat(np.arange(len(rows)), [len(row) for row in rows]), len(rows)), device),
        cu_seqlens=_send(cu_seqlens.astype(np.int32), device),
        predictor_N=_send(learned - 1, device),
        target_N=_send(labels.ravel()[learned], device),
        document_lengths=tuple(lengths.tolist()),
        rows=len(rows),
        weight=weight,
    )


def _send(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
