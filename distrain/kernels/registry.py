"""The list of kernels: where each is available, how it is checked, and how it is applied."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from distrain.kernels import allocator, attention, onednn
from distrain.kernels.base import Kernel, KernelConfig, Packing, Unsupported, reason_of
from distrain.kernels.checks import device_checks, model_checks, packing_checks, recurrent_checks
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.experts import GROUPED, LOOPED
from distrain.kernels.tiling import tokenwise_classes
from distrain.modules.layers import linear_layers
from distrain.modules.moe import is_fused, moe_blocks

_HOPPER, _BLACKWELL = 9, 10  # major compute capabilities
_ANY_KERNEL = "any kernel"

SORTED_EXPERTS = Kernel(
    name="sorting tokens by expert",
    part="experts",
    label="grouped, a matmul per expert",
    is_available=lambda trial, _: any(is_fused(block.experts) for block in moe_blocks(trial.model)),
    check=model_checks.check_logits,
    apply=lambda forward, _: forward.use_experts(LOOPED),
)
TOWER_APART = Kernel(
    name="running the tower on a few images at a time (it gets a micro-batch's, padded to one size)",
    part="images",
    label="each image once, unpadded",
    is_available=lambda trial, _: trial.images and not trial.is_own_code,
    check=lambda trial, kernels: trial.images.check_one_row(kernels),
    apply=lambda forward, _: forward.images.run_tower_apart(),
)
PACKING = Kernel(
    name="sequence packing (rows are kept apart on the slower, padded path)",
    part="batches",
    label="flat",
    is_available=lambda trial, _: not trial.is_own_code,
    setting=packing_checks.find_packing,
    check=packing_checks.check_packing,
    apply=lambda forward, packing: forward.use_packing(packing or Packing()),
)
CHUNKED_HEAD = Kernel(
    name="the chunked head (linear cross-entropy)",
    part="head",
    label="chunked, learned tokens only",
    is_available=lambda trial, _: not trial.is_own_code,
    setting=model_checks.find_logit_transform,
    check=model_checks.check_head,
    apply=lambda forward, transform: forward.use_chunked_head(transform),
)
SHARED_PREFIXES = Kernel(
    name="shared prefixes (a prompt is computed for each of its answers)",
    part="prefixes",
    label="computed once",
    # Only pairs and samples: they train without dropout, whose masks two documents must not share.
    is_available=lambda trial, chosen: (
        (trial.has_pairs or trial.has_groups) and chosen.packed and not chosen.needs_whole_documents
    ),
    setting=lambda trial, _: trial.has_groups,  # whether the batch loader keeps neighbouring rows together
    check=packing_checks.check_shared_prefixes,
    apply=lambda *_: None,  # micro-batches bring them
)
VARLEN_ATTENTION = Kernel(
    name="variable-length flash attention",
    part="attention",
    label="variable-length flash kernel",
    is_available=lambda trial, chosen: _is_half_on_a_gpu(trial) and _plain_attention_calls(chosen),
    setting=device_checks.find_too_wide,
    check=lambda *_: None,  # finding its setting has checked each kind of layer
    limit=lambda too_wide: "; ".join(f"in layers with heads {n} wide, {why}" for n, why in (too_wide or {}).items()),
    apply=lambda forward, too_wide: forward.use_varlen_attention(too_wide or ()),
)
GROUPED_QUERY_ATTENTION = Kernel(
    name="grouped-query attention in the kernel (keys and values are repeated)",
    part="attention",
    switch="gqa",
    is_available=lambda _, chosen: _has_varlen(chosen) and any(c.is_grouped for c in _plain_attention_calls(chosen)),
    check=device_checks.check_attention,
    apply=lambda forward, _: forward.use_grouped_query_attention(),
)
FLASH_ATTENTION_3 = Kernel(
    name="FlashAttention-3",
    part="attention",
    switch="fa3",
    label="variable-length FlashAttention-3",
    is_available=lambda trial, chosen: (
        _has_varlen(chosen) and trial.gpu_generation == _HOPPER and find_spec("flash_attn_interface")
    ),
    check=device_checks.check_flash_implementation,
    apply=lambda *_: attention.use_flash_implementation("FA3"),
)
FLASH_ATTENTION_4 = Kernel(
    name="FlashAttention-4",
    part="attention",
    switch="fa4",
    label="variable-length FlashAttention-4",
    is_available=lambda trial, chosen: (
        _has_stock_flash(chosen)
        and trial.gpu_generation in (_HOPPER, _BLACKWELL)
        and all(map(find_spec, ("flash_attn", "cutlass")))  # FlashAttention-2 has the first too
    ),
    setting=device_checks.find_flash_attention_4,
    check=device_checks.check_attention,
    apply=lambda forward, kernel: forward.use_flash_attention_4(kernel),
)
CUDNN_ATTENTION = Kernel(
    name="cuDNN attention",
    part="attention",
    switch="cudnn",
    label="cuDNN for equal lengths, else the variable-length flash kernel",
    # For one length only, as cuDNN builds a graph for each shape.
    is_available=lambda trial, chosen: (
        _has_stock_flash(chosen)
        and trial.gpu_generation >= _HOPPER
        and trial.row_length
        and not all(call.has_sinks for call in _plain_attention_calls(chosen))
    ),
    setting=lambda trial, _: {trial.row_length, len(trial.equal_rows[0])},
    check=device_checks.check_attention,
    apply=lambda forward, lengths: forward.use_cudnn_attention(lengths),
)
SOFTCAP_ATTENTION = Kernel(
    name="flash attention with soft-capping",
    part="attention",
    switch="softcap",
    label="variable-length flash kernel with soft-capping",
    is_available=lambda trial, chosen: (
        _is_half_on_a_gpu(trial) and any(c.softcap for c in chosen.packing.attention_calls)
    ),
    setting=device_checks.find_softcap_kernel,
    check=device_checks.check_attention,
    apply=lambda forward, kernel: forward.use_softcap_kernel(kernel),
)
RECURRENT_KERNELS = Kernel(
    name="variable-length kernels for the recurrent layers",
    part="recurrent",
    label="variable-length kernels",
    is_available=lambda trial, chosen: trial.gpu_generation and recurrent_checks.recurrent_packages(trial, chosen),
    setting=recurrent_checks.recurrent_packages,
    check=recurrent_checks.check_recurrent_kernels,
    apply=lambda forward, classes: forward.use_recurrent_kernels(classes),
)
GROUPED_MM = Kernel(
    name="grouped_mm",
    part="experts",
    switch="grouped_mm",
    label="grouped kernel",
    is_available=lambda trial, chosen: trial.gpu_generation and trial.dtype == torch.bfloat16 and chosen.has("experts"),
    check=device_checks.check_experts,
    apply=lambda forward, _: forward.use_experts(GROUPED),
)
ONEDNN = Kernel(
    name="oneDNN's matmuls",
    part="matmuls",
    label="oneDNN",
    is_available=lambda trial, _: (
        (trial.device.type, trial.dtype) == ("cpu", torch.float32)
        and not trial.is_own_code
        and onednn.is_faster_in_fp32()
        and any(map(onednn.suits, linear_layers(trial.model).values()))
    ),
    check=lambda *_: onednn.check(),
    apply=lambda forward, _: forward.use_onednn(),
)
EXPANDABLE_SEGMENTS = Kernel(
    name="expandable segments",
    part="allocator",
    label="expandable segments",
    is_available=lambda trial, _: trial.gpu_generation and allocator.is_left_to_us(),
    check=lambda trial, _: allocator.check_expandable_segments(trial.device),
    apply=lambda *_: allocator.set_expandable_segments(True),
)
WORKING_WEIGHTS = Kernel(
    name="working weights that are cast once a step",
    part="weights",
    label="cast once a step",
    is_available=lambda trial, _: (
        trial.wants_working_weights and trial.dtype != torch.float32 and not trial.is_own_code
    ),
    check=device_checks.check_layers,
    apply=lambda forward, _: forward.use_working_weights(),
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
KERNELS = (
    *(SORTED_EXPERTS, TOWER_APART, PACKING, CHUNKED_HEAD, SHARED_PREFIXES),
    *(VARLEN_ATTENTION, GROUPED_QUERY_ATTENTION, FLASH_ATTENTION_3, FLASH_ATTENTION_4, CUDNN_ATTENTION),
    *(SOFTCAP_ATTENTION, RECURRENT_KERNELS, GROUPED_MM, ONEDNN, EXPANDABLE_SEGMENTS, WORKING_WEIGHTS, COMPILATION),
)


def _is_half_on_a_gpu(trial: KernelTrial) -> bool:
    return bool(trial.gpu_generation) and trial.dtype != torch.float32


def _plain_attention_calls(chosen: KernelConfig) -> list[attention.AttentionCall]:
    return [call for call in chosen.packing.attention_calls if not call.softcap]


def _has_varlen(chosen: KernelConfig) -> bool:
    return VARLEN_ATTENTION in chosen.enabled


def _has_stock_flash(chosen: KernelConfig) -> bool:
    return _has_varlen(chosen) and not {FLASH_ATTENTION_3, FLASH_ATTENTION_4} & chosen.enabled.keys()


def select_kernels(trial: KernelTrial) -> KernelConfig:
    """Every kernel that is available here, is not turned off, and passes its check."""
    chosen = KernelConfig(has_images=bool(trial.images))
    recurrent_checks.refuse_failing_packages(trial)
    if failure := _failure(lambda: trial.stock_logits):
        return chosen.without(_ANY_KERNEL, failure)
    chosen = add_kernels(trial, chosen)
    if trial.is_own_code:  # it may do anything on any input, which no check can rule out
        return chosen.without("sequence packing and the chunked head", "the model runs its own code or its own loss")
    tileable = tokenwise_classes(trial.model, lambda: trial.run(trial.rows[:1], KernelConfig()))  # in fp32: no kernels
    chosen = replace(chosen, tileable=tileable)
    if not chosen.packed and (failure := _failure(lambda: model_checks.check_padding(trial, chosen))):
        return replace(chosen.without("several rows in one micro-batch", failure), one_row_per_micro_batch=True)
    if (short := model_checks.short_rope_range(trial)) is not None:
        name, reason = f"several rows in a micro-batch of over {short:,} tokens", "LongRoPE goes by the longest row"
        return replace(chosen.without(name, reason), one_row_per_micro_batch=True, several_rows_up_to=max(short, 1))
    return chosen


def add_kernels(trial: KernelTrial, chosen: KernelConfig) -> KernelConfig:
    """Checks the available kernels that `chosen` has neither enabled nor refused."""
    for kernel in () if _ANY_KERNEL in chosen.refused else KERNELS:
        if kernel not in chosen.enabled and kernel.name not in chosen.refused and kernel.is_available(trial, chosen):
            try:
                if kernel.is_among(trial.turned_off):
                    raise Unsupported("layout.kernels turns it off")
                with_it = chosen.with_kernel(kernel, kernel.setting(trial, chosen))
                kernel.check(trial, with_it)
                chosen = with_it
            except Exception as error:
                chosen = chosen.without(kernel.name, reason_of(error))
    return chosen


def _failure(check: Callable[..., object]) -> str | None:
    try:
        check()
    except Exception as error:
        return reason_of(error)
    return None
