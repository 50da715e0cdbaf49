"""Half-precision working copies of the trained matrices, cast once a step.

Autocast would cast each fp32 master weight in every micro-batch, and widen its gradient before adding it. The masters
stay the model's parameters, so DDP, the optimizer and checkpoints see no difference, and no result changes.
"""

import functools
from typing import Any

import torch
from torch import nn

from distrain.modules.layers import decoder_layers, linear_layers
from distrain.modules.moe import expert_matrices, is_fused, moe_blocks

_Place = tuple[nn.Module, str, nn.Parameter]  # a module, the name of one of its parameters, and that master


class WorkingWeights:
    """A model's working copies, which take the masters' places while a decoder layer runs.

    Create it once the weights are loaded, and call `refresh` whenever they have changed.
    """

    def __init__(self, model: Any, dtype: torch.dtype, head: torch.Tensor | None) -> None:
        """`head` is a weight outside the layers to keep a copy of too."""
        matrices = dict.fromkeys(linear_layers(model).values(), ("weight",))
        matrices |= {b.experts: expert_matrices(b.experts) for b in moe_blocks(model) if is_fused(b.experts)}  # type: ignore[misc]
        masters = [head] if head is not None and _trains(head) else []
        for layer in decoder_layers(model).values():
            places = [
                (module, name, master)
                for module in layer.modules()
                for name, master in module.named_parameters(recurse=False)
                if name in matrices.get(module, ()) and _trains(master)
            ]
            if places:
                layer.register_forward_pre_hook(functools.partial(self._put_copies, places))
                layer.register_forward_hook(functools.partial(_put_masters, places), always_call=True)
                masters += [master for *_, master in places]
        self.copies = {master: torch.empty_like(master, dtype=dtype) for master in masters}
        self.is_paused = False
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        if self.copies:
            torch._foreach_copy_(list(self.copies.values()), list(self.copies))

    def _put_copies(self, places: list[_Place], *_: Any) -> None:
        if self.is_paused:
            return
        masters = [master for *_, master in places]
        copies = _StandIn.apply([self.copies[master] for master in masters], *masters)
        for (module, name, _master), copy in zip(places, copies, strict=True):
            module._parameters[name] = copy  # as `torch.func.functional_call` does


def _put_masters(places: list[_Place], *_: Any) -> None:
    for module, name, master in places:
        module._parameters[name] = master


def _trains(weight: torch.Tensor) -> bool:
    return weight.requires_grad and not weight.is_meta


class _StandIn(torch.autograd.Function):
    """A cast whose result is already there. One node for a layer, so that DDP reduces while backward goes on."""

    @staticmethod
    def forward(ctx: Any, copies: list[torch.Tensor], *masters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.masters = masters
        ctx.set_materialize_grads(False)
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *map(_accumulate, ctx.masters, gradients)


def _accumulate(master: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Adds to the fp32 gradient in one sweep, where autograd takes two. A first gradient is left to autograd."""
    if gradient is None or master.grad is None:
        return gradient
    master.grad.add_(gradient)
    return None
