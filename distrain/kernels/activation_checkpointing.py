"""Activation checkpointing: a decoder layer keeps only its input, and runs again in backward."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distrain.modules.in_place import extend
from distrain.modules.layers import decoder_layers
from distrain.modules.router import discarding_routing


def checkpoint_layers(model: nn.Module) -> None:
    """It goes inside a layer's `forward`, so that the hooks that gather sharded weights stay outside it."""
    for layer in decoder_layers(model).values():
        extend(layer, _Checkpointed)


class _Checkpointed:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(super().forward, **kwargs)  # type: ignore[misc]
        if not torch.is_grad_enabled():
            return forward(*args)
        contexts = nullcontext(), discarding_routing(self)  # for the first time, and for the second
        return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts)
