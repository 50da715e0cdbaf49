"""The objectives that learn from the model's own samples: GRPO and its relatives, and on-policy distillation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import Row
from distrain.objectives.base import Counts, Objective
from distrain.objectives.causal_lm import CausalLM
from distrain.objectives.distillation import shared_log_probs

# The fields of a sample's row.
ADVANTAGE = "advantage"
SAMPLER_LOG_PROB = "sampler_log_prob"  # of each sampled token
MOST_IMPORTANCE = 3.0  # the cap on a token's importance weight


def count_samples(rows: Sequence[Row]) -> dict[str, int]:
    """The divisors of a step. A batch source that leaves some samples out of its rows gives these for all of them."""
    return {"samples": len(rows), "sampled_tokens": sum(row.learned for row in rows)}


class Grpo(Objective):
    """The policy gradient: each sampled token's loss is `-advantage * logprob`, plus `beta` times a KL estimate.

    The samples are those of the current weights, so the ratio that PPO clips is always 1.
    """

    knows_its_metrics = False  # an evaluation's are the rewards'

    def count(self, rows: Sequence[Row]) -> dict[str, int]:
        return {"targets": sum(row.learned for row in rows)} | count_samples(rows)

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        reference_N = self._reference_log_probs(batch)  # first, since the routers record the latest pass
        log_probs_N = self.language_model.predict(batch).log_probs_at(self.rollout.temperature)
        gaps_N = log_probs_N.detach() - batch.token_field(SAMPLER_LOG_PROB)
        losses_N = -batch.token_field(ADVANTAGE) * log_probs_N
        if self.rollout.server:  # its probabilities differ a little from the model's
            losses_N = losses_N * gaps_N.exp().clamp(max=MOST_IMPORTANCE)
        sums = {"sampler_gap": gaps_N.abs().sum()}
        if reference_N is not None:
            kl_N = _kl_estimate(log_probs_N, reference_N)
            losses_N, sums["kl"] = losses_N + self.settings.resolved_beta * kl_N, kl_N.sum()
        if (weights_N := self.loss_weights(batch)) is not None:
            losses_N = losses_N * weights_N
        self.add_by_source(batch, losses_N, batch.row_N)
        if self.settings.average == "samples":
            losses_N = losses_N / batch.to_device([row.learned for row in batch.host_rows])[batch.row_N]
        total = losses_N.sum() if batch.weight else log_probs_N.sum()  # a dummy batch must stay finite
        return total / self._divisor(counts), {"loss": total} | sums

    @torch.no_grad()
    def _reference_log_probs(self, batch: MicroBatch) -> torch.Tensor | None:
        return self.teacher(batch).log_probs_at(self.rollout.temperature) if self.teacher else None

    def _divisor(self, counts: Counts) -> float:
        samples = counts["samples"]
        divisors = {"tokens": counts["sampled_tokens"], "samples": samples}
        return max(divisors.get(self.settings.average, samples * self.rollout.max_new_tokens), 1)

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        means = {name: sums[name] / max(counts["targets"], 1) for name in ("sampler_gap", "kl") if name in sums}
        return {"loss": sums["loss"] / self._divisor(counts)} | means


def _kl_estimate(log_probs_N: torch.Tensor, reference_N: torch.Tensor) -> torch.Tensor:
    """Schulman's k3. The ratio is 1, but its gradient accounts for the samples' dependence on the weights."""
    difference_N, ratio_N = reference_N - log_probs_N, (log_probs_N - log_probs_N.detach()).exp()
    return (difference_N.expm1() - difference_N) * ratio_N


class OnPolicyDistillation(CausalLM):
    """The mean over the sampled positions of `KL(student || teacher)`, with both heads in chunks."""

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        assert self.teacher
        teacher, temperature = self.teacher(batch), self.rollout.temperature
        sampled_N = batch.token_field(SAMPLER_LOG_PROB)
        gaps_N = torch.zeros_like(sampled_N)

        def loss_of(logits_CV: torch.Tensor, chunk: slice) -> torch.Tensor:
            scaled_CV = logits_CV.detach() / temperature
            drawn_C = scaled_CV.gather(1, batch.target_N[chunk, None])[:, 0] - scaled_CV.logsumexp(1)
            gaps_N[chunk] = drawn_C - sampled_N[chunk]
            student_CV, teacher_CV = shared_log_probs(logits_CV, teacher.logits_of(chunk), temperature)
            return (student_CV.exp() * (student_CV - teacher_CV)).sum(1)

        targets = max(counts["targets"], 1)
        total, kl = self.summed_loss(batch, targets, loss_of)
        return total / targets, {"loss": total, "kl": kl, "sampler_gap": gaps_N.abs().sum()}

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {name: sums[name] / max(counts["targets"], 1) for name in ("loss", "kl", "sampler_gap")}

    def eval_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        """Without `sampler_gap`: a greedy sample's log-probabilities are at another temperature."""
        return {name: value for name, value in super().eval_metrics(sums, counts).items() if "sampler_gap" not in name}
