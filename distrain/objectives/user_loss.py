"""The user's own loss: a function that gives one loss for each learned token."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from distrain.data.micro_batch import MicroBatch
from distrain.errors import UserError
from distrain.models.language_model import LanguageModel, Predictions
from distrain.objectives.base import STEP_FIELDS, Counts
from distrain.objectives.causal_lm import CausalLM
from distrain.objectives.moe_balance import Balancing
from distrain.recipe.classes import UserFunction

_OWN_SUMS = ("cross_entropy", "balance")


class Tokens:
    """A micro-batch's learned tokens, as the user's loss function gets them. Each tensor has an entry for each."""

    def __init__(self, predictions: Predictions, batch: MicroBatch) -> None:
        self._predictions, self._whole = predictions, batch.of_whole_rows
        self.logprobs, self.targets = self._whole(predictions.log_probs), self._whole(batch.target_N)
        self.row = self._whole(batch.row_BL.flatten()[batch.predictor_N])  # counted within the micro-batch

    @functools.cached_property
    def logits(self) -> torch.Tensor:
        """In fp32, over the whole vocabulary. They take memory only if they are asked for."""
        return self._whole(self._predictions.logits_of(slice(None)))


class UserLoss(CausalLM):
    """The mean of the user's function over a step's learned tokens."""

    def __init__(self, language_model: LanguageModel, balancing: Balancing, function: UserFunction) -> None:
        super().__init__(language_model, balancing)
        self.function = function
        self.logged: list[str] | None = None

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        tokens = Tokens(self.language_model.predict(batch), batch)
        losses_N, logged = self._checked(self.function(tokens), tokens)
        total = losses_N.float().sum() if batch.weight else tokens.logprobs.sum()  # a dummy batch must stay finite
        sums = {"loss": total, "cross_entropy": -tokens.logprobs.sum()} | {name: logged[name].sum() for name in logged}
        sums = {name: value.float() * batch.share for name, value in sums.items()}
        return sums["loss"] / max(counts["targets"], 1), sums

    def _checked(self, result: Any, tokens: Tokens) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses_N, logged = result if is_pair else (result, dict[str, Any]())
        for name, values in [("the loss", losses_N), *logged.items()]:
            if not isinstance(values, torch.Tensor) or values.shape != tokens.logprobs.shape:
                found = f"of shape {list(values.shape)}" if isinstance(values, torch.Tensor) else type(values).__name__
                raise self._refusal(f"gives {name} as {found}. Return one value for each token, as tokens.logprobs has")
        if tokens.logprobs.requires_grad and not losses_N.requires_grad:
            raise self._refusal("gives a loss without a gradient. Compute it from tokens.logprobs or tokens.logits")
        if taken := [name for name in logged if not isinstance(name, str) or name in (*STEP_FIELDS, *_OWN_SUMS)]:
            raise self._refusal(f"logs {taken[0]!r}, which cannot be a metric's name here. Choose another")
        self.logged = sorted(logged) if self.logged is None else self.logged
        if sorted(logged) != self.logged:
            raise self._refusal("logs other names than it did before. Return the same ones every time")
        return losses_N, {name: logged[name] for name in self.logged}

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"objective.name: {self.function.name} {problem}.")

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {
            name: sums[name] / max(counts["targets"], 1) for name in ("loss", "cross_entropy", *(self.logged or ()))
        }
