"""What all parts of a recipe share: they are frozen, refuse unknown keys, and read values the same way."""

import os
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from distrain.recipe.classes import reference_to


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def is_function(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and ":" in value)


def _function(value: Any) -> Any:
    if not is_function(value):
        raise ValueError('needs a function, or text such as "file.py:function"')
    return value


AS_REFERENCE = PlainSerializer(reference_to, when_used="json")
Function = Annotated[Any, AfterValidator(_function), AS_REFERENCE]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
PositiveAmount = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=1)]
OneOrMany = BeforeValidator(_as_list)
Texts = Annotated[tuple[str, ...], OneOrMany]


class Section(BaseModel):
    """The base class of a recipe and of each group of its keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        hide_input_in_errors=True,  # the value of a mistyped key may be a secret
    )

    # Groups of keys that say the same thing in different ways: one may be set, and overriding it clears the others.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @model_validator(mode="after")
    def _one_of_each_alternative(self) -> Self:
        for group in self.alternatives:
            given = [key for key in group if getattr(self, key) is not None]
            if len(given) > 1:
                raise ValueError(f"{' and '.join(given)} are both set; keep one of them")
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """`update` may also have dotted keys, such as `optim.lr`. An unknown key is refused with `UserError`."""
        from distrain.recipe.load import with_keys  # it imports every section

        own = {key: value for key, value in (update or {}).items() if key in type(self).model_fields}
        others = {key: value for key, value in (update or {}).items() if key not in own}
        copied = super().model_copy(update=own, deep=deep)
        return with_keys(copied, others) if others else copied

    @classmethod
    def section_at(cls, key: str) -> "type[Section] | None":
        """The section that `key` holds (or holds a list of), if any."""
        field = cls.model_fields.get(key)
        return next(_sections_in(field.annotation), None) if field else None

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> list[str]:
        keys = []
        for key in cls.model_fields:
            inner = cls.section_at(key)
            keys += [prefix + key, *(inner.dotted_keys(f"{prefix}{key}.") if inner else [])]
        return keys


def _sections_in(annotation: Any) -> typing.Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
