"""The tokens that a document has in common with the one before it, such as a pair's or a group's prompt.

A causal model gives them the same hidden states in both, so its layers compute them once.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from distrain.data.images.files import ImageFile
from distrain.data.row import Row

_LEAST_SHARE = 1 / 16  # of a micro-batch's tokens. Below it, attention's copies would cost more memory than is saved


@dataclass(frozen=True)
class SharedPrefixes:
    """The way from a packed micro-batch's tokens to the distinct ones among them (`_U`), and back."""

    token_U: torch.Tensor
    distinct_T: torch.Tensor

    def once(self, values: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return values.index_select(dim, self.token_U)

    def repeated(self, values: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return values.index_select(dim, self.distinct_T)


def find_shared_prefixes(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray] | None:
    """The fields of `SharedPrefixes`, or None if too few tokens are shared."""
    ids_T, starts = np.concatenate([row.input_ids for row in rows], dtype=np.int64), []
    files: dict[ImageFile, int] = {}
    for row, offset in zip(rows, itertools.accumulate(map(len, rows), initial=0), strict=False):
        starts += (row.starts + offset).tolist()
        for image in row.images:  # other images have the same tokens
            ids_T[offset + image.start] = -1 - files.setdefault(image.file, len(files))
    original_T = np.arange(len(ids_T))
    for (before, start), (_, end) in itertools.pairwise(itertools.pairwise([*starts, len(ids_T)])):
        common = _common_length(ids_T[before:start], ids_T[start:end])
        original_T[start : start + common] = original_T[before : before + common]
    token_U, distinct_T = np.unique(original_T, return_inverse=True)
    return (token_U, distinct_T) if len(token_U) <= (1 - _LEAST_SHARE) * len(ids_T) else None


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))
