"""How the ranks are arranged for data, sharded, expert and context parallelism."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distrain.runtime.process_groups import made_once


@dataclass(frozen=True)
class ParallelDims:
    """The size of each parallel dimension, and this rank's place in them. The loader and the engines share it.

    There are `replicate` groups of `shard` neighbouring ranks. DDP only replicates, FSDP and ZeRO only shard, and
    HSDP does both. Within a shard group, each `expert` neighbours divide the experts among them. Whatever the
    shard groups, each `context` neighbours get the same rows, and split their tokens.
    """

    replicate: int = 1
    shard: int = 1
    expert: int = 1
    rank: int = 0
    context: int = 1

    @property
    def data_ranks(self) -> int:
        """How many ranks get different tokens. Engines average their gradients over these."""
        return self.replicate * self.shard

    @property
    def row_groups(self) -> int:
        """How many ranks, or context groups, get different rows."""
        return self.data_ranks // self.context

    @property
    def row_group(self) -> int:
        return self.rank // self.context

    @property
    def shard_rank(self) -> int:
        return self.rank % self.shard

    @property
    def expert_rank(self) -> int:
        return self.rank % self.expert

    @property
    def in_first_replica(self) -> bool:
        return self.rank < self.shard

    def mesh(self, device_type: str, timeout: timedelta, *, for_experts: bool = False) -> DeviceMesh:
        """Experts are sharded only among the ranks that hold the same ones; all else over the whole shard group."""
        expert = self.expert if for_experts else 1
        shape = (self.replicate, self.shard // expert, expert)
        names = ("replicate", "shard", "expert")
        mesh = made_once((device_type, shape), lambda: init_device_mesh(device_type, shape, mesh_dim_names=names))
        self._set_timeout(mesh, timeout)
        return mesh

    def _set_timeout(self, mesh: DeviceMesh, timeout: timedelta) -> None:
        """New process groups would keep torch's default."""
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)

    def context_group(self, timeout: timedelta) -> "ContextGroup | None":
        """A collective, as it creates the process groups."""
        if self.context == 1:
            return None
        peers, _ = made_once(("context", self.context), lambda: dist.new_subgroups(self.context, timeout=timeout))
        return ContextGroup(peers, self.rank % self.context, self.context)


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that split one micro-batch's tokens. Its collectives have gradients."""

    peers: Any
    rank: int
    size: int

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """`parts` has one for each rank along its first dimension. So has the result, from each rank."""
        return _AllToAll.apply(parts, self.peers)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return _Sum.apply(tensor, self.peers)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, peers: Any) -> torch.Tensor:
        ctx.peers, received = peers, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=peers)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, ctx.peers), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, peers: Any) -> torch.Tensor:
        ctx.peers, total = peers, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=peers)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, ctx.peers), None
