"""The optimizer step that DDP and FSDP share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from distrain.checkpoint.format import WEIGHTS, TensorShard, optimizer_key
from distrain.engines.base import Engine
from distrain.engines.layer_norms import LayerNorms, MasterPart
from distrain.modules.layers import parameters_outside_layers
from distrain.modules.moe import moe_blocks
from distrain.optim.build import build_optimizer, is_decayed, parameter_groups, set_lr, state_tensors
from distrain.optim.muon import MuonMatrices
from distrain.runtime.host_copy import HostCopy


class TorchOptimizerEngine(Engine):
    """An engine that clips and steps with a torch optimizer, on the fp32 master weights that this rank holds."""

    masters: dict[str, torch.Tensor]

    def hidden_matrices(self) -> list[str]:
        """What Muon updates: the layers' matrices, but not the routers. Call it before sharding."""
        model = self.lazy_model.model
        routers = [parameter for block in moe_blocks(model) for parameter in block.router.parameters()]
        apart = {id(parameter) for parameter in parameters_outside_layers(model) + routers}
        shapes = self.lazy_model.shapes
        return [
            name
            for name, parameter in self.lazy_model.trainable.items()
            if id(parameter) not in apart and is_decayed(name, shapes[name]) and min(shapes[name][-2:]) > 1
        ]

    def make_optimizer(
        self, masters: dict[str, torch.Tensor], matrices: Sequence[str], replicas: Any, shards: Any = None
    ) -> None:
        """`replicas` and `shards` are the process groups that hold the same masters, and different parts of them."""
        self.masters = masters
        if masters:
            optim, shapes = self.context.recipe.optim, self.lazy_model.shapes
            dtype = torch.bfloat16 if self.context.precision == "bf16" else torch.float32  # fp16 lacks the range
            whole = {masters[name]: shapes[name] for name in matrices}
            for_muon = MuonMatrices(whole, self.world.device, dtype, replicas, shards)
            groups = parameter_groups(self.context.groups, masters)
            # A tensor with few rows leaves some ranks an empty shard, on which bitsandbytes' kernels end the process.
            for group in groups if optim.name != "muon" else ():  # Muon gathers each matrix from all ranks
                group["params"] = [master for master in group["params"] if master.numel()]
            self.optimizer = build_optimizer(optim, groups, for_muon)

    @abstractmethod
    def gradient_norm(self) -> torch.Tensor:
        """Gives every master its reduced gradient, and returns the norm of the whole."""

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def start_of(self, name: str) -> int:
        """Where this rank's part of a tensor begins."""

    @abstractmethod
    def saves(self, name: str) -> bool: ...

    @torch.no_grad()
    def update(
        self, lr: float, loss_scale: float, norm_limit: torch.Tensor | None = None, layers: LayerNorms | None = None
    ) -> float:
        norm = self.gradient_norm() / loss_scale
        norms_2 = torch.stack([norm, norm if norm_limit is None else norm.masked_fill(norm > norm_limit, math.nan)])
        on_host = HostCopy(norms_2)
        set_lr(self.optimizer, lr)
        with layers.measuring(self._own_parts()) if layers else nullcontext():
            self._step_if_finite(norms_2[1], lambda: on_host.read()[1], loss_scale)
        self.after_step()
        return on_host.read()[0].item()

    def _step_if_finite(self, norm: torch.Tensor, on_host: Callable[[], torch.Tensor], loss_scale: float) -> None:
        if self.optimizer.defaults.get("fused"):
            is_offloaded = next(iter(self.masters.values())).device != norm.device
            self._fused_step(on_host() if is_offloaded else norm, loss_scale)
        elif math.isfinite(on_host().item()):
            if (factor := self._gradient_factor(on_host(), loss_scale).item()) != 1:
                torch._foreach_mul_([master.grad for master in self.masters.values()], factor)  # type: ignore[misc]
            self.optimizer.step()

    def _own_parts(self) -> Iterator[MasterPart]:
        for name, master in self.masters.items():
            if self.saves(name) and master.grad is not None:
                yield MasterPart(name, master, master.grad)

    def after_step(self) -> None:
        """The rest of an update's work on the device, which is queued before the host waits for the norm."""
        self.clear_gradients()

    def _fused_step(self, norm: torch.Tensor, loss_scale: float) -> None:
        """The kernel itself clips and skips, through the two tensors that `torch.amp.GradScaler` would give it."""
        optimizer: Any = self.optimizer
        optimizer.grad_scale = self._gradient_factor(norm, loss_scale).reciprocal().float()
        optimizer.found_inf = norm.isfinite().logical_not().float()
        optimizer.step()

    def _gradient_factor(self, norm: torch.Tensor, loss_scale: float) -> torch.Tensor:
        """It undoes the loss scale, and clips."""
        limit = self.context.recipe.optim.max_grad_norm or math.inf
        return (limit / (norm + 1e-6)).clamp(max=1) / loss_scale

    def trained_shards(self, *, saving: bool) -> Iterator[TensorShard]:
        for name, master in self.masters.items():
            if (saving and not self.saves(name)) or not master.numel():
                continue
            shape, start = tuple(self.lazy_model.shapes[name]), self.start_of(name)
            yield TensorShard(WEIGHTS + name, shape, start, master.detach().view(-1))
            for key, state in state_tensors(self.optimizer.state.get(master, {})):
                if state.shape == master.shape:
                    yield TensorShard(optimizer_key(key, name), shape, start, state.view(-1))
                else:  # the 8-bit optimizer's scales and code books; each parameter has the same books
                    values = state.clone() if saving else state
                    yield TensorShard(optimizer_key(key, name), tuple(state.shape), 0, values.view(-1))


def squared_norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    if gradients[0].device.type == "cpu":  # there, `norm` adds in a plain loop: slow, and off by 1e-4 on an embedding
        return torch.stack([gradient.view(-1) @ gradient.view(-1) for gradient in gradients]).double().sum()
    return torch.stack(torch._foreach_norm(list(gradients))).double().square().sum()
