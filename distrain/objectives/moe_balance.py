"""MoE load balancing: the auxiliary loss, the router z-loss and router biases.

Each term is a sum over tokens, so how a step is split changes nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from distrain.data.micro_batch import MicroBatch
from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.stats import ModelStats
from distrain.modules.moe import moe_blocks
from distrain.modules.patterns import matches
from distrain.modules.router import RouterRecorder, Routing
from distrain.recipe import Recipe


@dataclass(frozen=True)
class Balancing:
    """How a run keeps its experts evenly used: the `moe` keys, with `auto` resolved."""

    method: str = "none"
    loss_weight: float = 0.0
    bias_rate: float = 0.0
    z_loss_weight: float = 0.0
    frozen_layers: frozenset[int] = frozenset()  # counted among the MoE layers; their router biases stay

    def add_losses(
        self, loss: torch.Tensor, routings: list[Routing], batches: list[MicroBatch], tokens: float
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """`loss` with the balancing terms, the summed balance loss, and each layer's counts.

        `batches` has the tokens that each router saw. `tokens` is the step's.
        """
        balances, z_losses, counts = zip(*map(_routing_sums, routings, batches), strict=True)
        balance = torch.stack(balances).mean()
        if self.method == "loss":
            loss = loss + balance * (self.loss_weight / tokens)
        if self.z_loss_weight:
            loss = loss + torch.stack(z_losses).mean() * (self.z_loss_weight / tokens)
        return loss, balance, list(counts)

    @torch.no_grad()
    def update_router_biases(self, recorders: list[RouterRecorder], counts: list[torch.Tensor]) -> None:
        """Towards even load, by the whole step's counts: down for the busier experts, up for the idler."""
        # The last recorders have no counts if they are those of MTP layers that do not run.
        for layer, (recorder, counts_E) in enumerate(zip(recorders, counts, strict=False) if self.bias_rate else ()):
            if layer in self.frozen_layers:
                continue
            direction_E = torch.sign(counts_E.sum() - counts_E * len(counts_E)).to(recorder.bias, non_blocking=True)
            recorder.bias.add_(direction_E.view_as(recorder.bias), alpha=self.bias_rate)


def choose_balancing(recipe: Recipe, stats: ModelStats, lazy_model: LazyModel) -> Balancing:
    moe = recipe.moe
    method = _automatic_method(recipe, stats) if moe.balance == "auto" else moe.balance
    if method == "model" and not recipe.objective.is_default:
        raise UserError("moe.balance=model trains on the model's own loss, in place of objective.name. Remove one.")
    if not stats.moe_layers and (method in ("loss", "bias") or moe.z_loss_weight):
        raise UserError("moe.balance or moe.z_loss_weight is set, but this model has no routers. Remove them.")
    if method == "bias" and not stats.has_router_bias:
        raise UserError("moe.balance=bias needs an architecture with a router bias, such as deepseek_v3. Use loss.")
    if method == "bias" and recipe.model.lora:
        raise UserError("moe.balance=bias changes the base model, which an adapter cannot hold. Use loss or none.")
    return Balancing(
        method=method,
        loss_weight=moe.balance_weight if method in ("loss", "model") else 0.0,
        bias_rate=moe.bias_rate if method == "bias" else 0.0,
        z_loss_weight=moe.z_loss_weight,
        frozen_layers=frozenset(_frozen_layers(lazy_model, recipe.model.freeze) if method == "bias" else ()),
    )


def _automatic_method(recipe: Recipe, stats: ModelStats) -> str:
    if not stats.routers_train:
        return "none"
    if not stats.has_router_bias or recipe.model.lora:
        return "loss"
    # A bias moves whatever the learning rate, so it would soon undo what a pretrained model has learned.
    has_new_routers = recipe.model.config is not None or recipe.model.upcycle is not None
    return "bias" if has_new_routers else "none"


def _frozen_layers(lazy_model: LazyModel, freeze: Sequence[str]) -> Iterator[int]:
    """The MoE layers in which no weight trains, or whose router bias `model.freeze` covers."""
    for layer, block in enumerate(moe_blocks(lazy_model.model)):
        names = [f"{block.name}.{name}" for name, buffer in block.block.named_buffers() if buffer is block.bias]
        is_named = any(matches(pattern, name) for pattern in freeze for name in names)
        if is_named or not any(weight.requires_grad for weight in block.block.parameters()):
            yield layer


def _routing_sums(routing: Routing, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One layer's balance loss and z-loss, each summed over the batch's tokens, and each expert's count of choices.

    A row's balance loss, E * sum_e(f_e * P_e), times its tokens is the sum over them of E * sum_e(f_e * p_e).
    """
    row_T = batch.row_BL.flatten()
    experts = routing.logits_TE.shape[1]
    is_token_T = row_T < batch.rows
    cell_TK = row_T[:, None] * experts + routing.chosen_TK
    ones_TK = is_token_T[:, None].expand_as(cell_TK).long()
    counts_RE = cell_TK.new_zeros((batch.rows + 1) * experts).scatter_add_(0, cell_TK.flatten(), ones_TK.flatten())
    counts_RE = counts_RE.view(-1, experts)  # the last row is the padding's, and stays zero
    whole_RE = batch.context.sum(counts_RE) if batch.context else counts_RE  # a row may span several ranks
    shares_RE = whole_RE / whole_RE.sum(1, keepdim=True).clamp(min=1)
    balance = experts * (routing.probabilities_TE * shares_RE[row_T]).sum()
    z_loss = (routing.logits_TE.logsumexp(1).square() * is_token_T).sum()
    return balance, z_loss, counts_RE.sum(0)
