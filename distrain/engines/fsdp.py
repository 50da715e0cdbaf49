"""PyTorch's FSDP2, with HSDP and expert parallelism."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from distrain.data.micro_batch import MicroBatch
from distrain.engines import expert_parallel
from distrain.engines.base import EngineContext, T
from distrain.engines.memory import FSDP_SHARDS_INTEGERS
from distrain.engines.sharded_reading import gather_parts, read_own_part
from distrain.engines.torch_optimizer import TorchOptimizerEngine, squared_norm
from distrain.engines.unused_parameters import anchor_if_needed
from distrain.modules.in_place import set_value
from distrain.modules.layers import decoder_layers, parameters_outside_layers
from distrain.modules.moe import fused_experts
from distrain.objectives.base import Counts
from distrain.runtime.world import ensure_process_group

_RUNS_BETWEEN_RESETS = 1000  # FSDP lists each layer that runs until the next backward, which a teacher never has


class FsdpEngine(TorchOptimizerEngine):
    """The FSDP engine. It shards weights, gradients and optimizer state along dimension 0, within groups of ranks."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        ensure_process_group(self.world)
        self._runs = 0
        self.mesh = self.dims.mesh(self.world.device.type, self.timeout)
        self._expert_parallel: set[str] = set()  # the names of the tensors of which this rank has only its own experts
        model, matrices = self.lazy_model.model, self.hidden_matrices()
        # Sharding puts new parameters in place of the lazy model's, so they are found again by their paths.
        paths = {self.lazy_model.name_of(p): path for path, p in model.named_parameters() if p.requires_grad}
        outside = parameters_outside_layers(model)
        for layer in decoder_layers(model).values():
            self._fill_and_shard(layer)
        self.lazy_model.fill(outside, self.world.device, context.dtype, self._read)
        self.module = self._shard(context.objective, self.mesh)
        anchor_if_needed(context)
        self.sharded: dict[str, Any] = {name: model.get_parameter(path) for name, path in paths.items()}
        with torch.no_grad():
            masters = {name: tensor.to_local().detach() for name, tensor in self.sharded.items()}
        self.make_optimizer(masters, matrices, self.mesh.get_group("replicate"), self.mesh.get_group("shard"))

    @functools.cached_property
    def _experts_mesh(self) -> DeviceMesh:
        return self.dims.mesh(self.world.device.type, self.timeout, for_experts=True)

    def _fill_and_shard(self, layer: nn.Module) -> None:
        for experts in fused_experts(layer) if self.dims.expert > 1 else ():
            self._divide(experts)
        rest = [parameter for parameter in layer.parameters() if not isinstance(parameter, DTensor)]
        self.lazy_model.fill(rest, self.world.device, self.context.dtype, self._read)
        self._shard(layer, self.mesh)

    def _divide(self, experts: nn.Module) -> None:
        """Gives this rank its own experts. No rank ever holds the others, not even to quantize them."""
        peers = self._experts_mesh.get_group("expert")
        self._expert_parallel |= {self.lazy_model.name_of(parameter) for parameter in experts.parameters()}
        self.lazy_model.fill(experts.parameters(), self.world.device, self.context.dtype, self._read, peers=peers)
        expert_parallel.parallelize(experts, peers, self.objective.language_model.model_forward.experts)
        self._shard(experts, self._experts_mesh)

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Only this rank's rows get values, since sharding drops the rest. What is quantized first needs them all."""
        lazy_model, shape = self.lazy_model, self.lazy_model.shapes[name]
        if name in lazy_model.quantized and name not in self._expert_parallel:
            return gather_parts(read_own_part(lazy_model, name, self.world), shape, dtype, self.world)
        held, own = self._rows_of(name)
        own = held if name in lazy_model.quantized else own
        tensor = torch.empty(len(held), *shape[1:], dtype=dtype, device=self.world.device)
        if own:
            rows = lazy_model.rows(name, own.start, own.stop).to(self.world.device)
            tensor[own.start - held.start : own.stop - held.start] = rows
        return tensor

    def _rows_of(self, name: str) -> tuple[range, range]:
        """The rows that this rank's module has (fewer with expert parallelism), and its own shard of those."""
        count, parts = self.lazy_model.shapes[name][0], self.dims.expert if name in self._expert_parallel else 1
        shard, part = divmod(self.dims.shard_rank, parts)
        held = range(part * count // parts, (part + 1) * count // parts)
        size = math.ceil(len(held) / (self.dims.shard // parts))
        return held, held[shard * size : (shard + 1) * size]

    def _shard(self, module: nn.Module, mesh: DeviceMesh) -> Any:
        on_gpu = self.world.device.type == "cuda"
        dtype = None if self.context.dtype == torch.float32 else self.context.dtype
        whole = [parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)]
        for packed in (parameter for parameter in whole if parameter.element_size() == 1 and not FSDP_SHARDS_INTEGERS):
            set_value(packed, packed.to(dtype or torch.bfloat16))  # either half precision holds a byte exactly
        sharded = fully_shard(
            module,
            mesh=mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"],
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(on_gpu) if self.context.layout.offload == "all" else OffloadPolicy(),
        )
        for parameter in whole:  # the lazy model still refers to them
            parameter.data = parameter.new_empty(0)
        return sharded

    def accumulate(self, batch: MicroBatch, counts: Counts | None, loss_scale: float, *, last: bool) -> None:
        factor = loss_scale * self.dims.data_ranks  # FSDP takes the mean over the ranks
        self.module.set_requires_all_reduce(last)  # type: ignore[operator]  # groups talk to each other once a step
        (self.module(batch, counts, factor) * factor).backward()

    def run(self, work: Callable[[], T]) -> T:
        self._runs += 1
        if not self.masters and self._runs % _RUNS_BETWEEN_RESETS == 0 and torch.__version__ >= "2.13":
            self.module.reset_iter_state()  # type: ignore[operator]
        result = super().run(work)
        if self.masters:  # no backward follows that would. A frozen model's head stays gathered, to be read
            self.module.reshard()  # type: ignore[operator]
        return result

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """With expert parallelism, a rank's experts are whole, and the others stay where they are."""
        modules = [module for module in self.module.modules() if isinstance(module, FSDPModule)]
        try:
            for module in modules:
                module.unshard()
            yield
        finally:
            for module in modules:
                module.reshard()

    def gradient_norm(self) -> torch.Tensor:
        for name, master in self.masters.items():
            gradient = self.sharded[name].grad
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to_local()
            if name in self._expert_parallel:  # their mean was taken over fewer ranks than their tokens came from
                master.grad /= self.dims.expert
        squares = squared_norm([master.grad for master in self.masters.values()])  # type: ignore[misc]
        squares = squares.to(self.world.device, non_blocking=True)  # from the host, where the gradients are offloaded
        return (self.world.sum(squares) / self.dims.replicate).sqrt()

    def clear_gradients(self) -> None:
        for name, master in self.masters.items():
            master.grad = self.sharded[name].grad = None

    def start_of(self, name: str) -> int:
        return self._rows_of(name)[1].start * math.prod(self.lazy_model.shapes[name][1:])

    def saves(self, name: str) -> bool:
        return self.dims.in_first_replica
