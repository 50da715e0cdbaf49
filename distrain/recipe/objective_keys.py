"""The recipe's `objective` keys, and the table of objectives. The docstrings of keys are docs/reference.md's text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from distrain.recipe.classes import reference_to
from distrain.recipe.metric_names import Mode
from distrain.recipe.section import (
    AS_REFERENCE,
    Amount,
    Fraction,
    Function,
    OneOrMany,
    PathText,
    PositiveAmount,
    Section,
    is_function,
)


@dataclass(frozen=True)
class ObjectiveTraits:
    """What an objective needs. The rest of distrain reads these, and knows no objective by name."""

    implementation: str  # `module:Class`, a subclass of `Objective` in a module of distrain/objectives/
    keys: tuple[str, ...] = ()  # the `objective` keys that it reads
    # The shape of its rows. Running text counts as examples. Of prompts, it learns from the model's own samples.
    rows: Literal["examples", "pairs", "prompts"] = "examples"
    fields: tuple[str, ...] = ()  # the numbers that every row must have, by their names in the data
    reads_data_fields: bool = False  # whether it also reads those that `data.fields` names
    # The key that names a frozen model, which runs beside it at each step. A reference defaults to the starting model.
    live_model: Literal["teacher", "reference"] | None = None
    has_reference: bool = False  # whether a frozen model scores each row before step 1: `Objective.reference_scores`
    has_dropout: bool = True
    beta: float = 0.1  # the default of `objective.beta`
    lr: float = 1e-4  # the default for full weights
    adapter_lr: float = 1e-4
    samples: int = 8  # the default of `rollout.samples`
    best_metric: str = "eval_loss"  # the default of `train.best.metric`
    ruinous_lr_factor: float | None = None  # more than this many times the default gets a warning
    modes: Mapping[str, Mode] = field(default_factory=dict)  # of the metrics whose names do not tell
    describe: Callable[["ObjectiveConfig"], str] = lambda config: reference_to(config.name)  # for the opening lines
    refine: Callable[[Self, "ObjectiveConfig"], Self] = lambda traits, _: traits  # for needs that follow from its keys


def _describe_preference(config: "ObjectiveConfig") -> str:
    reference = f", reference: {config.reference or 'the starting model'}" if config.has_reference else ""
    return f"{config.kind}, beta {config.resolved_beta:g}{reference}"


def _describe_grpo(config: "ObjectiveConfig") -> str:
    names = ", ".join(reference_to(reward).rpartition(":")[2] for reward in config.rewards)
    kl = f", beta {config.beta:g}, reference: {config.reference or 'the starting model'}" if config.beta else ""
    return f"grpo, rewarded by {names}, averaged over {config.average}{kl}"


def _with_a_reference(traits: ObjectiveTraits, config: "ObjectiveConfig") -> ObjectiveTraits:
    return replace(traits, keys=(*traits.keys, "reference"), live_model="reference") if config.beta else traits


_ON_POLICY_DISTILLATION = ObjectiveTraits(
    "on_policy:OnPolicyDistillation",
    keys=("teacher", "teacher_quantize", "on_policy"),
    rows="prompts",
    live_model="teacher",
    has_dropout=False,
    lr=1e-5,
    samples=1,
    describe=lambda config: f"on-policy distillation from {config.teacher}",
)
_PREFERENCE = ObjectiveTraits(
    "preference:Preference",
    keys=("beta", "sft_weight"),
    rows="pairs",
    has_dropout=False,
    lr=1e-6,
    adapter_lr=1e-5,
    ruinous_lr_factor=20,
    modes={"reward_accuracy": "max", "reward_margin": "max", "reward_chosen": "max", "reward_rejected": "min"},
    describe=_describe_preference,
)
_TRAITS = {
    "lm": ObjectiveTraits("causal_lm:CausalLM"),
    "dpo": replace(_PREFERENCE, keys=(*_PREFERENCE.keys, "reference", "length_normalized"), has_reference=True),
    "ipo": replace(_PREFERENCE, keys=(*_PREFERENCE.keys, "reference"), has_reference=True),
    "simpo": replace(_PREFERENCE, keys=(*_PREFERENCE.keys, "gamma"), beta=2.0),
    "orpo": _PREFERENCE,
    "distill": ObjectiveTraits(
        "distillation:Distillation",
        keys=("teacher", "teacher_quantize", "kl_weight", "temperature", "on_policy"),
        live_model="teacher",
        describe=lambda config: f"distillation from {config.teacher}",
        refine=lambda traits, config: _ON_POLICY_DISTILLATION if config.on_policy else traits,
    ),
    "grpo": ObjectiveTraits(
        "on_policy:Grpo",
        keys=("rewards", "reward_weights", "scale_rewards", "average", "beta"),
        rows="prompts",
        has_dropout=False,
        beta=0.0,
        lr=1e-6,
        adapter_lr=1e-5,
        best_metric="eval_reward",
        describe=_describe_grpo,
        refine=_with_a_reference,
    ),
}
_OF_A_FUNCTION = ObjectiveTraits("user_loss:UserLoss", reads_data_fields=True)


def _name_or_function(value: Any) -> Any:
    if is_function(value):
        return value
    if str(value).lower() not in _TRAITS:
        raise ValueError(f'is {value!r}; use {", ".join(_TRAITS)}, a function, or "file.py:function"')
    return value.lower()


class ObjectiveConfig(Section):
    """The `objective` keys: the loss that training minimises."""

    name: Annotated[Any, AfterValidator(_name_or_function), AS_REFERENCE] = "lm"
    """`lm` is the next-token loss. `dpo`, `ipo`, `simpo` and `orpo` learn from preference pairs, `distill` from a
    teacher, and `grpo` from rewards. A function, or `"file.py:function"`, is your own loss for each learned token."""
    rewards: Annotated[tuple[Function, ...], OneOrMany] = ()
    """The functions, or `"file.py:function"`, that score the samples of `grpo`. They have TRL's signature."""
    reward_weights: Annotated[tuple[float, ...], OneOrMany] | None = None
    """A weight for each of them. Null: all are 1."""
    scale_rewards: bool = True
    """Divide an advantage by the standard deviation of its group's rewards."""
    average: Literal["tokens", "samples", "constant"] = "tokens"
    """What `grpo` divides a step's summed loss by: its sampled `tokens` (DAPO), or a `constant`, its samples times
    `rollout.max_new_tokens` (Dr. GRPO). `samples` is the mean of each sample's mean (GRPO, GSPO)."""
    beta: Amount | None = None
    """The scale of a preference loss's rewards, or the weight of `grpo`'s KL divergence from the reference. Null: 2 for
    `simpo`, 0 for `grpo`, else 0.1."""
    gamma: Amount = 0.5
    """The reward margin that `simpo` aims at."""
    length_normalized: bool = False
    """`dpo` divides each answer's log-probability by its tokens."""
    sft_weight: Amount = 0.0
    """Add this much of the chosen answer's mean cross-entropy to a preference loss."""
    reference: PathText | None = None
    """The reference model of `dpo`, `ipo` and `grpo`. Null: the model that the run started from, with its adapter."""
    teacher: PathText | None = None
    """The frozen model that `distill` learns from. It must have the student's tokenizer."""
    teacher_quantize: Literal["nf4", "fp4", "int8"] | None = None
    """Hold the teacher in 4 or 8 bits."""
    kl_weight: Fraction = 0.5
    """The share of `distill`'s loss that is the KL divergence from the teacher. The rest is cross-entropy."""
    temperature: PositiveAmount = 1.0
    """The temperature of both distributions in that KL divergence."""
    mtp_weight: Amount = 0.0
    """Above 0, the model's multi-token prediction layers train too, and this much of their mean cross-entropy is added
    to the loss."""
    on_policy: bool = False
    """With `distill`, the student answers each prompt, and the loss is `KL(student || teacher)` on its own samples."""

    @property
    def kind(self) -> str:
        """`name`, or `own` for the user's function."""
        return "own" if is_function(self.name) else self.name

    @property
    def traits(self) -> ObjectiveTraits:
        traits = _TRAITS.get(self.kind, _OF_A_FUNCTION)
        return traits.refine(traits, self)

    @property
    def is_default(self) -> bool:
        """Whether the recipe leaves the loss to be the next token's cross-entropy."""
        return self.name == type(self).model_fields["name"].default

    @property
    def takes_pairs(self) -> bool:
        return self.traits.rows == "pairs"

    @property
    def takes_prompts(self) -> bool:
        return self.traits.rows == "prompts"

    @property
    def has_reference(self) -> bool:
        return self.traits.has_reference

    @property
    def resolved_beta(self) -> float:
        return self.beta or self.traits.beta

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        for key, info in type(self).model_fields.items():
            users = [name for name, traits in _TRAITS.items() if key in traits.keys]
            if users and key not in self.traits.keys and getattr(self, key) != info.default:
                raise ValueError(f"{key} has no effect {self._why_idle(key, users)}; remove it")
        if self.beta == 0 and self.traits.beta:
            raise ValueError(f"beta must be above 0 for {self.kind}")
        if "rewards" in self.traits.keys and not self.rewards:
            raise ValueError(f'{self.kind} needs objective.rewards: a list of functions, or of "file.py:function"')
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights needs one number for each of the {len(self.rewards)} rewards")
        if self.mtp_weight and self.traits.rows != "examples":
            raise ValueError(
                f"mtp_weight needs an objective that learns from examples, which {self.kind} does not; remove it"
            )
        if self.traits.live_model == "teacher" and not self.teacher:
            raise ValueError(f"{self.kind} needs objective.teacher: a hub name, a folder or a run")
        return self

    def _why_idle(self, key: str, users: list[str]) -> str:
        if self.on_policy and self.kind in users:
            return "with on_policy, whose loss is the KL divergence alone, at rollout.temperature"
        if key == "reference" and self.takes_prompts and "beta" in self.traits.keys:
            return "while objective.beta is 0"
        return f"unless objective.name is {' or '.join(users)}"
