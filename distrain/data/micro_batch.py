"""A micro-batch: rows as tensors, packed or padded.

Shape suffixes, used throughout the package: B the batch dimension, L the sequence length, T all tokens (B times L),
N learned tokens, R rows, D hidden size, V vocabulary, H heads, E experts, K experts chosen, S choices (T times K).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional as F

from distrain.data.row import IGNORE_INDEX, Row
from distrain.data.shared_prefixes import SharedPrefixes, find_shared_prefixes
from distrain.runtime.parallel import ContextGroup


@dataclass(frozen=True)
class MicroBatch:
    """The tensors of one forward pass. They are computed on the host, so that forward needs no host sync."""

    input_ids_BL: torch.Tensor
    position_ids_BL: torch.Tensor
    row_BL: torch.Tensor  # which row a token belongs to; `rows` for padding
    cu_seqlens: torch.Tensor  # int32: where each document starts, then where the last one ends, without padding
    predictor_N: torch.Tensor  # the positions, in the flattened batch, whose next token is learned
    target_N: torch.Tensor
    document_N: torch.Tensor  # which document a learned token is in
    document_lengths: tuple[int, ...]
    rows: int
    host_rows: Sequence[Row]
    # 0 for a dummy batch. A rank without rows runs one, as sharded engines need every rank in every forward pass.
    weight: int
    shared_prefixes: SharedPrefixes | None = None  # only the model's layers see the difference
    # With context parallelism, tensors `_BL` and `_N` have only this rank's tokens. All else describes the whole.
    context: ContextGroup | None = None
    learned_elsewhere: tuple[int, int] = (0, 0)  # how many tokens the group's other ranks learn, before and after

    @property
    def share(self) -> float:
        """This rank's part of a sum that each rank of its context group computes whole."""
        return 1 / self.context.size if self.context else 1

    def of_whole_rows(self, values_NX: torch.Tensor) -> torch.Tensor:
        """With the entries of the context group's other ranks, for a loss that looks beyond one token."""
        if not self.context:
            return values_NX
        return self.context.sum(F.pad(values_NX, (0, 0) * (values_NX.ndim - 1) + self.learned_elsewhere))

    @property
    def row_N(self) -> torch.Tensor:
        """Which row a learned token is in."""
        return self.row_BL.flatten()[self.predictor_N]

    @property
    def mask_BL(self) -> torch.Tensor:
        return self.row_BL < self.rows

    @property
    def labels_BL(self) -> torch.Tensor:
        """As transformers takes them: unshifted, and `IGNORE_INDEX` where nothing is learned."""
        labels_T = torch.full_like(self.input_ids_BL, IGNORE_INDEX).flatten()
        return labels_T.index_copy_(0, self.predictor_N + 1, self.target_N).view_as(self.input_ids_BL)

    def learned(self, values_BLX: torch.Tensor) -> torch.Tensor:
        """The hidden states or logits of the positions whose next token is learned."""
        return values_BLX.flatten(0, -2).index_select(0, self.predictor_N)

    def has_field(self, name: str) -> bool:
        return any(name in row.fields for row in self.host_rows)

    def token_field(self, name: str, default: float = 0.0, *, of_whole_rows: bool = False) -> torch.Tensor:
        """A field of the rows at each learned token, `_N` in fp32. `default` is for a row without it."""
        values = np.concatenate([row.learned_values(name, default) for row in self.host_rows], dtype=np.float32)
        before, after = (0, 0) if of_whole_rows else self.learned_elsewhere
        return self.to_device(values[before : len(values) - after])

    def row_field(self, name: str, default: float = 0.0) -> torch.Tensor:
        """A field that has one number for each row, `_R` in fp64."""
        return self.to_device(np.array([row.fields.get(name, default) for row in self.host_rows], dtype=np.float64))

    def to_device(self, values: ArrayLike) -> torch.Tensor:
        """More values from the host, on the micro-batch's device."""
        return send(np.asarray(values), self.target_N.device)


def document_lengths(row: Row) -> list[int]:
    return np.diff(row.starts, append=len(row)).tolist()


def collate(rows: Sequence[Row], *, packed: bool, device: torch.device, shares_prefixes: bool = False) -> MicroBatch:
    """Packs the rows into one sequence, or else pads each document on the right. No rows give a dummy batch."""
    weight = 1 if rows else 0
    rows = rows or [Row(np.zeros(2, dtype=np.int64), np.array([IGNORE_INDEX, 0]))]
    lengths = np.concatenate([document_lengths(row) for row in rows])
    cu_seqlens = np.concatenate([[0], np.cumsum(lengths)])
    positions = np.arange(cu_seqlens[-1]) - np.repeat(cu_seqlens[:-1], lengths)
    is_token = np.ones((1, cu_seqlens[-1]), dtype=bool) if packed else np.arange(lengths.max()) < lengths[:, None]

    def lay_out(values: np.ndarray, padding: int) -> np.ndarray:
        lines = np.full(is_token.shape, padding, dtype=np.int64)
        lines[is_token] = values
        return lines

    labels = lay_out(np.where(positions > 0, np.concatenate([row.labels for row in rows]), IGNORE_INDEX), IGNORE_INDEX)
    learned = np.flatnonzero(labels != IGNORE_INDEX)
    places = find_shared_prefixes(rows) if shares_prefixes else None
    return MicroBatch(
        input_ids_BL=send(lay_out(np.concatenate([row.input_ids for row in rows]), 0), device),
        position_ids_BL=send(lay_out(positions, 0), device),
        row_BL=send(lay_out(np.repeat(np.arange(len(rows)), [len(row) for row in rows]), len(rows)), device),
        cu_seqlens=send(cu_seqlens.astype(np.int32), device),
        predictor_N=send(learned - 1, device),
        target_N=send(labels.ravel()[learned], device),
        document_N=send(lay_out(np.repeat(np.arange(len(lengths)), lengths), 0).ravel()[learned], device),
        document_lengths=tuple(lengths.tolist()),
        rows=len(rows),
        host_rows=rows,
        weight=weight,
        shared_prefixes=SharedPrefixes(*(send(each, device) for each in places)) if places else None,
    )


def collate_share(rows: Sequence[Row], context: ContextGroup, device: torch.device) -> MicroBatch:
    """This rank's equal share of the packed rows. What that leaves over is padding, in a document of its own.

    The targets are shifted before the cut, so a share's last token predicts the next share's first.
    """
    whole = collate(rows, packed=True, device=torch.device("cpu"))
    tokens = sum(whole.document_lengths)
    padding, size = -tokens % context.size, -(-tokens // context.size)
    first = context.rank * size
    learned = slice(*np.searchsorted(whole.predictor_N.numpy(), [first, first + size]).tolist())
    lengths = (*whole.document_lengths, padding) if padding else whole.document_lengths
    own = {name: tensor.numpy()[learned] for name, tensor in vars(whole).items() if name.endswith("_N")}
    own |= {"predictor_N": own["predictor_N"] - first, "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32)}
    for name, filler in [("input_ids_BL", 0), ("position_ids_BL", 0), ("row_BL", whole.rows)]:
        own[name] = np.append(getattr(whole, name).numpy(), np.full(padding, filler))[None, first : first + size]
    tensors: dict[str, Any] = {name: send(values, device) for name, values in own.items()}
    elsewhere = (learned.start, len(whole.target_N) - learned.stop)
    return replace(whole, **tensors, document_lengths=lengths, context=context, learned_elsewhere=elsewhere)


def send(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
