"""A loss function that is given for one step, as `Trainer.step(rows, loss=...)`."""

from typing import Any

import torch

from distrain.errors import RunError, UserError
from distrain.objectives.base import Objective, Sums
from distrain.objectives.token_objective import Tokens
from distrain.objectives.user_loss import UserLoss
from distrain.runtime.world import World


class GivenLoss(UserLoss):
    """It takes the place of another objective. If the function fails on any rank, all still end their backward passes.

    They then raise its error together, before the update, so that the step can be dropped and the run go on.
    """

    key = "loss"

    def __init__(self, other: Objective, function: Any) -> None:
        super().__init__(other.language_model, other.balancing, other.settings.model_copy(update={"name": function}))
        self.error: Exception | None = None

    def token_losses(self, tokens: Tokens) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        if not self.error:
            try:
                return super().token_losses(tokens)
            except (UserError, RunError) as error:
                self.error = error
        return tokens.logprobs, dict.fromkeys(self.logged, tokens.logprobs)

    def take_sums(self, world: World) -> Sums:
        errors, names = zip(*world.gather((self.error, self.logged)), strict=True)
        self.error = self.error or next(filter(None, errors), None)
        if not self.error and len(set(names)) > 1:
            self.error = self._refusal("logs other names for some rows than for others. Return the same ones for all")
        if self.error:
            raise self.error
        return super().take_sums(world)
