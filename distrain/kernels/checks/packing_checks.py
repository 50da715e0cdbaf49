"""Finds out what sequence packing needs of an architecture, and checks that its rows then stay apart.

No architecture is named here. The first of three rows is all NaN, which shows even the faintest leak into the others.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from distrain.data.micro_batch import collate
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig, Packing, PerDocumentReason, Unsupported
from distrain.kernels.checks.same_logits import require_same_logits
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.forward import ModelForward
from distrain.modules.layers import decoder_layers
from distrain.modules.moe import moe_blocks


def find_packing(trial: KernelTrial, kernels: KernelConfig) -> Packing:
    """Runs packed rows again and again, each time up to the first module that fails on them."""
    reasons: dict[str, PerDocumentReason] = {}
    while True:
        forward = trial.forward(kernels)
        forward.use_packing(Packing(reasons))
        forward.attention_calls = calls = set[Any]()
        watcher = _Watcher(trial, reasons)
        try:
            with watcher.hooks(), watcher:
                _logits_after_nan(trial, forward)
        except Exception:
            if not watcher.blames_a_module():
                raise
        else:
            return Packing(reasons, frozenset(calls))


def check_packing(trial: KernelTrial, kernels: KernelConfig) -> None:
    logits = _logits_after_nan(trial, trial.forward(kernels))
    if logits.isnan().any():
        raise Unsupported("its layers carry state from one row into the next")
    trial.require_stock_logits(logits, rows=len(trial.rows))
    if trial.images:
        trial.images.check_rows(kernels)


def check_shared_prefixes(trial: KernelTrial, kernels: KernelConfig) -> None:
    first, other = (row.input_ids for row in trial.rows[::-1])
    second = np.concatenate([first[: len(first) // 2], other])[: trial.max_length]
    stock = [trial.stock_logits[1], trial.logits([Row(second, second)], KernelConfig())]
    both = np.concatenate([first, second])
    require_same_logits(trial.logits([Row(both, both, np.array([0, len(first)]))], kernels), stock)
    if trial.images:
        trial.images.check_pair(kernels)


def _rows(trial: KernelTrial) -> list[Any]:
    """The second is one token shorter than the first, so a module that runs per document sees padding."""
    return [*trial.rows_of([min(len(trial.rows[0]) + 1, trial.max_length)]), *trial.rows]


@torch.no_grad()
def _logits_after_nan(trial: KernelTrial, forward: ModelForward) -> torch.Tensor:
    rows = _rows(trial)
    poisoned = torch.arange(len(rows[0]), device=trial.device)
    embedding = trial.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, __, embedded: embedded.index_fill(1, poisoned, torch.nan)):
        return forward(collate(rows, packed=True, device=trial.device)).logits[0, len(poisoned) :].float()


class _Watcher(TorchFunctionMode):
    """Ends a forward pass at the first part of a layer that needs to run per document, and adds it to `reasons`."""

    def __init__(self, trial: KernelTrial, reasons: dict[str, PerDocumentReason]) -> None:
        super().__init__()
        rows, self.reasons = _rows(trial), reasons
        self.poisoned, self.tokens = len(rows[0]), sum(map(len, rows))
        experts = {module for block in moe_blocks(trial.model) for module in (block.router, block.experts)}
        parts = (part for layer in decoder_layers(trial.model).values() for part in _parts(layer))
        self.parts = [part for part in parts if experts.isdisjoint(part.modules())]  # a router must run once a pass
        self.running: str | None = None
        self.is_found = False

    def hooks(self) -> ExitStack:
        hooks = ExitStack()
        for part in self.parts:
            hooks.enter_context(part.register_forward_pre_hook(self._before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(self._after))
        return hooks

    def blames_a_module(self) -> bool:
        """After an error. A module that fails on packed rows gets the stock attention, and tensors for its masks."""
        if not self.is_found and self.running and self.reasons.get(self.running) != "own attention":
            self.reasons[self.running], self.is_found = "own attention", True
        return self.is_found

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tree_leaves((args, kwargs))
        self.running = None if any(map(self._is_tainted, inputs)) else type(module).__name__

    def _after(self, _: nn.Module, __: Any, output: Any) -> None:
        if any(map(self._is_tainted, tree_leaves(output))):
            self._blame("state")
        self.running = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == self.tokens:  # its effect may begin thousands of tokens in
            self._blame("positions")
        return result

    def _blame(self, reason: PerDocumentReason) -> None:
        if self.running and self.running not in self.reasons:
            self.reasons[self.running], self.is_found = reason, True
            raise Unsupported(reason)

    def _is_tainted(self, value: Any) -> bool:
        is_by_token = isinstance(value, torch.Tensor) and value.shape[:2] == (1, self.tokens)
        return is_by_token and bool(value[0, self.poisoned :].isnan().any())


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
