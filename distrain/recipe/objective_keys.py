"""The recipe's `objective` keys, and the table of objectives. The docstrings of keys are docs/reference.md's text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from distrain.recipe.classes import reference_to
from distrain.recipe.metric_names import Mode
from distrain.recipe.section import AS_REFERENCE, Amount, Fraction, PathText, PositiveAmount, Section, is_function


@dataclass(frozen=True)
class ObjectiveTraits:
    """What an objective needs. The rest of distrain reads these, and knows no objective by name."""

    implementation: str  # `module:Class`, a subclass of `Objective` in a module of distrain/objectives/
    keys: tuple[str, ...] = ()  # the `objective` keys that it reads
    rows: Literal["examples", "pairs"] = "examples"  # the shape of its rows; running text counts as examples
    fields: tuple[str, ...] = ()  # the numbers that every row must have, by their names in the data
    reads_data_fields: bool = False  # whether it also reads those that `data.fields` names
    live_model: Literal["teacher"] | None = None  # the key that names a frozen model, which runs beside it at each step
    has_reference: bool = False  # whether a frozen model scores each row before step 1: `Objective.reference_scores`
    has_dropout: bool = True
    beta: float = 0.1  # the default of `objective.beta`
    lr: float = 1e-4  # the default for full weights
    adapter_lr: float = 1e-4
    ruinous_lr_factor: float | None = None  # more than this many times the default gets a warning
    modes: Mapping[str, Mode] = field(default_factory=dict)  # of the metrics whose names do not tell
    describe: Callable[["ObjectiveConfig"], str] = lambda config: reference_to(config.name)  # for the opening lines
    refine: Callable[[Self, "ObjectiveConfig"], Self] = lambda traits, _: traits  # for needs that follow from its keys


def _describe_preference(config: "ObjectiveConfig") -> str:
    reference = f", reference: {config.reference or 'the starting model'}" if config.has_reference else ""
    return f"{config.kind}, beta {config.resolved_beta:g}{reference}"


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
        keys=("teacher", "teacher_quantize", "kl_weight", "temperature"),
        live_model="teacher",
        describe=lambda config: f"distillation from {config.teacher}",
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
    """`lm` is the next-token loss. `dpo`, `ipo`, `simpo` and `orpo` learn from preference pairs, and `distill` from a
    teacher. A function, or `"file.py:function"`, is your own loss for each learned token."""
    beta: PositiveAmount | None = None
    """The scale of a preference loss's rewards. Null: 2 for `simpo`, else 0.1."""
    gamma: Amount = 0.5
    """The reward margin that `simpo` aims at."""
    length_normalized: bool = False
    """`dpo` divides each answer's log-probability by its tokens."""
    sft_weight: Amount = 0.0
    """Add this much of the chosen answer's mean cross-entropy to a preference loss."""
    reference: PathText | None = None
    """The reference model of `dpo` and `ipo`. Null: the model that the run started from, with its adapter."""
    teacher: PathText | None = None
    """The frozen model that `distill` learns from. It must have the student's tokenizer."""
    teacher_quantize: Literal["nf4", "fp4", "int8"] | None = None
    """Hold the teacher in 4 or 8 bits."""
    kl_weight: Fraction = 0.5
    """The share of `distill`'s loss that is the KL divergence from the teacher. The rest is cross-entropy."""
    temperature: PositiveAmount = 1.0
    """The temperature of both distributions in that KL divergence."""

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
    def has_reference(self) -> bool:
        return self.traits.has_reference

    @property
    def resolved_beta(self) -> float:
        return self.beta or self.traits.beta

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        for key, info in type(self).model_fields.items():
            users = [name for name, traits in _TRAITS.items() if key in traits.keys]
            if users and self.kind not in users and getattr(self, key) != info.default:
                raise ValueError(f"{key} has no effect unless objective.name is {' or '.join(users)}; remove it")
        if self.traits.live_model == "teacher" and not self.teacher:
            raise ValueError(f"{self.kind} needs objective.teacher: a hub name, a folder or a run")
        return self
