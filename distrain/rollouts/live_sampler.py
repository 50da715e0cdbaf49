"""The sampler on the weights that are training, under any engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from distrain.engines.base import Engine
from distrain.models.spec import is_native
from distrain.rollouts.decoder import Decoder
from distrain.rollouts.drafts import Draft
from distrain.rollouts.requests import Completion, Request, Sampling
from distrain.runtime import hardware
from distrain.runtime.world import World


@dataclass(frozen=True)
class LiveSampler:
    """A `Sampler` that reads an engine's current weights, and changes nothing in the run."""

    engine: Engine
    decoder: Decoder

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        language_model, device = self.engine.objective.language_model, self.engine.world.device
        drafts = self.decoder.own_drafts(requests)
        with language_model.as_stock(), language_model.autocast(device), hardware.reusing_freed_memory(device):
            if self.decoder.memory.gathers and is_native(self.engine.lazy_model.model_class):
                self._on_whole_weights(drafts, sampling)
            else:  # too large to gather, or code whose modules may refer to each other in ways that a view would miss
                self.engine.run(lambda: self._on_the_model_itself(drafts, sampling))
        return self.decoder.completions(requests, drafts)

    def _on_whole_weights(self, drafts: list[Draft], sampling: Sampling) -> None:
        """Each rank goes at its own pace, unless tokens travel between ranks to their experts."""
        language_model, world = self.engine.objective.language_model, self.engine.world
        with self.engine.gathered():
            working_weights = language_model.model_forward.working_weights
            model = self.decoder.view(language_model.model, language_model.dtype, working_weights, drafts)
            with _in_step(model, world) if self.engine.dims.expert > 1 else nullcontext():
                self.decoder.finish(model, drafts, sampling)

    def _on_the_model_itself(self, drafts: list[Draft], sampling: Sampling) -> None:
        model = self.engine.objective.language_model.model
        with _in_step(model, self.engine.world) if self.decoder.memory.is_sharded else nullcontext():
            self.decoder.finish(model, drafts, sampling)


@contextmanager
def _in_step(model: Any, world: World) -> Iterator[None]:
    """For a model whose forward pass takes all ranks. One that is done runs idle passes until all are."""

    def announce(*_: Any) -> None:
        world.exchange([1])

    with model.register_forward_pre_hook(announce):
        yield
    while world.exchange([0]).any():
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=world.device), use_cache=False)
