"""Hooks on the optimizer that DeepSpeed steps, which it does for each flat partition once it has the gradient norm."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def around_each_step(
    optimizers: Iterable[torch.optim.Optimizer | None],
    wrap: Callable[[list[torch.Tensor]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Runs each `step` of the optimizers within `wrap(masters)`, where `masters` are the tensors that it updates."""

    def begin(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        masters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        step.enter_context(wrap(masters))

    with ExitStack() as hooks, ExitStack() as step:
        for optimizer in filter(None, optimizers):
            hooks.enter_context(optimizer.register_step_pre_hook(begin))
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: step.close()))
        yield


@contextmanager
def gradients_hidden(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """An optimizer leaves a tensor without a gradient alone, and its state too."""
    gradients = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient
