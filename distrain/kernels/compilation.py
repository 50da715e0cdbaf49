"""`torch.compile`, one decoder layer at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from distrain.modules.in_place import extend
from distrain.modules.layers import decoder_layers


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """With the number of tokens left open, so that batches of any length share one compilation."""
    torch._dynamo.config.optimize_ddp = False  # a graph a layer already lets DDP reduce while backward goes on
    shape_config.use_duck_shape = False  # or a count of documents that happens to equal a width is tied to it
    torch._dynamo.config.specialize_float = True  # a layer's epsilon and scale never change
    torch._dynamo.config.recompile_limit = 64  # kinds of layer times attention kernels; past it layers run uncompiled
    return torch.compile(function, dynamic=True, **options)


def compile_layers(model: nn.Module) -> None:
    """It goes inside a layer's `forward`, so that the hooks that gather sharded weights stay outside it."""
    layers: list[Any] = list(decoder_layers(model).values())
    for layer in layers:
        layer.compiled_forward = _compiled_forward(layer.__class__)
        extend(layer, _Compiled)


@functools.cache
def _compiled_forward(layer_class: Any) -> Callable[..., Any]:
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return layer_class.forward(layer, *args, **kwargs)

    return compiled(forward)


class _Compiled:
    compiled_forward: Callable[..., Any]
    is_compilation_paused = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not self.is_compilation_paused:
            return self.compiled_forward(self, *args, **kwargs)
        return super().forward(*args, **kwargs)  # type: ignore[misc]  # evaluation would not repay a second compilation
