"""PyTorch's DistributedDataParallel, and training in a single process."""

from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distrain.checkpoint.format import Checkpoint
from distrain.data.micro_batch import MicroBatch
from distrain.data.packing import balance_across_ranks
from distrain.engines.base import EngineContext
from distrain.engines.torch_optimizer import TorchOptimizerEngine, squared_norm
from distrain.engines.unused_parameters import with_hooks_fired
from distrain.objectives.base import Counts

_SYNC_BUFFERS = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"


class DdpEngine(TorchOptimizerEngine):
    """The DDP engine. Every rank holds the whole model in fp32, and matmuls read copies in the compute dtype."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.lazy_model.fill(self.lazy_model.model.parameters(), self.world.device, context.dtype)
        replicas = dist.group.WORLD if self.world.size > 1 else None
        self.make_optimizer(dict(self.lazy_model.trainable), self.hidden_matrices(), replicas)
        self.module = context.objective
        self.ddp: DistributedDataParallel | None = None
        if self.world.size > 1 and self.masters:
            self.ddp = DistributedDataParallel(
                context.objective,
                init_sync=False,  # every rank has read or seeded the same values
                **{_SYNC_BUFFERS: False},  # type: ignore[arg-type]
                gradient_as_bucket_view=True,
                find_unused_parameters=context.recipe.layout.find_unused_parameters is True,
            )
        self._refresh_working_weights = self.objective.language_model.model_forward.refresh_working_weights
        self._refresh_working_weights()
        self._added_to = self._add_vocabulary_gradients_in_place()
        names = list(self.masters)
        assignment = balance_across_ranks(
            np.array([master.numel() for master in self.masters.values()]), self.world.size, 0
        )
        self._saved_here = {names[position] for position in assignment[self.world.rank]}

    def _add_vocabulary_gradients_in_place(self) -> list[torch.Tensor]:
        """Returns the weights concerned. Autograd would make two more tensors of their size in every micro-batch.

        Call it once DDP is set up, which would otherwise expect the embedding's gradient to stay sparse.
        """
        model, chunked, weights = self.lazy_model.model, self.objective.language_model.chunked_head, []
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if chunked and type(head) is nn.Linear and head.weight.requires_grad:
            chunked.adds_in_place = True
            weights.append(head.weight)
        on_cpu = self.world.device.type == "cpu"  # adding a sparse gradient would wait for a GPU
        if on_cpu and chunked and isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad:
            embedding.sparse = True
            weights.append(embedding.weight)
        return weights

    def start(self, checkpoint: Checkpoint | None, dummy_batch: MicroBatch) -> None:
        if checkpoint or self.ddp:  # a new single-process run has no reduction order to fix, and no state to load
            super().start(checkpoint, dummy_batch)
        self._refresh_working_weights()

    def after_step(self) -> None:
        self._refresh_working_weights()
        super().after_step()

    def accumulate(self, batch: MicroBatch, counts: Counts | None, loss_scale: float, *, last: bool) -> None:
        factor = loss_scale * self.dims.data_ranks  # DDP takes the mean over the ranks
        _give_gradients(self._added_to)
        with self.ddp.no_sync() if self.ddp and not last else nullcontext():
            loss = (self.ddp or self.module)(batch, counts, factor)
            if self.ddp and last and self.context.recipe.layout.find_unused_parameters == "auto":
                loss = with_hooks_fired(loss, list(self.masters.values()))
            (loss * factor).backward()

    def gradient_norm(self) -> torch.Tensor:
        _give_gradients(self.masters.values())
        return squared_norm([master.grad for master in self.masters.values()]).sqrt()  # type: ignore[misc]

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=not self.ddp)  # under DDP they are views of its buckets

    def start_of(self, name: str) -> int:
        return 0

    def saves(self, name: str) -> bool:
        return name in self._saved_here


def _give_gradients(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
