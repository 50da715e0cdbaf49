"""`step.model` and `trainer.model`: the model in training, in a form that can be called on every engine."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from distrain.engines.base import Engine
from distrain.modules.in_place import extend


class LiveModel:
    """Runs the transformers model as for inference: under autocast, with its own attention and its weights gathered.

    Nothing is gathered until the model is called, so a callback that only reads metrics costs no communication.
    """

    def __init__(self, engine: Engine, announce: Callable[[str], object]) -> None:
        """Where running a module takes all ranks, `announce` first gets its name; that of the whole model is empty."""
        self._engine, self._language_model = engine, engine.objective.language_model
        is_sharded = engine.world.size > 1 and engine.context.layout.engine in ("fsdp", "zero3")
        self._announce = announce if is_sharded else lambda _: None

    @functools.cached_property
    def view(self) -> Any:
        """It shares its parameters, config and hooks with the model."""
        return self._view_of(self._language_model.model, "")

    def run_idle(self) -> None:
        """Takes part in the collectives of another rank's forward pass."""
        self._run(self._language_model.model, torch.zeros(1, 2, dtype=torch.long))

    def _view_of(self, module: nn.Module, name: str) -> Any:
        @functools.wraps(module.forward)  # `generate` reads its signature
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._announce(name)
            return self._run(module, *args, **kwargs)

        view: Any = copy.copy(module)
        extend(view, _View)
        vars(view).update(forward=forward, viewed=module)
        if isinstance(module, GenerationMixin):  # under FSDP it would wait for ranks that may not be generating
            generate = functools.partial(view.generate, synced_gpus=False)
            vars(view)["generate"] = self._language_model.as_stock()(generate)
        if isinstance(module, PreTrainedModel):  # so that its body, embedding and head can be called too
            view._modules = {
                key: child if isinstance(child, nn.ModuleList | None) else self._view_of(child, f"{name}.{key}")
                for key, child in module._modules.items()
            }
        return view

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        device = self._engine.world.device  # `model.device` is the CPU where the weights are offloaded

        def placed(value: Any) -> Any:
            return value.to(device) if isinstance(value, torch.Tensor) else value

        with self._language_model.as_stock(), self._language_model.autocast(device):
            return self._engine.run(lambda: module(*map(placed, args), **{key: placed(kwargs[key]) for key in kwargs}))


class _View:
    """A module that stands for another one, whose hooks run when that is called."""

    forward: Callable[..., Any]
    viewed: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is one of the other module, and not a second view of the live weights."""
        return copy.copy, (self.viewed,)
