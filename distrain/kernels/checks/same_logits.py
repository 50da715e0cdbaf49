"""Whether a model with kernels gives the stock model's results for each token, in fp32."""

from collections.abc import Sequence

import numpy as np
import torch

from distrain.kernels.base import Unsupported

_TOLERANCE = 1e-3  # of a token's logits in fp32, relative to their norm
_AGREEING_SHARE = 0.8  # not all tokens: rounding can tip a token's choice between two experts


def require_same_logits(found: torch.Tensor, by_document: Sequence[torch.Tensor]) -> None:
    """`by_document` is the stock model's, of each document alone."""
    expected = torch.cat(list(by_document))
    if found.shape != expected.shape:
        raise Unsupported("the results differ in shape from the stock model's")
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    # A leak through token ids, as by n-gram embeddings, would show in few tokens, but in each document's first.
    firsts = errors[np.cumsum([0, *map(len, by_document[:-1])]).tolist()].min() if len(by_document) > 1 else 0
    if not errors.quantile(_AGREEING_SHARE) <= _TOLERANCE or firsts > _TOLERANCE:
        raise Unsupported("the results differ from the stock model's")
