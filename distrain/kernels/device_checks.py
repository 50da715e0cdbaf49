"""Checks the GPU's kernels and the compiler against the portable code, forward and backward, at the model's shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distrain.data.micro_batch import collate
from distrain.kernels import attention, experts, linear_cross_entropy
from distrain.kernels.base import call, configure
from distrain.kernels.compilation import compiled
from distrain.kernels.trial import Probe
from distrain.modules.layers import decoder_layers
from distrain.modules.moe import expert_matrices, experts_chosen, is_fused, moe_blocks
from distrain.modules.router import RouterRecorder


def choose_kernels(probe: Probe, dtype: torch.dtype, compile: bool) -> None:
    """Turns on, in `probe.paths`, each of them that works here."""
    paths, on_gpu = probe.paths, probe.device.type == "cuda"
    if on_gpu and paths.flat and dtype != torch.float32:
        paths.attention_kernel = probe.passes("the variable-length kernel", lambda: _check_attention(probe, dtype))
    has_grouped_kernel = on_gpu and paths.experts and dtype == torch.bfloat16
    if has_grouped_kernel and probe.passes("the grouped kernel", lambda: _check_experts(probe, dtype)):
        paths.experts = experts.GROUPED
    if compile:
        paths.compile = probe.passes("compilation", lambda: _check_compilation(probe, dtype))
        torch.compiler.reset()


def _check_attention(probe: Probe, dtype: torch.dtype) -> None:
    lengths = (150, 1, 41)
    cu_seqlens = torch.tensor([0, 150, 151, 192], dtype=torch.int32, device=probe.device)
    for *shapes, window in probe.attention_calls:
        sequences = attention.PackedSequences(cu_seqlens, lengths, 256, False, window and min(window, 32))
        attend = functools.partial(attention.attend, scale=shapes[0][-1] ** -0.5)
        _require_same(
            functools.partial(attend, sequences=replace(sequences, use_kernel=True)),
            functools.partial(attend, sequences=sequences),
            [_noise((sum(lengths), *shape), dtype, probe.device) for shape in shapes],
        )


def _check_experts(probe: Probe, dtype: torch.dtype) -> None:
    fused = [block.experts for block in moe_blocks(probe.model) if is_fused(block.experts)]
    ends_E = torch.tensor([5, 5, 70, 70], dtype=torch.int32, device=probe.device)  # two experts are idle
    for shape, is_transposed in {(getattr(e, m).shape[1:], e.is_transposed) for e in fused for m in expert_matrices(e)}:  # type: ignore[union-attr]
        weight = _noise((4, *shape), dtype, probe.device)
        weight_EDF = weight if is_transposed else weight.mT
        _require_same(
            functools.partial(experts.grouped_matmul, ends_E=ends_E),
            functools.partial(experts.looped_matmul, ends_E=ends_E),
            [_noise((70, weight_EDF.shape[1]), dtype, probe.device), weight_EDF],
        )


def _check_compilation(probe: Probe, dtype: torch.dtype) -> None:
    for block in moe_blocks(probe.model):
        RouterRecorder(block, experts_chosen(probe.model.config))
    with torch.autocast(probe.device.type, dtype, enabled=dtype != torch.float32):
        for layer, (hidden, *args), kwargs in _one_call_of_each_kind_of_layer(probe):

            def run(hidden: torch.Tensor, layer: Any = layer, args: Any = args, kwargs: Any = kwargs) -> torch.Tensor:
                output = layer(hidden, *args, **kwargs)
                return output[0] if isinstance(output, tuple | list) else output

            _require_same(compiled(run), run, [hidden])
    if probe.paths.head:
        logits_CV, target_C = _noise((9, 512), dtype, probe.device), torch.arange(9, device=probe.device)
        rest = (target_C, probe.paths.head, torch.ones((), device=probe.device))
        found, expected = (
            f(logits_CV.clone(), *rest)
            for f in (compiled(linear_cross_entropy.loss_and_gradient), linear_cross_entropy.loss_and_gradient)
        )
        _require_close(found, expected)


@torch.no_grad()
def _one_call_of_each_kind_of_layer(probe: Probe) -> list[tuple[Any, Any, Any]]:
    calls: dict[Any, tuple[Any, Any, Any]] = {}

    def note(layer: Any, args: Any, kwargs: Any) -> None:
        kwargs = dict(kwargs)
        args = args or (kwargs.pop("hidden_states"),)
        calls.setdefault(tuple(name for name, _ in layer.named_parameters()), (layer, args, kwargs))

    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in decoder_layers(probe.model).values()]
    configure(probe.model, probe.paths)
    call(probe.model, collate(probe.rows, flat=probe.paths.flat, device=probe.device), probe.paths, probe.max_length)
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
        # Wide, for half precision and for a token whose choice of expert rounding tips; a fault is of order 1.
        if not (ours.float() - theirs.float()).norm() <= 0.15 * theirs.float().norm():
            raise attention.Unsupported("its results differ from the portable code's")
