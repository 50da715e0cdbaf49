"""Parameters that a forward pass leaves out, such as an idle expert's. Under every engine their gradient is zero."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from distrain.engines.base import EngineContext
from distrain.models.spec import is_native
from distrain.modules.layers import decoder_layers


class _Anchor(torch.autograd.Function):
    """Passes a tensor through, and puts parameters into its graph so that the hooks of an engine fire for them."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, zeros: bool, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.likes = [(p.shape, p.dtype, p.device) if zeros else None for p in parameters]
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        zeros = (like and torch.zeros(like[0], dtype=like[1], device=like[2]) for like in ctx.likes)
        return gradient, None, *zeros


def with_hooks_fired(loss: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """For DDP, which only needs to hear of each parameter. It costs nothing, unlike `find_unused_parameters`."""
    return _Anchor.apply(loss, False, *parameters)


def anchor_if_needed(context: EngineContext) -> None:
    """For sharded engines, whose ranks must reduce the same gradients in the same order.

    Anchored at its layer's input, each parameter has a gradient, and all of a layer's are ready together. That costs
    a sweep over them, which stock architectures are spared unless their experts are separate modules.
    """
    wanted, stats = context.recipe.layout.find_unused_parameters, context.stats
    may_idle = not is_native(context.lazy_model.model_class) or (stats.moe_layers and not stats.fused_experts)
    if not (may_idle if wanted == "auto" else wanted):
        return
    model = context.lazy_model.model
    layers = decoder_layers(model)
    for layer in layers.values():
        layer.register_forward_pre_hook(_anchor_layer, with_kwargs=True)
    inside = tuple(f"{name}." for name in layers)

    def anchor_the_rest(_: nn.Module, __: Any, embedded: torch.Tensor) -> torch.Tensor:
        return _anchored(embedded, [p for name, p in model.named_parameters() if not name.startswith(inside)])

    model.get_input_embeddings().register_forward_hook(anchor_the_rest)


def _anchor_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    parameters = list(layer.parameters())
    if args:
        return (_anchored(args[0], parameters), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _anchored(kwargs["hidden_states"], parameters)}


def _anchored(tensor: torch.Tensor, parameters: list[nn.Parameter]) -> torch.Tensor:
    return _Anchor.apply(tensor, True, *(p for p in parameters if p.requires_grad))
