"""The user's own loss: a function that gives one loss for each learned token."""

from collections.abc import Mapping
from typing import Any

import torch

from distrain.errors import UserError
from distrain.objectives.base import TAKEN_NAMES
from distrain.objectives.token_objective import TokenObjective, Tokens
from distrain.recipe.classes import UserFunction

_OWN_SUMS = ("cross_entropy", "balance")


class UserLoss(TokenObjective):
    """The mean of the function in `objective.name` over a step's learned tokens. What it returns is checked."""

    key = "objective.name"  # where the user gave the function

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.function = UserFunction(self.settings.name, self.key)
        self._first_logged: list[str] | None = None

    def token_losses(self, tokens: Tokens) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        result = self.function(tokens)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses_N, logged = result if is_pair else (result, dict[str, Any]())
        for name, values in [("the loss", losses_N), *logged.items()]:
            if not isinstance(values, torch.Tensor) or values.shape != tokens.logprobs.shape:
                found = f"of shape {list(values.shape)}" if isinstance(values, torch.Tensor) else type(values).__name__
                raise self._refusal(f"gives {name} as {found}. Return one value for each token, as tokens.logprobs has")
        if tokens.logprobs.requires_grad and not losses_N.requires_grad:
            raise self._refusal("gives a loss without a gradient. Compute it from tokens.logprobs or tokens.logits")
        if taken := [name for name in logged if not isinstance(name, str) or name in (*TAKEN_NAMES, *_OWN_SUMS)]:
            raise self._refusal(f"logs {taken[0]!r}, which cannot be a metric's name here. Choose another")
        self._first_logged = sorted(logged) if self._first_logged is None else self._first_logged
        if sorted(logged) != self._first_logged:
            raise self._refusal("logs other names than it did before. Return the same ones every time")
        return losses_N, {name: logged[name] for name in self._first_logged}

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self.key}: {self.function.name} {problem}.")
