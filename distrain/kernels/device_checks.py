"""Checks the GPU's kernels and the compiler against the portable code, forward and backward, at the model's shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distrain.kernels import attention, experts, linear_cross_entropy
from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.compilation import compiled
from distrain.kernels.trial import KernelTrial
from distrain.modules.layers import decoder_layers
from distrain.modules.moe import expert_matrices, experts_chosen, is_fused, moe_blocks
from distrain.modules.router import RouterRecorder

# Wide, for half precision and for a token whose choice of expert is tipped by rounding. A fault is of order 1.
_TOLERANCE = 0.15


def check_attention(trial: KernelTrial, _: KernelConfig) -> None:
    lengths = (150, 1, 41)
    cu_seqlens = torch.tensor([0, 150, 151, 192], dtype=torch.int32, device=trial.device)
    for *shapes, window in trial.attention_calls:
        sequences = attention.PackedSequences(cu_seqlens, lengths, 256, False, window and min(window, 32))
        attend = functools.partial(attention.attend, scale=shapes[0][-1] ** -0.5)
        _require_same(
            functools.partial(attend, sequences=replace(sequences, use_kernel=True)),
            functools.partial(attend, sequences=sequences),
            [_noise((sum(lengths), *shape), trial.dtype, trial.device) for shape in shapes],
        )


def check_experts(trial: KernelTrial, _: KernelConfig) -> None:
    fused = [block.experts for block in moe_blocks(trial.model) if is_fused(block.experts)]
    ends_E = torch.tensor([5, 5, 70, 70], dtype=torch.int32, device=trial.device)  # two experts are idle
    for shape, is_transposed in {(getattr(e, m).shape[1:], e.is_transposed) for e in fused for m in expert_matrices(e)}:  # type: ignore[union-attr]
        weight = _noise((4, *shape), trial.dtype, trial.device)
        weight_EDF = weight if is_transposed else weight.mT
        _require_same(
            functools.partial(experts.grouped_matmul, ends_E=ends_E),
            functools.partial(experts.looped_matmul, ends_E=ends_E),
            [_noise((70, weight_EDF.shape[1]), trial.dtype, trial.device), weight_EDF],
        )


def check_compilation(trial: KernelTrial, chosen: KernelConfig) -> None:
    try:
        _check_compiled_layers(trial, chosen)
        _check_compiled_head(trial, chosen)
    finally:
        torch.compiler.reset()


def _check_compiled_layers(trial: KernelTrial, chosen: KernelConfig) -> None:
    for block in moe_blocks(trial.model):
        RouterRecorder(block, experts_chosen(trial.model.config))
    with torch.autocast(trial.device.type, trial.dtype, enabled=trial.dtype != torch.float32):
        for layer, (hidden, *args), kwargs in _one_call_of_each_kind_of_layer(trial, chosen):

            def run(hidden: torch.Tensor, layer: Any = layer, args: Any = args, kwargs: Any = kwargs) -> torch.Tensor:
                output = layer(hidden, *args, **kwargs)
                return output[0] if isinstance(output, tuple | list) else output

            _require_same(compiled(run), run, [hidden])


def _check_compiled_head(trial: KernelTrial, chosen: KernelConfig) -> None:
    if transform := chosen.setting("head"):
        logits_CV, target_C = _noise((9, 512), trial.dtype, trial.device), torch.arange(9, device=trial.device)
        rest = (target_C, transform, torch.ones((), device=trial.device))
        found, expected = (
            f(logits_CV.clone(), *rest)
            for f in (compiled(linear_cross_entropy.loss_and_gradient), linear_cross_entropy.loss_and_gradient)
        )
        _require_close(found, expected)


def _one_call_of_each_kind_of_layer(trial: KernelTrial, chosen: KernelConfig) -> list[tuple[Any, Any, Any]]:
    calls: dict[Any, tuple[Any, Any, Any]] = {}

    def note(layer: Any, args: Any, kwargs: Any) -> None:
        kwargs = dict(kwargs)
        args = args or (kwargs.pop("hidden_states"),)
        calls.setdefault(tuple(name for name, _ in layer.named_parameters()), (layer, args, kwargs))

    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in decoder_layers(trial.model).values()]
    trial.run(trial.rows, chosen)
    for hook in hooks:
        hook.remove()
    return list(calls.values())


def _noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@torch.enable_grad()
def _require_same(fast: Callable[..., Any], plain: Callable[..., Any], inputs: list[torch.Tensor]) -> None:
    def results(function: Callable[..., Any]) -> list[torch.Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, _noise(output.shape, output.dtype, output.device))]

    _require_close(results(fast), results(plain))


def _require_close(found: Sequence[Any], expected: Sequence[Any]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        if not (ours.float() - theirs.float()).norm() <= _TOLERANCE * theirs.float().norm():
            raise Unsupported("its results differ from the portable code's")
