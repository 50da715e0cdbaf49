"""Finds out what sequence packing needs of an architecture, and checks that its rows then stay apart.

No architecture is named here. The first of three rows is all NaN, which shows even the faintest leak into the others.
"""

import functools
import importlib.util
import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from distrain.data.micro_batch import collate
from distrain.kernels.base import KernelConfig, Packing, PerDocumentReason, Unsupported
from distrain.kernels.device_checks import check_layers
from distrain.kernels.forward import ModelForward
from distrain.kernels.packed_sequences import PackedSequences
from distrain.kernels.trial import KernelTrial
from distrain.modules.layers import decoder_layers
from distrain.modules.moe import moe_blocks

# What transformers takes the kernels of recurrent layers from: the import's name, and pip's.
_PACKAGES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}
_ROUNDING_LEAK = 1e-3  # Mamba's kernels reset their state by terms that cancel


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
        self.has_mask = self.is_found = False

    def hooks(self) -> ExitStack:
        hooks = ExitStack()
        for part in self.parts:
            hooks.enter_context(part.register_forward_pre_hook(self._before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(self._after))
        return hooks

    def blames_a_module(self) -> bool:
        """After an error. A module that fails on a `PackedSequences` gets a tensor for its mask."""
        if not self.is_found and self.running and self.has_mask and self.reasons.get(self.running) != "own attention":
            self.reasons[self.running], self.is_found = "own attention", True
        return self.is_found

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tree_leaves((args, kwargs))
        self.running = None if any(map(self._is_tainted, inputs)) else type(module).__name__
        self.has_mask = any(isinstance(value, PackedSequences) for value in inputs)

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


def recurrent_packages(trial: KernelTrial, kernels: KernelConfig) -> dict[str, list[str]]:
    """For each class of recurrent module whose code can use a package's kernels, those packages."""
    reasons = kernels.packing.per_document
    modules = {type(m).__name__: m for m in trial.model.modules() if reasons.get(type(m).__name__) == "state"}
    found = {}
    for name, module in modules.items():
        stock = next(cls for cls in type(module).__mro__[::-1] if cls.__name__ == name)
        source = inspect.getsource(importlib.import_module(stock.__module__))
        found[name] = [package for package in _PACKAGES if re.search(rf'"{package}"|from {package}\b', source)]
    return {name: packages for name, packages in found.items() if packages}


def check_recurrent_kernels(trial: KernelTrial, kernels: KernelConfig) -> None:
    wanted = {package for packages in kernels.setting("recurrent").values() for package in packages}
    if missing := [_PACKAGES[package] for package in sorted(wanted) if not importlib.util.find_spec(package)]:
        raise Unsupported(f"pip install {' '.join(missing)}")
    check_layers(trial, kernels)
    modules = [module for module in trial.model.modules() if type(module).__name__ in kernels.setting("recurrent")]
    for module in {type(module): module for module in modules}.values():
        hook = functools.partial(_require_a_reset, len(trial.rows[0]))
        with module.register_forward_hook(hook, with_kwargs=True), trial.autocast():
            trial.run(trial.rows, kernels)


@torch.enable_grad()
def _require_a_reset(start: int, module: nn.Module, args: Any, kwargs: dict[str, Any], _: Any) -> None:
    """A row's first token must not depend on the row before. A state that fades fast would pass for rounding."""
    kwargs = dict(kwargs)
    hidden_BLD = (args[0] if args else kwargs.pop("hidden_states")).detach().requires_grad_()
    first_D = tree_leaves(module.forward(hidden_BLD, *args[1:], **kwargs))[0][0, start]
    (gradient_BLD,) = torch.autograd.grad(first_D.float().square().sum(), hidden_BLD)
    if not gradient_BLD[0, :start].norm() <= _ROUNDING_LEAK * gradient_BLD[0, start].norm():
        raise Unsupported("they carry state from one row into the next")
