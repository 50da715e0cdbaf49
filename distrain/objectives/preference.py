"""Preference tuning: DPO, IPO, SimPO and ORPO. A row is a pair: the chosen answer's document, then the rejected."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import IGNORE_INDEX, LOSS_WEIGHT, Row
from distrain.objectives.base import Counts, Objective
from distrain.recipe import ObjectiveConfig

_METRICS = ("loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
_ALMOST_CERTAIN = -1e-12  # a mean log-probability of 0 would have infinite odds
_TIE = 1e-5  # a smaller margin is rounding, which must not count as a right choice


class Preference(Objective):
    """The mean over a step's pairs of a loss of their answers' summed log-probabilities."""

    reference_fields = ("reference chosen", "reference rejected")

    def count(self, rows: Sequence[Row]) -> dict[str, int]:
        return {"pairs": len(rows), "targets": sum(row.learned for row in rows)}

    def answer_log_probs(self, batch: MicroBatch) -> torch.Tensor:
        """For each pair, the summed log-probabilities of the chosen and of the rejected answer."""
        log_probs_N = self.language_model.predict(batch).log_probs.double()
        sums_R2 = log_probs_N.new_zeros(2 * batch.rows).index_add(0, batch.document_N, log_probs_N).view(-1, 2)
        return batch.context.sum(sums_R2) if batch.context else sums_R2

    def reference_scores(self, batch: MicroBatch) -> torch.Tensor:
        return self.answer_log_probs(batch)

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        settings, sums_R2 = self.settings, self.answer_log_probs(batch)
        tokens_R2 = batch.to_device([answer_tokens(row) for row in batch.host_rows]).clamp(min=1)
        means_R2 = sums_R2 / tokens_R2
        if not settings.has_reference:
            scores_R2 = means_R2
        elif batch.has_field(self.reference_fields[0]):
            scores_R2 = sums_R2 - torch.stack([batch.row_field(name) for name in self.reference_fields], 1)
        else:  # a dummy batch, or a trial step before the reference pass
            scores_R2 = sums_R2 - sums_R2.detach()
        losses_R = _pair_losses(settings, scores_R2, tokens_R2) - settings.sft_weight * means_R2[:, 0]
        if self.is_weighted(batch):
            losses_R = losses_R * batch.row_field(LOSS_WEIGHT, 1.0)
        self.add_by_source(batch, losses_R)
        chosen_R, rejected_R = (settings.resolved_beta * scores_R2.detach()).unbind(1)
        rewards = (chosen_R, rejected_R, chosen_R - rejected_R, (chosen_R - rejected_R > _TIE).double())
        sums = {name: each.sum() * batch.share for name, each in zip(_METRICS, (losses_R, *rewards), strict=True)}
        return (sums["loss"] / max(counts["pairs"], 1)).float(), sums

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {name: sums[name] / max(counts["pairs"], 1) for name in _METRICS}


def answer_tokens(row: Row) -> list[int]:
    chosen = int((row.labels[: row.starts[-1]] != IGNORE_INDEX).sum())
    return [chosen, row.learned - chosen]


def _pair_losses(settings: ObjectiveConfig, scores_R2: torch.Tensor, tokens_R2: torch.Tensor) -> torch.Tensor:
    """A score is an answer's log-ratio to the reference or, where there is none, its mean log-probability."""
    if settings.kind == "ipo" or settings.length_normalized:
        scores_R2 = scores_R2 / tokens_R2
    beta, margin_R = settings.resolved_beta, scores_R2[:, 0] - scores_R2[:, 1]
    if settings.kind == "ipo":
        return (margin_R - 1 / (2 * beta)).square()
    if settings.kind == "orpo":
        log_odds_R2 = scores_R2 - (-scores_R2.clamp(max=_ALMOST_CERTAIN).expm1()).log()
        return -scores_R2[:, 0] - beta * F.logsigmoid(log_odds_R2[:, 0] - log_odds_R2[:, 1])
    return -F.logsigmoid(beta * margin_R - (settings.gamma if settings.kind == "simpo" else 0))
