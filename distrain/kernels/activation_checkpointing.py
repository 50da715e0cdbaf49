"""Activation checkpointing: a layer keeps only its input, and runs again in backward."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from distrain.kernels.activation_offload import ActivationOffload
from distrain.modules.in_place import extend
from distrain.modules.layers import decoder_layers, tower_layers
from distrain.modules.router import discarding_routing


@dataclass
class Checkpointing:
    """What one model's layers do with their activations. It may change from one micro-batch to the next."""

    recompute: bool | Literal["selective"] = False
    offloads: bool = False
    offload: ActivationOffload = field(default_factory=ActivationOffload)


def checkpoint_layers(model: nn.Module) -> Checkpointing:
    """It goes inside a layer's `forward`, so that the hooks that gather sharded weights stay outside it."""
    shared = Checkpointing(recompute=True)
    trained = [layer for layer in tower_layers(model).values() if any(p.requires_grad for p in layer.parameters())]
    for layer in [*decoder_layers(model).values(), *trained]:
        extend(layer, _Checkpointed)
        vars(layer)["checkpointing"] = shared
    return shared


class _Checkpointed:
    checkpointing: Checkpointing

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        how = self.checkpointing
        if not (how.recompute and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        args = args or (kwargs.pop("hidden_states"),)
        forward = functools.partial(super().forward, **kwargs)  # type: ignore[misc]
        first = KeptAttention() if how.recompute == "selective" else None
        contexts = first or nullcontext(), _recomputing(self, first)
        with how.offload.of(args[0]) if how.offloads else nullcontext():
            output = checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts)
        torch.clear_autocast_cache()  # or it would hold every layer's cast weights until forward ends
        return output


@contextmanager
def _recomputing(layer: nn.Module, first: "KeptAttention | None") -> Iterator[None]:
    with discarding_routing(layer), first.replaying() if first else nullcontext():
        yield


class KeptAttention(TorchDispatchMode):
    """Selective checkpointing: keeps the results of fused attention, whose cost grows with the square of the length.

    torch's own contexts for this want both passes to run the same operations, which the hooks of a sharded engine do
    not, and they would keep attention with dropout, after which the second pass draws other masks.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.results: deque[Any] = deque()
        self._replays = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled layer would run uncompiled

    def replaying(self) -> "KeptAttention":
        self._replays = True
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_fused_attention(func, args):
            return func(*args, **(kwargs or {}))
        if self._replays:
            return self.results.popleft()
        result = func(*args, **(kwargs or {}))
        self.results.append(tree_map_only(torch.Tensor, torch.Tensor.detach, result))
        return result


def is_fused_attention(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether an operator is the forward of an attention kernel, without dropout."""
    if (names := _attention_arguments(func)) is None:
        return False
    return not dict(zip(names, args, strict=False)).get("dropout_p")


@functools.cache
def _attention_arguments(func: Any) -> list[str] | None:
    name, schema = func.__name__, getattr(func, "_schema", None)
    is_forward = schema and ("attention" in name or "attn" in name) and "backward" not in name and not schema.is_mutable
    return [argument.name for argument in schema.arguments] if schema and is_forward else None
