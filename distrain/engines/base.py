"""What the loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

import torch
from torch import nn

from distrain.checkpoint.format import WEIGHTS, Checkpoint, TensorShard
from distrain.data.micro_batch import MicroBatch
from distrain.engines.layer_norms import LayerNorms
from distrain.engines.layout import Layout
from distrain.errors import RunError, UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import is_native
from distrain.models.stats import ModelStats
from distrain.objectives.base import Counts, Objective
from distrain.optim.build import Group, set_update_count
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.parallel import ParallelDims
from distrain.runtime.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class EngineContext:
    """What an engine is built from. The model is still on the meta device: the engine loads it as it shards it."""

    recipe: Recipe
    layout: Layout
    dims: ParallelDims
    precision: str
    lazy_model: LazyModel
    stats: ModelStats
    objective: Objective
    world: World
    groups: list[Group]

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class Engine(ABC):
    """One kind of data parallelism: it holds the weights and the optimizer, and runs backward and the update."""

    module: nn.Module  # the objective, as the engine has wrapped it
    optimizer: torch.optim.Optimizer

    def __init__(self, context: EngineContext) -> None:
        self.context, self.world, self.lazy_model = context, context.world, context.lazy_model
        self.objective, self.dims = context.objective, context.dims
        self.timeout = timedelta(minutes=context.recipe.layout.timeout_minutes)
        self.notes: list[str] = []  # for the start-up summary
        saves = self.world.rank == 0 and context.stats.all.trainable
        # Read now: they may come from a checkpoint that is pruned later.
        self._frozen_to_save = self.lazy_model.frozen_without_base() if saves else {}
        self.lazy_model.fill_buffers(self.world.device)

    @abstractmethod
    def accumulate(self, batch: MicroBatch, counts: Counts | None, loss_scale: float, *, last: bool) -> None:
        """Forward and backward of one micro-batch, accumulating gradients. All ranks call it equally often."""

    @abstractmethod
    def update(
        self, lr: float, loss_scale: float, norm_limit: torch.Tensor | None = None, layers: LayerNorms | None = None
    ) -> float:
        """Clips, steps, clears the gradients, and returns their norm. `layers` is shown the optimizer's step.

        If the norm is not finite, or is above `norm_limit`, nothing has changed.
        """

    @abstractmethod
    def trained_shards(self, *, saving: bool) -> Iterator[TensorShard]:
        """This rank's fp32 master weights and optimizer state.

        When `saving`, a shard that several ranks hold comes from one of them. Otherwise all come, to be written to.
        """

    @torch.no_grad()
    def run(self, work: Callable[[], T]) -> T:
        """Calls `work`, which may run the model, with no gradient and with the weights outside the layers gathered.

        A sharded engine gathers each layer as it runs, so all ranks must run the model equally often.
        """
        results: list[T] = []  # not returned through the module, whose hooks would search them for tensors
        self.module(lambda: results.append(work()))
        return results[0]

    def gathered(self) -> AbstractContextManager[None]:
        """Within it the model's parameters are whole on every rank. Its modules must not be called, as they reshard."""
        return nullcontext()

    def evaluate(self, batch: MicroBatch) -> None:
        self.run(lambda: self.objective.forward(batch))

    def state_to_save(self) -> Iterator[TensorShard]:
        yield from self.trained_shards(saving=True)
        if self.world.rank == 0:
            for name, whole in (self.lazy_model.buffers | self._frozen_to_save).items():
                yield TensorShard(WEIGHTS + name, tuple(whole.shape), 0, whole.detach().flatten())

    def start(self, checkpoint: Checkpoint | None, dummy_batch: MicroBatch) -> None:
        """Get ready for the next step. The weights are already loaded."""
        self.world.gather(None)  # some ranks may have read for much longer, and NCCL would time out
        is_finite = self._dummy_step(dummy_batch)
        if checkpoint and checkpoint.progress.updates and not is_finite:
            raise RunError(f"The model in {checkpoint.path} gives non-finite gradients. Branch off an earlier step.")
        if checkpoint:
            self._restore(checkpoint)
        set_update_count(self.optimizer, checkpoint.progress.updates if checkpoint else 0)

    def _dummy_step(self, dummy_batch: MicroBatch) -> bool:
        """One step on a dummy batch with lr=0. Returns whether its gradients were finite.

        It creates the optimizer's state, and lets DDP and ZeRO-3 settle the order of their reductions, which would
        otherwise make the first step after a resume round differently.
        """
        objective = self.objective
        objective.train(is_native(self.lazy_model.model_class))  # own code may keep statistics in training mode
        self.accumulate(replace(dummy_batch, weight=0), None, 1.0, last=True)
        objective.take_sums(self.world)
        objective.train()
        return self.update(0.0, 1.0) == 0

    @torch.no_grad()
    def _restore(self, checkpoint: Checkpoint) -> None:
        for shard in self.trained_shards(saving=False):
            if not checkpoint.progress.updates and not shard.key.startswith(WEIGHTS):
                continue  # every step so far was skipped, so there was no optimizer state to save
            if shard.key not in checkpoint.tensors or checkpoint.shape(shard.key) != shard.shape:
                raise UserError(f"{checkpoint.path} has no {shard.key} of shape {shard.shape}: it is another model's.")
            if not shard.key.startswith(WEIGHTS):  # the engine was built from those
                shard.values.copy_(checkpoint.read_range(shard.key, shard.start, shard.stop))

    def close(self) -> None:  # noqa: B027
        """Removes whatever would keep the engine's tensors alive once nothing else refers to it."""

    def describe(self) -> dict[str, str]:
        """For the start-up summary."""
        return {
            "optimizer": self.context.recipe.optim.name + (" (fused)" if self.optimizer.defaults.get("fused") else "")
        }
