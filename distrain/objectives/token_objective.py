"""The base class of an objective that gives one loss for each learned token."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import LOSS_WEIGHT
from distrain.models.language_model import Predictions
from distrain.objectives.base import Counts
from distrain.objectives.causal_lm import CausalLM


class Tokens:
    """A micro-batch's learned tokens, as a loss function gets them. Each tensor has an entry for each."""

    def __init__(self, predictions: Predictions, batch: MicroBatch) -> None:
        self._predictions, self._whole = predictions, batch.of_whole_rows
        self.logprobs, self.targets = self._whole(predictions.log_probs), self._whole(batch.target_N)
        self.row = self._whole(batch.row_N)  # counted within the micro-batch
        self.fields = TokenFields(batch)

    @functools.cached_property
    def logits(self) -> torch.Tensor:
        """In fp32, over the whole vocabulary. They take memory only if they are asked for."""
        return self._whole(self._predictions.logits_of(slice(None)))


class TokenFields(Mapping[str, torch.Tensor]):
    """The numbers on a micro-batch's rows, at each learned token. A field goes to the device when it is read."""

    def __init__(self, batch: MicroBatch) -> None:
        self._batch = batch
        self._names = [name for name in batch.host_rows[0].fields if all(name in row.fields for row in batch.host_rows)]

    def __getitem__(self, name: str) -> torch.Tensor:
        is_dummy = not self._batch.weight  # its row stands in for any, so it has a 1 in every field
        if not (name in self._names or name == LOSS_WEIGHT or is_dummy):
            raise KeyError(f"the rows have no field {name!r}. Name it in data.fields")
        return self._batch.token_field(name, 1.0, of_whole_rows=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class TokenObjective(CausalLM):
    """The mean of `token_losses` over a step's learned tokens.

    It takes care of `loss_weight`, context parallelism and the metrics, so a subclass writes only that method.
    """

    knows_its_metrics = False
    logged: tuple[str, ...] = ()

    @abstractmethod
    def token_losses(self, tokens: Tokens) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """A loss for each token, and other values for each, whose means are logged. The names never change."""

    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        tokens = Tokens(self.language_model.predict(batch), batch)
        losses_N, logged = self.token_losses(tokens)
        losses_N, self.logged = losses_N.float(), tuple(logged)
        if self.is_weighted(batch):
            losses_N = losses_N * tokens.fields[LOSS_WEIGHT]
        self.add_by_source(batch, losses_N, tokens.row)
        total = losses_N.sum() if batch.weight else tokens.logprobs.sum()  # a dummy batch must stay finite
        sums = {"loss": total, "cross_entropy": -tokens.logprobs.sum()} | {name: logged[name].sum() for name in logged}
        sums = {name: value.float() * batch.share for name, value in sums.items()}
        return sums["loss"] / max(counts["targets"], 1), sums

    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        return {name: sums[name] / max(counts["targets"], 1) for name in ("loss", "cross_entropy", *self.logged)}
