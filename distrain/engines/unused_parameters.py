"""Parameters that a forward pass leaves out, such as an idle expert's. Under every engine their gradient is zero."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from distrain.engines.base import EngineContext
from distrain.models.spec import is_native
from distrain.modules.layers import decoder_layers
from distrain.modules.vision import part_of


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
        hook_input(layer, partial(_anchor_layer, layer))
    inside = tuple(f"{name}." for name in layers)

    def anchor_the_rest(hidden: torch.Tensor) -> torch.Tensor:
        return _anchored(hidden, [p for name, p in model.named_parameters() if not name.startswith(inside)])

    hook_end_of_backward(model, anchor_the_rest)


def anchor_vision(context: EngineContext) -> None:
    """For a tower or projector that trains, so that a micro-batch without an image is like any other in backward.

    Its graph reaches the embeddings too. The anchor is made before the tower runs, and so is reached after it: all
    those gradients are then ready together, however often the tower ran.
    """
    model, zeros = context.lazy_model.model, context.layout.engine != "ddp"
    names = [name for name, p in model.named_parameters() if p.requires_grad and part_of(model, name)]
    anchors: list[torch.Tensor] = []

    def make_anchor(*_: Any) -> None:
        parameters = map(model.get_parameter, names)  # FSDP has put others in their place
        anchors[:] = [_Anchor.apply(torch.zeros((), device=context.world.device), zeros, *parameters)]

    if names:
        model.register_forward_pre_hook(make_anchor)
        model.get_input_embeddings().register_forward_hook(
            lambda _, __, embedded: embedded + anchors.pop() if anchors else None
        )


def hook_end_of_backward(model: Any, hook: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Applies `hook` to the hidden states below the lowest layer that trains, where backward can stop."""
    layers, embedding = list(decoder_layers(model).values()), model.get_input_embeddings()
    lowest = next((m for m in [embedding, *layers] if any(p.requires_grad for p in m.parameters())), None)
    if layers and lowest not in (embedding, layers[0]):
        hook_input(lowest or layers[-1], hook, before_other_hooks=True)
    else:
        embedding.register_forward_hook(lambda _, __, embedded: hook(embedded))


def hook_input(
    layer: nn.Module, hook: Callable[[torch.Tensor], torch.Tensor], *, before_other_hooks: bool = False
) -> None:
    def apply(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (hook(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": hook(kwargs["hidden_states"])}

    layer.register_forward_pre_hook(apply, with_kwargs=True, prepend=before_other_hooks)


def _anchor_layer(layer: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    return _anchored(hidden, list(layer.parameters()))


def _anchored(tensor: torch.Tensor, parameters: list[nn.Parameter]) -> torch.Tensor:
    return _Anchor.apply(tensor, True, *(p for p in parameters if p.requires_grad))
