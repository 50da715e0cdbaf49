"""The next-token loss, for pretraining and supervised fine-tuning (SFT)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import Row
from distrain.errors import UserError
from distrain.kernels.linear_cross_entropy import LossOfLogits
from distrain.objectives.base import Counts, Objective


class CausalLM(Objective):
    """The mean cross-entropy of a step's learned tokens."""

    def count(self, rows: Sequence[Row]) -> dict[str, int]:
        return {"targets": sum(row.learned for row in rows)}

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        targets = max(counts["targets"], 1)
        if self.balancing.method == "model" and self.training:
            loss, cross_entropy = self._models_own_loss(batch, targets)
            return loss, {"loss": cross_entropy, "cross_entropy": cross_entropy}
        total, cross_entropy = self.summed_loss(batch, targets)
        return total / targets, {"loss": total, "cross_entropy": cross_entropy}

    def summed_loss(
        self, batch: MicroBatch, divisor: float, loss_of: LossOfLogits | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`LanguageModel.summed_loss` under `loss_weight`, and the same sum without the weights, for the metrics."""
        weights_N = self.loss_weights(batch)
        if weights_N is None and not self.source_names:
            total = self.language_model.summed_loss(batch, divisor, loss_of)
            return total, total
        losses_N = torch.empty_like(batch.target_N, dtype=torch.float32)
        total = self.language_model.summed_loss(batch, divisor, loss_of, weights_N, losses_N)
        self.add_by_source(batch, losses_N if weights_N is None else losses_N * weights_N, batch.row_N)
        return total, losses_N.sum()

    def _models_own_loss(self, batch: MicroBatch, targets: float) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.language_model.output(batch, labels=batch.labels_BL)
        losses_N = F.cross_entropy(batch.learned(output.logits).float(), batch.target_N, reduction="none")
        self.add_by_source(batch, losses_N, batch.row_N)
        cross_entropy = losses_N.sum()
        if getattr(output, "loss", None) is not None:
            return output.loss * len(batch.target_N) / targets, cross_entropy
        if getattr(output, "aux_loss", None) is None:
            raise UserError("moe.balance=model needs a forward that, given labels, returns loss or aux_loss.")
        aux_loss = output.aux_loss * (self.balancing.loss_weight * len(batch.target_N))
        return (cross_entropy + aux_loss) / targets, cross_entropy

    def eval_metric_names(self) -> list[str]:
        *names, tokens = super().eval_metric_names()
        return list(dict.fromkeys([*names, "perplexity", tokens]))

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {"loss": sums["loss"] / max(counts["targets"], 1)}


@torch.no_grad()
def has_loss_of_its_own(model: Any, device: torch.device) -> bool:
    """Whether a model's `forward`, in training and given labels, returns another loss than a plain cross-entropy.

    A subclass that changes the logits may leave its parent's loss beside them, which is that of the head's output.
    """
    ids_BL, head = torch.arange(8, device=device)[None], model.get_output_embeddings() or nn.Identity()
    of_the_head: list[torch.Tensor] = []
    try:
        with head.register_forward_hook(lambda _, __, logits_BLV: of_the_head.append(logits_BLV.clone())):
            output = model.train()(input_ids=ids_BL, labels=ids_BL)
    except Exception:  # it need not take labels
        return False
    finally:
        model.eval()
    if isinstance(getattr(output, "aux_loss", None), torch.Tensor):
        return True
    if (loss := getattr(output, "loss", None)) is None:
        return False
    all_logits = [output.logits, *(logits for logits in of_the_head if logits.shape == output.logits.shape)]
    plain = [F.cross_entropy(logits_BLV[0, :-1].float(), ids_BL[0, 1:]) for logits_BLV in all_logits]
    return not any(torch.allclose(loss.float(), each, rtol=1e-5, atol=0) for each in plain)
