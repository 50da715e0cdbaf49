"""How the ranks are arranged for data, sharded and expert parallelism."""

from dataclasses import dataclass
from datetime import timedelta

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class ParallelDims:
    """The size of each parallel dimension, and this rank's place in them. The loader and the engines share it.

    There are `replicate` groups of `shard` neighbouring ranks. DDP only replicates, FSDP and ZeRO only shard, and
    HSDP does both. Within a shard group, each `expert` neighbours divide the experts among them.
    """

    replicate: int = 1
    shard: int = 1
    expert: int = 1
    rank: int = 0

    @property
    def data_ranks(self) -> int:
        """How many ranks get different rows. Engines average their gradients over these."""
        return self.replicate * self.shard

    @property
    def data_rank(self) -> int:
        return self.rank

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
        mesh = init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard", "expert"))
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)  # new groups would get torch's default
        return mesh
