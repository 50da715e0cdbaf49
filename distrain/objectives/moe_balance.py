"""MoE load balancing: the auxiliary loss, the router z-loss and router biases.

Each term is a sum over tokens, so how a step is split changes nothing.
"""

from dataclasses import dataclass

import torch

from distrain.data.micro_batch import MicroBatch
from distrain.errors import UserError
from distrain.models.stats import ModelStats
from distrain.modules.router import RouterRecorder, Routing
from distrain.recipe import Recipe


@dataclass(frozen=True)
class Balancing:
    """How a run keeps its experts evenly used: the `moe` keys, with `auto` resolved."""

    method: str = "none"
    loss_weight: float = 0.0
    bias_rate: float = 0.0
    z_loss_weight: float = 0.0

    def add_losses(
        self, loss: torch.Tensor, routings: list[Routing], batch: MicroBatch, tokens: float
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """`loss` with the balancing terms, the summed balance loss, and each layer's counts. `tokens` is the step's."""
        balances, z_losses, counts = zip(*(_routing_sums(routing, batch) for routing in routings), strict=True)
        balance = torch.stack(balances).mean()
        if self.method == "loss":
            loss = loss + balance * (self.loss_weight / tokens)
        if self.z_loss_weight:
            loss = loss + torch.stack(z_losses).mean() * (self.z_loss_weight / tokens)
        return loss, balance, list(counts)

    @torch.no_grad()
    def update_router_biases(self, recorders: list[RouterRecorder], counts: list[torch.Tensor]) -> None:
        """Towards even load, by the whole step's counts: down for the busier experts, up for the idler."""
        for recorder, counts_E in zip(recorders, counts, strict=True) if self.bias_rate else ():
            direction_E = torch.sign(counts_E.sum() - counts_E * len(counts_E)).to(recorder.bias, non_blocking=True)
            recorder.bias.add_(direction_E.view_as(recorder.bias), alpha=self.bias_rate)


def choose_balancing(recipe: Recipe, stats: ModelStats) -> Balancing:
    moe, method = recipe.moe, recipe.moe.balance
    if method == "auto":
        moves_biases = stats.has_router_bias and not recipe.model.lora
        method = "none" if not stats.routers_train else "bias" if moves_biases else "loss"
    if method == "model" and recipe.objective.kind != "lm":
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
    )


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
