"""The loss of multi-token prediction, which `objective.mtp_weight` adds to an objective's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import LOSS_WEIGHT, Row
from distrain.kernels.linear_cross_entropy import LogitTransform
from distrain.models.language_model import LanguageModel
from distrain.models.mtp_forward import MtpForward, shifted
from distrain.modules.moe import moe_blocks
from distrain.modules.mtp import mtp_layers

Named = dict[str, torch.Tensor]
_TARGETS, _ADDED = "targets at MTP depth {}", "what MTP adds to the loss"


class MultiTokenLoss:
    """The mean, over the depths, of each one's mean cross-entropy. Depth k predicts the token k after the next."""

    def __init__(self, language_model: LanguageModel, weight: float) -> None:
        self.language_model, self.weight = language_model, weight
        self._routers = [len(moe_blocks(layer)) for layer in mtp_layers(language_model.model)]
        self.depths = range(1, len(self._routers) + 1)

    def count(self, rows: Sequence[Row]) -> dict[str, int]:
        return {_TARGETS.format(depth): sum(shifted(row, depth).learned for row in rows) for depth in self.depths}

    def added_to(
        self, own_loss: Callable[..., tuple[torch.Tensor, Named]], batch: MicroBatch, counts: Mapping[str, float]
    ) -> tuple[torch.Tensor, Named, list[MicroBatch]]:
        """What `own_loss` returns with this loss added, and the tokens that each router in the MTP layers saw."""
        forward = MtpForward(self.language_model.model_forward)
        with forward.recording():
            loss, sums = own_loss(batch, counts)
        weighted, plain, routed = [], [], []
        with self.language_model.autocast(batch.input_ids_BL.device):
            for depth, (ahead, hidden_ND) in enumerate(forward.by_depth(batch), 1):
                divisor = max(counts[_TARGETS.format(depth)], 1) * len(self.depths)
                total, losses_N = self._cross_entropy(hidden_ND, ahead, self.weight / divisor)
                weighted.append(total * (self.weight / divisor))
                plain.append(losses_N.sum() / divisor)
                routed += [ahead] * self._routers[depth - 1]
        added = torch.stack(weighted).sum()
        return loss + added, sums | {_ADDED: added, "mtp_loss": torch.stack(plain).sum()}, routed

    def _cross_entropy(
        self, hidden_ND: torch.Tensor, ahead: MicroBatch, factor: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum under `loss_weight`, which must be multiplied by exactly `factor`, and each token's without it.

        As in transformers' speculative decoding, these logits get no scale or soft-cap.
        """
        model, head = self.language_model, self.language_model.model.get_output_embeddings()
        weights_N = ahead.token_field(LOSS_WEIGHT, 1.0) if ahead.has_field(LOSS_WEIGHT) else None
        if not model.chunked_head:
            losses_N = F.cross_entropy(head(hidden_ND).float(), ahead.target_N, reduction="none")
            return (losses_N if weights_N is None else losses_N * weights_N).sum(), losses_N
        chunked = replace(model.chunked_head, transform=LogitTransform())
        losses_N = torch.empty_like(ahead.target_N, dtype=torch.float32)
        expected = model.gradient_scale * factor
        return chunked.loss(hidden_ND, head, ahead.target_N, expected, weights_N, losses_N), losses_N

    def metrics(self, loss: float, sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
        """The fields that change in a step's line, whose `loss` was the objective's own."""
        metrics = {"loss": loss + sums[_ADDED], "mtp_loss": sums["mtp_loss"]}
        if "cross_entropy" in sums:
            metrics["cross_entropy"] = sums["cross_entropy"] / max(counts["targets"], 1)
        return metrics
