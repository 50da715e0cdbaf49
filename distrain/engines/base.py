"""What the loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
from torch import nn

from distrain.checkpoint.format import WEIGHTS, Checkpoint, Piece
from distrain.data.micro_batch import Batch
from distrain.engines.layout import Layout
from distrain.errors import RunError, UserError
from distrain.models.lazy_model import Blueprint
from distrain.models.spec import is_native
from distrain.models.stats import Census
from distrain.objectives.causal_lm import Divisors, Objective
from distrain.optim.build import set_update_count
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.world import World


@dataclass(frozen=True)
class Workpiece:
    """What an engine is made from. The blueprint's model is still a skeleton: the engine fills it as it shards it."""

    recipe: Recipe
    layout: Layout
    precision: str
    blueprint: Blueprint
    census: Census
    objective: Objective
    world: World

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class Engine(ABC):
    module: nn.Module  # the objective, as the engine has wrapped it
    optimizer: torch.optim.Optimizer

    def __init__(self, work: Workpiece) -> None:
        self.work, self.world, self.blueprint = work, work.world, work.blueprint
        self.timeout = timedelta(minutes=work.recipe.layout.timeout_minutes)  # new groups would get torch's default
        self.notes: list[str] = []  # for the start-up summary
        self.blueprint.fill_buffers(self.world.device)

    @abstractmethod
    def accumulate(self, batch: Batch, divisors: Divisors, loss_scale: float, *, last: bool) -> None:
        """Forward and backward. Every rank calls it equally often in a step."""

    @abstractmethod
    def update(self, rate: float, loss_scale: float) -> float:
        """Clips, steps, clears the gradients, and returns their norm. If that is not finite, nothing has changed."""

    @abstractmethod
    def trained_pieces(self, *, saving: bool) -> Iterator[Piece]:
        """This rank's fp32 master weights and optimizer state.

        When `saving`, a piece that several ranks hold comes from one of them. Otherwise all come, to be written to.
        """

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> None:
        self.module(batch, Divisors())

    def state_to_save(self) -> Iterator[Piece]:
        yield from self.trained_pieces(saving=True)
        if self.world.rank == 0:
            for name, buffer in self.blueprint.buffers.items():
                yield Piece(WEIGHTS + name, tuple(buffer.shape), 0, buffer.detach().flatten())

    def start(self, checkpoint: Checkpoint | None, rehearsal: Batch) -> None:
        """Get ready for the next step. The blueprint has already given the weights their values."""
        is_warm = self._warm_up(rehearsal)
        if checkpoint and checkpoint.progress.updates and not is_warm:
            raise RunError(f"The model in {checkpoint.path} gives non-finite gradients. Resume from an earlier step.")
        if checkpoint:
            self._restore(checkpoint)
        set_update_count(self.optimizer, checkpoint.progress.updates if checkpoint else 0)

    def _warm_up(self, rehearsal: Batch) -> bool:
        """A weightless step at rate 0. Returns whether it landed.

        It creates the optimizer's state, and lets DDP and ZeRO-3 settle the order of their reductions, which would
        otherwise make the first step after a resume round differently.
        """
        objective = self.work.objective
        objective.train(is_native(self.blueprint.model_class))  # own code may keep statistics of its training passes
        self.accumulate(replace(rehearsal, weight=0), Divisors(), 1.0, last=True)
        objective.take_totals(self.world)
        objective.train()
        return self.update(0.0, 1.0) == 0

    @torch.no_grad()
    def _restore(self, checkpoint: Checkpoint) -> None:
        for piece in self.trained_pieces(saving=False):
            if not checkpoint.progress.updates and not piece.key.startswith(WEIGHTS):
                continue  # every step so far was skipped, so there was no optimizer state to save
            if piece.key not in checkpoint.tensors or checkpoint.shape(piece.key) != piece.shape:
                raise UserError(f"{checkpoint.path} has no {piece.key} of shape {piece.shape}: it is another model's.")
            piece.values.copy_(checkpoint.read_range(piece.key, piece.start, piece.stop))

    def describe(self) -> dict[str, str]:
        """For the start-up summary."""
        return {"optimizer": self.work.recipe.optim.name + (" (fused)" if self.optimizer.defaults.get("fused") else "")}
