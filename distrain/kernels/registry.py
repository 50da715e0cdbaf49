"""The list of kernels: where each is available, how it is checked, and how it is applied."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from distrain.kernels import device_checks, model_checks
from distrain.kernels.base import Kernel, KernelConfig, Unsupported
from distrain.kernels.experts import GROUPED, LOOPED
from distrain.kernels.linear_cross_entropy import LogitTransform
from distrain.kernels.trial import KernelTrial
from distrain.modules.moe import is_fused, moe_blocks

SORTED_EXPERTS: Kernel = Kernel(
    name="sorting tokens by expert",
    part="experts",
    label="grouped, a matmul per expert",
    is_available=lambda trial, _: any(is_fused(block.experts) for block in moe_blocks(trial.model)),
    check=lambda trial, chosen: model_checks.check_logits(trial, chosen.with_kernel(SORTED_EXPERTS)),
    apply=lambda forward, _: forward.use_experts(LOOPED),
)
PACKING: Kernel = Kernel(
    name="sequence packing (rows are kept apart on the slower, padded path)",
    part="batches",
    label="flat",
    is_available=lambda trial, _: not trial.is_own_code,
    check=lambda trial, chosen: model_checks.check_packing(trial, chosen.with_kernel(PACKING)),
    apply=lambda forward, _: forward.use_packing(),
)
CHUNKED_HEAD = Kernel(
    name="the chunked head (linear cross-entropy)",
    part="head",
    label="chunked, learned tokens only",
    is_available=lambda trial, _: not trial.is_own_code,
    check=model_checks.check_head,
    apply=lambda forward, transform: forward.use_chunked_head(transform),
)
VARLEN_ATTENTION = Kernel(
    name="variable-length flash attention",
    part="attention",
    label="variable-length flash kernel",
    is_available=lambda trial, chosen: trial.device.type == "cuda" and trial.dtype != torch.float32 and chosen.packed,
    check=device_checks.check_attention,
    apply=lambda forward, _: forward.use_varlen_attention(),
)
GROUPED_MM = Kernel(
    name="grouped_mm",
    part="experts",
    label="grouped kernel",
    is_available=lambda trial, chosen: (
        trial.device.type == "cuda" and trial.dtype == torch.bfloat16 and chosen.has("experts")
    ),
    check=device_checks.check_experts,
    apply=lambda forward, _: forward.use_experts(GROUPED),
)
COMPILATION = Kernel(
    name="compilation",
    part="compile",
    label="torch.compile",
    is_available=lambda trial, _: trial.wants_compilation,
    check=device_checks.check_compilation,
    apply=lambda forward, _: forward.use_compilation(),
)

# Checked and applied in this order, so a kernel may build on those before it.
KERNELS = (SORTED_EXPERTS, PACKING, CHUNKED_HEAD, VARLEN_ATTENTION, GROUPED_MM, COMPILATION)


def select_kernels(trial: KernelTrial) -> KernelConfig:
    """Every kernel that is available here and passes its check."""
    chosen = KernelConfig()
    if failure := _failure(lambda: trial.stock_logits):
        return chosen.without("any kernel", failure)
    chosen = add_kernels(trial, chosen)
    if trial.is_own_code:  # it may do anything on any input, which no check can rule out
        return chosen.without("sequence packing and the chunked head", "the model runs its own code or its own loss")
    for check in [model_checks.check_rope, *([] if chosen.packed else [model_checks.check_padding])]:
        if failure := _failure(lambda check=check: check(trial, chosen)):
            return replace(chosen.without("several rows in one micro-batch", failure), one_row_per_micro_batch=True)
    return chosen


def add_kernels(trial: KernelTrial, chosen: KernelConfig) -> KernelConfig:
    """Checks the available kernels that `chosen` has neither enabled nor refused."""
    for kernel in KERNELS:
        if kernel not in chosen.enabled and kernel.name not in chosen.refused and kernel.is_available(trial, chosen):
            try:
                chosen = chosen.with_kernel(kernel, kernel.check(trial, chosen))
            except Exception as error:
                chosen = chosen.without(kernel.name, _reason(error))
    return chosen


def usual_kernels(*, is_own_code: bool, has_fused_experts: bool) -> KernelConfig:
    """What most architectures get, for a plan that cannot afford to check."""
    experts: dict[Kernel, Any] = {SORTED_EXPERTS: None} if has_fused_experts else {}
    return KernelConfig(experts if is_own_code else experts | {PACKING: None, CHUNKED_HEAD: LogitTransform()})


def _failure(check: Callable[..., object]) -> str | None:
    try:
        check()
    except Exception as error:
        return _reason(error)
    return None


def _reason(error: Exception) -> str:
    reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
    return reason.splitlines()[0][:200]
