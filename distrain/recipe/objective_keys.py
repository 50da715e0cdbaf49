"""The recipe's `objective` keys. The docstrings are the text of docs/reference.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from distrain.recipe.section import AS_REFERENCE, Amount, Fraction, PathText, PositiveAmount, Section, is_function

_DEFAULT_BETA = {"dpo": 0.1, "ipo": 0.1, "simpo": 2.0, "orpo": 0.1}
_KEYS_BY_NAME = {
    "lm": (),
    "dpo": ("beta", "sft_weight", "reference", "length_normalized"),
    "ipo": ("beta", "sft_weight", "reference"),
    "simpo": ("beta", "sft_weight", "gamma"),
    "orpo": ("beta", "sft_weight"),
    "distill": ("teacher", "teacher_quantize", "kl_weight", "temperature"),
}


def _name_or_function(value: Any) -> Any:
    if is_function(value):
        return value
    if str(value).lower() not in _KEYS_BY_NAME:
        raise ValueError(f'is {value!r}; use {", ".join(_KEYS_BY_NAME)}, a function, or "file.py:function"')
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
    def takes_pairs(self) -> bool:
        return self.kind in _DEFAULT_BETA

    @property
    def has_reference(self) -> bool:
        return self.kind in ("dpo", "ipo")

    @property
    def resolved_beta(self) -> float:
        return self.beta or _DEFAULT_BETA[self.kind]

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        for key, field in type(self).model_fields.items():
            users = [name for name, keys in _KEYS_BY_NAME.items() if key in keys]
            if users and self.kind not in users and getattr(self, key) != field.default:
                raise ValueError(f"{key} has no effect unless objective.name is {' or '.join(users)}; remove it")
        if self.kind == "distill" and not self.teacher:
            raise ValueError("distill needs objective.teacher: a hub name, a folder or a run")
        return self
