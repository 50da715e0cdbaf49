"""The interface between a loss and the rest of training. Engines, the loop and the reporter know no loss by name."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import nn

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import LOSS_WEIGHT, Row
from distrain.models.language_model import LanguageModel, Predictions
from distrain.objectives.moe_balance import Balancing
from distrain.objectives.multi_token import MultiTokenLoss
from distrain.recipe import ObjectiveConfig, RolloutConfig
from distrain.runtime.host_copy import HostCopy
from distrain.runtime.world import World

Counts = Mapping[str, float]  # of a whole step, over all ranks: `tokens`, and what `Objective.count` returns
Teacher = Callable[[MicroBatch], Predictions]  # a function, so that no engine takes its weights for the student's
STEP_FIELDS = (
    "step",
    "loss",
    "grad_norm",
    "lr",
    "skipped",
    "tokens",
    "total_tokens",
    "step_time",
    "tokens_per_s",
    "peak_memory_gib",
    "mfu",
    "flops",
)
TAKEN_NAMES = (*STEP_FIELDS, "skipped_because", "expert_load", "rollouts")  # no metric of the user's may have one
_STEP_LOSS = "sum of the micro-batches' losses"
_LARGEST_EXPONENT = 700  # past it, `math.exp` overflows


@dataclass(frozen=True)
class Sums:
    """An objective's named sums, added up over all micro-batches and ranks. Only reading them waits for the device."""

    names: list[str]
    experts_by_layer: list[int]
    on_host: HostCopy
    loss_on_device: torch.Tensor  # without the balancing terms

    @functools.cached_property
    def values(self) -> dict[str, float]:
        return dict(zip(self.names, self.on_host.read()[: len(self.names)].tolist(), strict=True))

    @functools.cached_property
    def expert_counts(self) -> list[torch.Tensor]:
        """How often each expert was chosen; a tensor for each MoE layer."""
        return list(self.on_host.read().long().split([len(self.names), *self.experts_by_layer])[1:])

    @property
    def loss(self) -> float:
        return self.values[_STEP_LOSS]

    @property
    def are_finite(self) -> bool:
        return all(map(math.isfinite, self.values.values()))


class Objective(nn.Module, ABC):
    """A training loss on a language model, plus the MoE balancing terms. This is the module that engines wrap.

    A subclass says what it counts in rows, and returns a micro-batch's sum divided by the whole step's count. The
    gradients of all micro-batches then add up to that of the step's mean, however the step is split. What it needs
    from the rest of distrain is its `ObjectiveTraits`, in recipe/objective_keys.py.
    """

    knows_its_metrics: ClassVar[bool] = True  # whether `step_metrics` gives all names before any loss has run
    reference_fields: ClassVar[tuple[str, ...]] = ()  # the names under which rows carry `reference_scores`

    def __init__(
        self,
        language_model: LanguageModel,
        balancing: Balancing,
        settings: ObjectiveConfig,
        teacher: Teacher | None = None,
        rollout: RolloutConfig | None = None,
    ) -> None:
        """`teacher` runs the frozen model that the traits name as `live_model`. `rollout` is how rows are sampled."""
        super().__init__()
        self.language_model, self.balancing, self.settings, self.teacher = language_model, balancing, settings, teacher
        self.rollout = rollout or RolloutConfig()
        self.multi_token = MultiTokenLoss(language_model, settings.mtp_weight) if settings.mtp_weight else None
        self.source_names: Sequence[str] = ()  # those that get a `loss/NAME`
        self._by_source_2S: torch.Tensor | None = None
        self.stand_in: list[Objective] = []  # one that computes the loss for now; in a list, it is no submodule
        self._sums: torch.Tensor | None = None  # one tensor, for one all-reduce and one copy to the host a step
        self._names: list[str] = []
        self._experts_by_layer: list[int] = []
        if hasattr(config := language_model.model.config, "output_router_logits"):
            config.output_router_logits = balancing.method == "model"

    @abstractmethod
    def count(self, rows: Sequence[Row]) -> dict[str, int]:
        """What the loss is a mean over, and `targets`, the learned tokens. The keys are the same for any rows."""

    @abstractmethod
    def loss(self, batch: MicroBatch, counts: Counts) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """This micro-batch's part of the step's loss, and named sums for the metrics."""

    @abstractmethod
    def step_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        """The fields of a step's line in metrics.jsonl, `loss` among them."""

    def all_counts(self, rows: Sequence[Row]) -> dict[str, int]:
        """`count`, and what multi-token prediction counts."""
        return self.count(rows) | (self.multi_token.count(rows) if self.multi_token else {})

    def reference_scores(self, batch: MicroBatch) -> torch.Tensor:
        """For the trait `has_reference`: what the reference model makes of each row, a column for each field."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.settings.traits.has_dropout:
            self.language_model.eval()
        return self

    def is_weighted(self, batch: MicroBatch) -> bool:
        """Whether `loss_weight` applies to this micro-batch. It never does in an evaluation."""
        return self.training and batch.has_field(LOSS_WEIGHT)

    def loss_weights(self, batch: MicroBatch) -> torch.Tensor | None:
        """The `loss_weight` of each learned token, or None where it does not apply."""
        return batch.token_field(LOSS_WEIGHT, 1.0) if self.is_weighted(batch) else None

    @torch.no_grad()
    def add_by_source(self, batch: MicroBatch, losses: torch.Tensor, row: torch.Tensor | None = None) -> None:
        """Takes the losses whose means are the `loss/NAME`: one for each row, or else `row` says whose each is."""
        if not (self.source_names and self.training):
            return
        places = {name: place for place, name in enumerate(self.source_names)}
        source_R = batch.to_device([places.get(each.source or "", len(places)) for each in batch.host_rows])
        terms = torch.stack([losses, torch.ones_like(losses)]).double()
        sums = terms.new_zeros(2, len(places) + 1).index_add_(1, source_R if row is None else source_R[row], terms)
        self._by_source_2S = sums[:, :-1]  # the last is of the rows from no named source

    def eval_metrics(self, sums: Mapping[str, float], counts: Counts) -> dict[str, Any]:
        """The fields of an evaluation's line: a step's, with `eval_` in front."""
        metrics = {f"eval_{name}": value for name, value in self.step_metrics(sums, counts).items()}
        if "cross_entropy" in sums:
            metrics["perplexity"] = math.exp(min(sums["cross_entropy"] / max(counts["targets"], 1), _LARGEST_EXPONENT))
        return metrics | {"eval_tokens": counts["targets"]}

    def eval_metric_names(self) -> list[str]:
        """Before any loss has run, if it `knows_its_metrics`."""
        ones: dict[str, float] = defaultdict(lambda: 1)
        return list(self.eval_metrics(ones, ones))

    def forward(
        self, batch: MicroBatch | Callable[[], None], counts: Counts | None = None, gradient_scale: float = 1.0
    ) -> Any:
        """`gradient_scale` is what the engine will multiply the loss by. Without `counts`, nothing is divided.

        In place of a micro-batch it takes a function to call, for `Engine.run`: engines gather weights for `forward`.
        """
        if callable(batch):
            return batch()
        if self.stand_in:
            return self.stand_in[0].forward(batch, counts, gradient_scale)
        counts = counts or defaultdict(lambda: 1)
        self.language_model.gradient_scale = batch.weight * gradient_scale
        routed: list[MicroBatch] = []  # for the routers of MTP layers, which come last
        if self.multi_token and self.training:
            loss, sums, routed = self.multi_token.added_to(self.loss, batch, counts)
        else:
            loss, sums = self.loss(batch, counts)
        sums = {_STEP_LOSS: loss, **sums}
        expert_counts: list[torch.Tensor] = []
        if (routings := self.language_model.take_routings(batch)) and self.training:
            tokens = max(counts["tokens"], 1)  # a step may have no rows
            batches = [batch] * (len(routings) - len(routed)) + routed
            loss, sums["balance"], expert_counts = self.balancing.add_losses(loss, routings, batches, tokens)
        self._add_to_sums(sums, expert_counts, batch.weight)
        # A non-finite loss makes the gradients non-finite too, so that one check, the engine's, covers both.
        return loss * (batch.weight + 0 * loss.detach())

    @torch.no_grad()
    def _add_to_sums(self, named: dict[str, torch.Tensor], expert_counts: list[torch.Tensor], weight: int) -> None:
        self._names, self._experts_by_layer = list(named), [len(counts_E) for counts_E in expert_counts]
        parts = [torch.stack([value.double() for value in named.values()])]
        if self._by_source_2S is not None:
            self._names += [f"{part} of source {name}" for part in ("sum", "count") for name in self.source_names]
            parts.append(self._by_source_2S.flatten())
            self._by_source_2S = None
        sums = torch.cat([*parts, *expert_counts])
        sums = sums if weight else torch.zeros_like(sums)
        self._sums = sums if self._sums is None else self._sums + sums

    def take_sums(self, world: World) -> Sums:
        """All that was summed since the last call, on all ranks."""
        assert self._sums is not None
        sums, self._sums = world.sum(self._sums), None
        return Sums(self._names, self._experts_by_layer, HostCopy(sums), sums[0])

    def metrics(self, sums: Sums, counts: Counts) -> dict[str, Any]:
        """`step_metrics`, and those of the sources and the routers."""
        metrics = self.step_metrics(sums.values, counts)
        if self.multi_token:
            metrics |= self.multi_token.metrics(metrics["loss"], sums.values, counts)
        for name in self.source_names:
            if count := sums.values.get(f"count of source {name}"):
                metrics[f"loss/{name}"] = sums.values[f"sum of source {name}"] / count
        if sums.expert_counts and counts["tokens"]:
            load = [counts_E * len(counts_E) / counts_E.double().sum() for counts_E in sums.expert_counts]
            metrics["balance_loss"] = sums.values["balance"] / counts["tokens"]
            metrics["expert_load_max"] = max(layer.max().item() for layer in load)
            metrics["expert_load"] = load
        return metrics

    def after_update(self, sums: Sums) -> None:
        """Called once a step, unless the step was skipped."""
        self.balancing.update_router_biases(self.language_model.recorders, sums.expert_counts)
