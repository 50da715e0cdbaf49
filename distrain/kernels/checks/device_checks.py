"""Checks the GPU's kernels and the compiler against the portable code, forward and backward, at the model's shapes.

Each takes the kernels chosen so far, with the one to check as the last.
"""

import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from distrain.data.micro_batch import collate
from distrain.data.row import Row
from distrain.kernels import attention, experts, linear_cross_entropy
from distrain.kernels.base import KernelConfig, Unsupported, reason_of
from distrain.kernels.checks.comparison import Comparison, noise
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.compilation import compiled
from distrain.kernels.forward import ModelForward, cast_residual_stream
from distrain.kernels.packed_sequences import PackedSequences
from distrain.modules.layers import decoder_layers
from distrain.modules.moe import expert_matrices, experts_chosen, is_fused, moe_blocks
from distrain.modules.router import RouterRecorder

_UNEQUAL_LENGTHS = (150, 1, 41)
_LONGEST_WINDOW = 32  # so that it cuts some of those rows
_FELT_SOFTCAP = 2.0  # a model's own would hardly move random scores


def find_too_wide(trial: KernelTrial, kernels: KernelConfig) -> dict[int, str]:
    """The head widths at which the variable-length kernel fails its check, and why. Those layers do without it."""
    forward, failures = trial.forward(kernels), {}
    forward.use_varlen_attention(())
    calls = [call for call in kernels.packing.attention_calls if not call.softcap]
    for call in calls:
        try:
            _check_call(trial, forward, call)
        except Exception as error:
            failures[call.width] = reason_of(error)
    if failures.keys() == {call.width for call in calls}:
        raise Unsupported(failures[min(failures)])
    return failures


def check_attention(trial: KernelTrial, kernels: KernelConfig) -> None:
    try:
        forward = trial.forward(kernels)
        for call in kernels.packing.attention_calls:
            _check_call(trial, forward, call)
    finally:
        attention.use_flash_implementation(None)


def _check_call(trial: KernelTrial, forward: ModelForward, call: attention.AttentionCall) -> None:
    rows = trial.equal_rows if forward.dense_lengths else trial.rows_of(_UNEQUAL_LENGTHS)
    sequences = forward.sequences(collate(rows, packed=True, device=trial.device))
    sequences = replace(sequences, window=call.window and min(call.window, _LONGEST_WINDOW))
    shapes = [(sum(sequences.lengths), *shape) for shape in call.shapes] + [call.shapes[0][:1]] * call.has_sinks
    inputs = [noise(shape, trial.dtype, trial.device, seed=3 + index) for index, shape in enumerate(shapes)]
    options: dict[str, Any] = {"scale": call.shapes[0][-1] ** -0.5, "softcap": call.softcap and _FELT_SOFTCAP}

    def in_fp32(*inputs: Any) -> torch.Tensor:
        """In half precision, SDPA might call the very kernel that is being checked."""
        portable = replace(sequences, use_kernel=False, softcap_kernel=None)
        return attention.attend(*(tensor.float() for tensor in inputs), sequences=portable, **options)

    fast = functools.partial(attention.attend, sequences=sequences, **options)
    Comparison(trial.dtype).require_same(fast, in_fp32, inputs)


def check_flash_implementation(trial: KernelTrial, kernels: KernelConfig) -> None:
    """It also replaces the kernel behind SDPA, which a model with attention dropout trains with."""
    forward = trial.forward(kernels.without_last())
    forward.attention_calls = calls = set[attention.AttentionCall]()
    trial.model.train()
    try:
        with trial.autocast(), torch.no_grad():
            forward(collate(trial.rows, packed=True, device=trial.device))
    finally:
        trial.model.eval()
    if any(call.dropout for call in calls):
        raise Unsupported("it has no attention dropout")
    check_attention(trial, kernels)


def find_softcap_kernel(*_: Any) -> Any:
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    except (ModuleNotFoundError, AttributeError):
        raise Unsupported("pip install flash-attn") from None


def find_flash_attention_4(*_: Any) -> Any:
    return importlib.import_module("flash_attn.cute").flash_attn_varlen_func


def check_experts(trial: KernelTrial, kernels: KernelConfig) -> None:
    fused = [block.experts for block in moe_blocks(trial.model) if is_fused(block.experts)]
    ends_E = torch.tensor([5, 5, 70, 70], dtype=torch.int32, device=trial.device)  # two experts are idle
    for shape, is_transposed in {(getattr(e, m).shape[1:], e.is_transposed) for e in fused for m in expert_matrices(e)}:  # type: ignore[union-attr]
        weight = noise((4, *shape), trial.dtype, trial.device).requires_grad_()
        with torch.enable_grad():
            weight_EDF = weight if is_transposed else weight.mT
        Comparison(trial.dtype, [weight_EDF]).require_same(
            functools.partial(experts.grouped_matmul, weight_EDF=weight_EDF, ends_E=ends_E),
            functools.partial(experts.looped_matmul, weight_EDF=weight_EDF, ends_E=ends_E),
            [noise((70, weight_EDF.shape[1]), trial.dtype, trial.device)],
        )
    check_layers(trial, kernels)


def check_compilation(trial: KernelTrial, kernels: KernelConfig) -> None:
    try:
        check_layers(trial, kernels)
        _check_compiled_head(trial, kernels)
    finally:
        torch.compiler.reset()


def _check_compiled_head(trial: KernelTrial, kernels: KernelConfig) -> None:
    if transform := kernels.setting("head"):
        logits_CV, target_C = noise((9, 512), trial.dtype, trial.device), torch.arange(9, device=trial.device)
        rest = (target_C, transform, torch.ones((), device=trial.device))
        portable = linear_cross_entropy.loss_and_gradient
        results = (function(logits_CV.clone(), *rest) for function in (compiled(portable), portable))
        for found, expected in zip(*results, strict=True):
            Comparison(trial.dtype).require_close(found, expected)


def check_layers(trial: KernelTrial, kernels: KernelConfig) -> None:
    """One layer of each kind as it will train: with its adapters, its quantization and its weights' gradients."""
    before = kernels.without_last()
    for rows in [trial.rows, *([trial.equal_rows] if trial.forward(before).dense_lengths else [])]:
        for name, args, kwargs in _one_call_of_each_kind_of_layer(trial, rows, before):
            _check_layer(trial, kernels, name, args, kwargs)


def _check_layer(trial: KernelTrial, kernels: KernelConfig, name: str, args: Any, kwargs: Any) -> None:
    model = trial.model_with_layer(name)
    layer = model.get_submodule(name)
    recorders = [RouterRecorder(block, experts_chosen(model.config)) for block in moe_blocks(layer)]

    def run(hidden: torch.Tensor, kernels: KernelConfig, is_fast: bool = False) -> torch.Tensor:
        forward = ModelForward(model, kernels, trial.dtype, trial.max_length)
        if is_fast:
            forward.refresh_working_weights()
        own = {"documents": forward.documents(kwargs["documents"].sequences)} if "documents" in kwargs else {}
        with trial.autocast():
            output = layer(hidden, *args[1:], **kwargs | own)
        return output[0] if isinstance(output, tuple | list) else output

    Comparison(trial.dtype, [weight for weight in layer.parameters() if weight.requires_grad], recorders).require_same(
        functools.partial(run, kernels=kernels, is_fast=True),
        functools.partial(run, kernels=kernels.without_last()),
        [args[0]],
    )


def _one_call_of_each_kind_of_layer(
    trial: KernelTrial, rows: Sequence[Row], kernels: KernelConfig
) -> list[tuple[str, Any, Any]]:
    calls: dict[Any, tuple[str, Any, Any]] = {}

    def note(name: str, _: Any, args: Any, kwargs: Any) -> None:
        kwargs = dict(kwargs)
        args = args or (kwargs.pop("hidden_states"),)
        windows = [mask.window for mask in (*args, *kwargs.values()) if isinstance(mask, PackedSequences)]
        weights = [
            (key, p.shape, p.requires_grad) for key, p in trial.meta_model.get_submodule(name).named_parameters()
        ]
        calls.setdefault((*windows, *weights), (name, args, kwargs))

    hooks = [
        layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
        for name, layer in decoder_layers(trial.model).items()
    ]
    try:
        with trial.autocast(), cast_residual_stream(trial.model, trial.dtype):
            trial.run(rows, kernels)
    finally:
        for hook in hooks:
            hook.remove()
    return list(calls.values())
