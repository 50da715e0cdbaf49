"""Runs a model's routers in fp32, and records what they decide."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from distrain.modules.in_place import extend
from distrain.modules.moe import MoeBlock, is_fused

_MATMULS = (F.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SIGMOIDS = (torch.sigmoid, torch.Tensor.sigmoid, F.sigmoid)
_SOFTMAXES = (torch.softmax, torch.Tensor.softmax, F.softmax)


@dataclass(frozen=True)
class Routing:
    """What one router decided for a micro-batch's tokens."""

    logits_TE: torch.Tensor
    probabilities_TE: torch.Tensor  # each token's sum to 1, also where the router scores with a sigmoid
    chosen_TK: torch.Tensor


class RouterRecorder:
    """A holder of one block's latest routing until it is taken."""

    def __init__(self, block: MoeBlock, experts_chosen: int | None) -> None:
        self.bias, self.experts_chosen = block.bias, experts_chosen
        self.logits: torch.Tensor | None = None
        self.chosen: torch.Tensor | None = None
        self.uses_sigmoid: bool | None = None
        extend(block.router, _RecordedRouter)
        block.router.recorder = self  # type: ignore[assignment]
        if block.experts is not None and is_fused(block.experts):
            block.experts.register_forward_pre_hook(self._note_choice, with_kwargs=True)
        elif block.experts is not None:
            block.experts.register_forward_pre_hook(_in_the_hidden_states_dtype)

    def _note_choice(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.chosen = args[1] if len(args) > 1 else kwargs.get("top_k_index")

    def forget(self) -> None:
        self.logits = self.chosen = None

    def take(self) -> Routing | None:
        logits, chosen = self.logits, self.chosen
        self.forget()
        if logits is None:
            return None
        logits_TE = logits.flatten(0, -2)
        is_sigmoid = self.bias is not None if self.uses_sigmoid is None else self.uses_sigmoid
        scores_TE = logits_TE.sigmoid() if is_sigmoid else logits_TE.softmax(1)
        if chosen is None:  # experts that are separate modules do not show which of them were chosen
            ranking_TE = scores_TE if self.bias is None else scores_TE + self.bias.flatten()
            chosen = ranking_TE.topk(self.experts_chosen or 1).indices
        probabilities_TE = F.normalize(scores_TE, p=1, dim=1) if is_sigmoid else scores_TE
        return Routing(logits_TE, probabilities_TE, chosen.reshape(len(logits_TE), -1))


def _in_the_hidden_states_dtype(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Experts with a loop of their own expect their routing weights in that dtype, and the router gives fp32."""
    return tuple(arg.to(args[0].dtype) if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)


@contextmanager
def discarding_routing(layer: nn.Module) -> Iterator[None]:
    """For activation checkpointing: recomputed logits would keep a layer's activations alive until the next forward."""
    try:
        yield
    finally:
        for module in layer.modules():
            if isinstance(module, _RecordedRouter):
                module.recorder.forget()


class _RecordedRouter:
    recorder: RouterRecorder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Float32Matmuls(self.recorder):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


class _Float32Matmuls(TorchFunctionMode):
    """Routers differ in what they take and return, but in all of them the last matmul gives the logits."""

    def __init__(self, recorder: RouterRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS:
            with torch.autocast(args[0].device.type, enabled=False):
                self.recorder.logits = func(
                    *(None if tensor is None else tensor.float() for tensor in args), **(kwargs or {})
                )
            return self.recorder.logits
        if func in _SIGMOIDS or func in _SOFTMAXES:
            self.recorder.uses_sigmoid = func in _SIGMOIDS
        return func(*args, **(kwargs or {}))
