"""Knowledge distillation: cross-entropy, and the KL divergence from a frozen teacher's next-token distribution."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch
from distrain.models.language_model import LanguageModel, Predictions
from distrain.objectives.base import Counts
from distrain.objectives.causal_lm import CausalLM
from distrain.objectives.moe_balance import Balancing
from distrain.recipe import ObjectiveConfig

Teacher = Callable[[MicroBatch], Predictions]  # a function, so that no engine takes its weights for the student's


class Distillation(CausalLM):
    """The mean over a step's learned tokens of `(1 - w) * CE + w * T^2 * KL(teacher || student)`."""

    def __init__(
        self, language_model: LanguageModel, balancing: Balancing, config: ObjectiveConfig, teacher: Teacher
    ) -> None:
        super().__init__(language_model, balancing)
        self.teacher, self.temperature = teacher, config.temperature
        self.weights = (1 - config.kl_weight, config.kl_weight * config.temperature**2)

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        teacher, sums_2 = self.teacher(batch), torch.zeros(2, device=batch.target_N.device)

        def loss_of(logits_CV: torch.Tensor, chunk: slice) -> torch.Tensor:
            cross_entropy = F.cross_entropy(logits_CV, batch.target_N[chunk], reduction="sum")
            kl = self._kl(teacher.logits_of(chunk), logits_CV)
            sums_2.add_(torch.stack([cross_entropy, kl]).detach())
            return self.weights[0] * cross_entropy + self.weights[1] * kl

        targets = max(counts["targets"], 1)
        loss = self.language_model.summed_loss(batch, targets, loss_of) / targets
        return loss, {"cross_entropy": sums_2[0], "kl": sums_2[1]}

    def _kl(self, teacher_CV: torch.Tensor, student_CV: torch.Tensor) -> torch.Tensor:
        """Over the ids that both have: two models with one tokenizer may pad their vocabularies differently."""
        shared = min(teacher_CV.shape[1], student_CV.shape[1])
        teacher_CV, student_CV = (
            (each[:, :shared] / self.temperature).log_softmax(1) for each in (teacher_CV, student_CV)
        )
        return F.kl_div(student_CV, teacher_CV, reduction="sum", log_target=True)

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        cross_entropy, kl = (sums[name] / max(counts["targets"], 1) for name in ("cross_entropy", "kl"))
        loss = self.weights[0] * cross_entropy + self.weights[1] * kl
        return {"loss": loss, "cross_entropy": cross_entropy, "kl": kl}
