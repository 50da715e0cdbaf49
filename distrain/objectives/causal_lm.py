"""What is minimised: a micro-batch's part of the step's loss. Engines wrap this module, and the model within it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import IGNORE_INDEX
from distrain.errors import UserError
from distrain.kernels import linear_cross_entropy
from distrain.kernels.base import KernelConfig, call, configure
from distrain.kernels.compilation import compiled
from distrain.modules.moe import experts_chosen, moe_blocks
from distrain.modules.router import RouterRecorder
from distrain.objectives.moe_balance import Balancing, routing_sums
from distrain.runtime.world import World


@dataclass(frozen=True)
class Divisors:
    """The whole step's counts, over all ranks."""

    targets: float = 1
    tokens: float = 1


@dataclass(frozen=True)
class Totals:
    """Sums over all ranks and micro-batches."""

    cross_entropy: float
    balance: float
    expert_counts: list[torch.Tensor]  # a tensor for each MoE layer


class Objective(nn.Module):
    def __init__(
        self, model: Any, paths: KernelConfig, balancing: Balancing, dtype: torch.dtype, max_length: int
    ) -> None:
        super().__init__()
        self.model, self.paths, self.balancing = model, paths, balancing
        self.dtype, self.max_length = dtype, max_length
        self.recorders = [RouterRecorder(block, experts_chosen(model.config)) for block in moe_blocks(model)]
        self.head = linear_cross_entropy.LinearCrossEntropy(paths.head, dtype) if paths.head else None
        if self.head and paths.compile:
            self.head.kernel = compiled(linear_cross_entropy.loss_and_gradient)
        self._sums: torch.Tensor | None = None
        self._experts_by_layer: list[int] = []
        configure(model, paths)
        if hasattr(model.config, "output_router_logits"):
            model.config.output_router_logits = balancing.method == "model"
        if dtype == torch.bfloat16:  # the residual stream is then in bf16 under every engine, as it is in inference
            model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.to(dtype))

    def forward(self, batch: MicroBatch, divisors: Divisors, expected_gradient: float = 1.0) -> torch.Tensor:
        """`expected_gradient` is what the engine will multiply the result by."""
        device = batch.input_ids_BL.device.type
        with torch.autocast(device, self.dtype, enabled=self.dtype != torch.float32):
            if self.head:
                cross_entropy = minimised = self._chunked(batch, batch.weight * expected_gradient / divisors.targets)
            else:
                cross_entropy, minimised = self._plain(batch)
        balance, z_loss, counts = self._routing_sums(batch, cross_entropy.new_zeros(()))
        loss = minimised / divisors.targets
        if self.balancing.method == "loss":
            loss = loss + balance * (self.balancing.loss_weight / divisors.tokens)
        if self.balancing.z_loss_weight:
            loss = loss + z_loss * (self.balancing.z_loss_weight / divisors.tokens)
        self._add_to_sums([cross_entropy, balance], counts, batch.weight)
        # A non-finite loss makes the gradients non-finite too, so that one check, the engine's, covers both.
        return loss * (batch.weight + 0 * loss.detach())

    def _chunked(self, batch: MicroBatch, expected_gradient: float) -> torch.Tensor:
        assert self.head
        layer = self.model.get_output_embeddings()
        with linear_cross_entropy.intercepted(layer) as taken:
            call(self.model, batch, self.paths, self.max_length)
        hidden_ND = taken[0].flatten(0, -2).index_select(0, batch.predictor_N)
        return self.head.loss(hidden_ND, layer, batch.target_N, expected_gradient)

    def _plain(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed cross-entropy, and the sum to minimise, with the model's own terms if they are asked for."""
        extras = {"labels": _labels(batch)} if self.balancing.method == "model" and self.training else {}
        output = call(self.model, batch, self.paths, self.max_length, **extras)
        logits_NV = output.logits.flatten(0, -2).index_select(0, batch.predictor_N)
        cross_entropy = F.cross_entropy(logits_NV.float(), batch.target_N, reduction="sum")
        if not extras:
            return cross_entropy, cross_entropy
        if getattr(output, "loss", None) is not None:
            return cross_entropy, output.loss * len(batch.target_N)
        if getattr(output, "aux_loss", None) is None:
            raise UserError("moe.balance=model needs a forward that, given labels, returns loss or aux_loss.")
        return cross_entropy, cross_entropy + output.aux_loss * (self.balancing.loss_weight * len(batch.target_N))

    def _routing_sums(
        self, batch: MicroBatch, zero: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """The balance loss and the z-loss as means over the layers, and each layer's counts."""
        routings = [routing for recorder in self.recorders if (routing := recorder.take())]
        if not routings or not self.training:
            return zero, zero, []
        balances, z_losses, counts = zip(*(routing_sums(routing, batch) for routing in routings), strict=True)
        return torch.stack(balances).mean(), torch.stack(z_losses).mean(), list(counts)

    @torch.no_grad()
    def _add_to_sums(self, losses: list[torch.Tensor], counts: list[torch.Tensor], weight: int) -> None:
        self._experts_by_layer = [len(counts_E) for counts_E in counts]
        sums = torch.cat([torch.stack(losses).double(), *counts])
        sums = sums if weight else torch.zeros_like(sums)
        self._sums = sums if self._sums is None else self._sums + sums

    def take_totals(self, world: World) -> Totals:
        """All that was summed since the last call. It waits for the device and for the other ranks."""
        assert self._sums is not None
        sums, self._sums = world.sum(self._sums).cpu(), None
        return Totals(sums[0].item(), sums[1].item(), list(sums[2:].long().split(self._experts_by_layer)))


def _labels(batch: MicroBatch) -> torch.Tensor:
    labels_T = torch.full_like(batch.input_ids_BL, IGNORE_INDEX).flatten()
    return labels_T.index_copy_(0, batch.predictor_N + 1, batch.target_N).view_as(batch.input_ids_BL)
