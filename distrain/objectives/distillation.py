"""Knowledge distillation: cross-entropy, and the KL divergence from a frozen teacher's next-token distribution."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.objectives.base import Counts
from distrain.objectives.causal_lm import CausalLM


class Distillation(CausalLM):
    """The mean over a step's learned tokens of `(1 - w) * CE + w * T^2 * KL(teacher || student)`."""

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        assert self.teacher
        teacher, sums_2 = self.teacher(batch), torch.zeros(2, device=batch.target_N.device)
        share, temperature = self.settings.kl_weight, self.settings.temperature

        def loss_of(logits_CV: torch.Tensor, chunk: slice) -> torch.Tensor:
            cross_entropy_C = F.cross_entropy(logits_CV, batch.target_N[chunk], reduction="none")
            kl_C = self._kl(teacher.logits_of(chunk), logits_CV)
            sums_2.add_(torch.stack([cross_entropy_C, kl_C]).detach().sum(1))
            return (1 - share) * cross_entropy_C + share * temperature**2 * kl_C

        targets = max(counts["targets"], 1)
        total, _ = self.summed_loss(batch, targets, loss_of)
        return total / targets, {"loss": total, "cross_entropy": sums_2[0], "kl": sums_2[1]}

    def _kl(self, teacher_CV: torch.Tensor, student_CV: torch.Tensor) -> torch.Tensor:
        student_CV, teacher_CV = shared_log_probs(student_CV, teacher_CV, self.settings.temperature)
        return F.kl_div(student_CV, teacher_CV, reduction="none", log_target=True).sum(1)

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {name: sums[name] / max(counts["targets"], 1) for name in ("loss", "cross_entropy", "kl")}


def shared_log_probs(student_CV: torch.Tensor, teacher_CV: torch.Tensor, temperature: float) -> list[torch.Tensor]:
    """From both models' logits, over the ids that both have: models with one tokenizer may pad it to other sizes."""
    shared = min(student_CV.shape[1], teacher_CV.shape[1])
    return [(each[:, :shared] / temperature).log_softmax(1) for each in (student_CV, teacher_CV)]
