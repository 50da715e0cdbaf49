"""FSDP2: each layer's weights, gradients and optimizer state are sharded by rows, within groups of ranks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from distrain.data.micro_batch import MicroBatch
from distrain.engines import expert_parallel
from distrain.engines.base import EngineContext
from distrain.engines.torch_optimizer import TorchOptimizerEngine, squared_norm
from distrain.engines.unused_parameters import anchor_if_needed
from distrain.modules.layers import decoder_layers, parameters_outside_layers
from distrain.modules.moe import moe_blocks
from distrain.objectives.causal_lm import Divisors
from distrain.runtime.world import ensure_process_group


class FsdpEngine(TorchOptimizerEngine):
    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        ensure_process_group(self.world)
        self.shard_ranks = context.layout.shard_ranks or self.world.size
        self.expert_ranks = context.layout.expert_parallel or 1
        self.mesh = self._mesh(self.shard_ranks)
        self._shared_out: set[str] = set()  # the names of the tensors of which this rank has only its own experts
        model, matrices = self.lazy_model.model, self.hidden_matrices()
        # Sharding puts new parameters in place of the blueprint's, so they are found again by their paths.
        paths = {self.lazy_model.name_of(p): path for path, p in model.named_parameters() if p.requires_grad}
        outside = parameters_outside_layers(model)
        for layer in decoder_layers(model).values():
            self._fill_and_shard(layer)
        self.lazy_model.fill(outside, self.world.device, context.dtype)
        self.module = self._shard(context.objective, self.mesh)
        anchor_if_needed(context)
        self.sharded: dict[str, Any] = {name: model.get_parameter(path) for name, path in paths.items()}
        with torch.no_grad():
            self.make_optimizer({name: tensor.to_local().detach() for name, tensor in self.sharded.items()}, matrices)

    def _mesh(self, shard_ranks: int, inner_ranks: int = 1) -> DeviceMesh:
        """Neighbouring ranks share out experts, the next ones shard, and the farthest replicate."""
        shape = (self.world.size // (shard_ranks * inner_ranks), shard_ranks, inner_ranks)
        mesh = init_device_mesh(self.world.device.type, shape, mesh_dim_names=("replicate", "shard", "experts"))
        for group in mesh.get_all_groups():
            group.set_timeout(self.timeout)
        return mesh

    @functools.cached_property
    def _experts_mesh(self) -> DeviceMesh:
        return self._mesh(self.shard_ranks // self.expert_ranks, self.expert_ranks)

    def _fill_and_shard(self, layer: nn.Module) -> None:
        shared_out: list[Any] = [block.experts for block in moe_blocks(layer)] if self.expert_ranks > 1 else []
        self._shared_out |= {self.lazy_model.name_of(p) for experts in shared_out for p in experts.parameters()}
        self.lazy_model.fill(layer.parameters(), self.world.device, self.context.dtype, self._own_part)
        for experts in shared_out:
            expert_parallel.share_out(experts, self._experts_mesh.get_group("experts"), self.context.objective.paths)
            self._shard(experts, self._experts_mesh)
        self._shard(layer, self.mesh)

    def _own_part(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if name not in self._shared_out:
            return value
        return value.chunk(self.expert_ranks)[self.world.rank % self.expert_ranks].clone()

    def _shard(self, module: nn.Module, mesh: DeviceMesh) -> Any:
        on_gpu = self.world.device.type == "cuda"
        dtype = None if self.context.dtype == torch.float32 else self.context.dtype
        whole = [parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)]
        sharded = fully_shard(
            module,
            mesh=mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"],
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(on_gpu) if self.context.layout.offload == "all" else OffloadPolicy(),
        )
        for parameter in whole:  # the blueprint still refers to them
            parameter.data = parameter.new_empty(0)
        return sharded

    def accumulate(self, batch: MicroBatch, divisors: Divisors, loss_scale: float, *, last: bool) -> None:
        factor = loss_scale * self.world.size  # FSDP takes the mean over the ranks
        self.module.set_requires_all_reduce(last)  # type: ignore[operator]  # groups talk to each other once a step
        (self.module(batch, divisors, factor) * factor).backward()

    def evaluate(self, batch: MicroBatch) -> None:
        super().evaluate(batch)
        self.module.reshard()  # type: ignore[operator]  # no backward follows that would

    def gradient_norm(self) -> torch.Tensor:
        for name, master in self.masters.items():
            gradient = self.sharded[name].grad
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to_local()
            if name in self._shared_out:  # their mean was taken over fewer ranks than their tokens came from
                master.grad /= self.expert_ranks
        squares = squared_norm([master.grad for master in self.masters.values()]).to(self.world.device)  # type: ignore[misc]
        return (self.world.sum(squares) * self.shard_ranks / self.world.size).sqrt()

    def clear_gradients(self) -> None:
        for name, master in self.masters.items():
            master.grad = self.sharded[name].grad = None

    def start_of(self, name: str) -> int:
        rows, *rest = self.lazy_model.shapes[name]
        holders = self.expert_ranks if name in self._shared_out else 1
        shard, holder = divmod(self.world.rank % self.shard_ranks, holders)
        rows_per_shard = math.ceil(rows // holders / (self.shard_ranks // holders))
        return (holder * (rows // holders) + shard * rows_per_shard) * math.prod(rest)

    def saves(self, name: str) -> bool:
        return self.world.rank < self.shard_ranks

    def on_whole_matrix(self, name: str) -> Callable[..., torch.Tensor]:
        like = self.sharded[name]
        if like.ndim > 2:  # stacked experts are sharded between matrices
            return super().on_whole_matrix(name)

        def gathered(function: Callable[..., torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
            part = rows.to(self.world.device)
            whole = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
            first = self.start_of(name) // like.shape[1]
            return function(whole.full_tensor())[first : first + len(rows)].to(rows.device)

        return gathered
