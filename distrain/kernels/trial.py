"""Finds the fast paths that give the stock model's results, by trying each on a stand-in in fp32.

No architecture is named here. What differs from the stock model, or fails, takes the plain path, with a note.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from distrain.data.micro_batch import collate
from distrain.data.row import Row
from distrain.kernels import experts, linear_cross_entropy
from distrain.kernels.attention import Unsupported
from distrain.kernels.base import KernelConfig, call, configure
from distrain.modules.moe import is_fused, moe_blocks

_TOLERANCE = 1e-3


class Probe:
    def __init__(self, dummy_model: Any, max_length: int, device: torch.device) -> None:
        self.model, self.max_length, self.device = dummy_model, max_length, device
        self.attention_calls: set[tuple[Any, ...]] = set()
        self.paths = KernelConfig()
        vocabulary = dummy_model.get_input_embeddings().weight.shape[0]
        ids = np.random.default_rng(0).integers(min(8, vocabulary - 1), vocabulary, size=18)
        self.rows = [Row(part[:max_length], part[:max_length]) for part in (ids[:7], ids[7:])]

    @torch.no_grad()
    def find_paths(self, own_code: bool) -> KernelConfig:
        """`own_code` may do anything on any input, which no trial can rule out, so only its experts are replaced."""
        if not self.passes("every fast path", self._run_stock):
            return self.paths
        if any(is_fused(block.experts) for block in moe_blocks(self.model)):
            self.passes("grouped expert products", self._try_experts)
        if own_code:
            self.paths.notes.append(
                "the model is not one of transformers' own: plain path, padded rows and its own head"
            )
            return self.paths
        if not self.passes("flat batches (rows are kept apart on the plain, padded path)", self._try_flat):
            self.paths.one_row_a_pass = not self.passes("several rows in one pass", self._try_padded)
        self.passes("the chunked head", self._try_head)
        if _has_length_dependent_rope(self.model.config.get_text_config(), self.max_length):
            self.paths.one_row_a_pass = True
            self.paths.notes.append("LongRoPE picks its frequencies by a pass's longest row, so a pass holds one row")
        return self.paths

    def passes(self, what: str, trial: Callable[[], None]) -> bool:
        try:
            trial()
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            self.paths.notes.append(f"running without {what}: {reason.splitlines()[0][:200]}")
            return False
        return True

    def _logits(self, rows: Sequence[Row], paths: KernelConfig) -> torch.Tensor:
        configure(self.model, paths)
        batch = collate(rows, flat=paths.flat, device=self.device)
        return call(self.model, batch, paths, self.max_length, self.attention_calls).logits[batch.mask_BL].float()

    def _run_stock(self) -> None:
        self.stock = [self._logits([row], KernelConfig()) for row in self.rows]
        if not all(logits.isfinite().all() for logits in self.stock):
            raise Unsupported("the stock model gives no finite result on the trial's random weights")

    def _try_experts(self) -> None:
        _require_close(self._logits(self.rows[:1], KernelConfig(experts=experts.LOOPED)), self.stock[0])
        self.paths.experts = experts.LOOPED

    def _try_padded(self) -> None:
        _require_close(self._logits(self.rows, self.paths), torch.cat(self.stock))

    def _try_flat(self) -> None:
        """The first of three rows is all NaN, which shows even the faintest leak into the other two."""
        poisoned = len(self.rows[0])

        def poison(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            return embedded.index_fill(1, torch.arange(poisoned, device=self.device), torch.nan)

        with self.model.get_input_embeddings().register_forward_hook(poison):
            logits = self._logits([self.rows[0], *self.rows], replace(self.paths, flat=True))[poisoned:]
        if logits.isnan().any():
            raise Unsupported("its layers carry state from one row into the next")
        _require_close(logits, torch.cat(self.stock))
        self.paths.flat = True

    def _try_head(self) -> None:
        layer = self.model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise Unsupported("its head is not a plain linear layer")
        transform = self._find_shaping(layer)
        batch = collate(self.rows[:1], flat=self.paths.flat, device=self.device)
        with linear_cross_entropy.intercepted(layer) as taken:
            call(self.model, batch, self.paths, self.max_length)
        (hidden_BLD,) = taken
        _require_close(transform.apply(layer(hidden_BLD))[0], self.stock[0])
        self.paths.head = transform

    def _find_shaping(self, layer: nn.Module) -> linear_cross_entropy.LogitTransform:
        """Puts known logits in place of the head's, and sees what the model makes of them."""
        known = torch.tensor([2.0**-10, 2.0**24, -40.0, -3.0, 0.5, 7.0, 90.0], device=self.device)

        def replace_logits(_: Any, __: Any, logits: torch.Tensor) -> torch.Tensor:
            return known[torch.arange(logits.shape[-1], device=self.device) % len(known)].expand_as(logits).clone()

        with layer.register_forward_hook(replace_logits):
            seen = self._logits(self.rows[:1], self.paths)[0, : len(known)]
        scale, far = (seen[0] / known[0]).item(), seen[1].item()
        transform = linear_cross_entropy.LogitTransform(
            1.0 if abs(scale - 1) < 1e-6 else scale, far if far < scale * 2.0**23 else None
        )
        if not torch.allclose(transform.apply(known), seen, rtol=1e-4):
            raise Unsupported("it does more to its logits than to scale and soft-cap them")
        return transform


def _require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Most tokens must agree, not all: rounding can tip one token's choice between two experts."""
    if found.shape != expected.shape:
        raise Unsupported("the results differ in shape from the stock model's")
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not errors.quantile(0.8) <= _TOLERANCE:
        raise Unsupported("the results differ from the stock model's")


def _has_length_dependent_rope(config: Any, max_length: int) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and max_length > rope.get("original_max_position_embeddings", 0)
