"""Writes docs/reference.md from the schema: `make reference`."""

import json
import re
import typing
from collections.abc import Iterator
from typing import Any, Literal

from pydantic.fields import FieldInfo

from distrain.recipe.foreign import OURS_FOR_THEIRS
from distrain.recipe.saved import FREE_TO_CHANGE, KNOWN_BY_CONTENT
from distrain.recipe.schema import Recipe
from distrain.recipe.section import Section

_OPENING = f"""# Recipe keys

<!-- Generated from distrain/recipe/ by `make reference`. -->

A recipe is a Python file that defines `recipe`, or a JSON, YAML or TOML file (UTF-8, 1 MiB at most) with the same keys.
`key=value` overrides a key by its dotted path, such as `data.train.0.weight=2`; the value is read as JSON, else as
text. Paths start at the working directory. Only the model and `data.train` are required. In Python,
`recipe.model_copy(update={{"optim.lr": 2e-4}})` takes the same paths. Settings nest 32 levels deep at most,
and a YAML alias counts towards the file's size each time it is used.

A **pattern** names weights. It matches any run of whole dotted parts of a name, with the shell's `*`, `?` and `[0-9]`:
`embed_tokens`, `layers.[0-3]`, `layers.1?.mlp`, `lora_B`. One that matches nothing is refused.

Of the keys that say the same thing in different ways (`model.path` and `.config`; `data.eval`, `.eval_rows` and
`.eval_fraction`; `train.steps`, `.epochs` and `.tokens`; `optim.warmup_steps` and `.warmup_ratio`) one may be set, and
overriding it clears the others.

These may change between a stop and a resume: {", ".join(f"`{key}`" for key in FREE_TO_CHANGE)}.
These may name another path, if the content is the same: {", ".join(f"`{key}`" for key in KNOWN_BY_CONTENT)}.
"""
_LISTS = ("data.train", "optim.groups")
_FOREIGN = "\n## Other trainers' keys\n\n| Trainer, TRL, Firefly, Axolotl or LLaMA-Factory | distrain |\n| --- | --- |"
_TABLE = "\n| key | default | meaning |\n| --- | --- | --- |"


def reference() -> str:
    lines = [_OPENING.rstrip(), _TABLE]
    for key, field in Recipe.model_fields.items():
        section = Recipe.section_at(key)
        lines += [f"\n## {key}", _TABLE, *_rows(section, f"{key}.")] if section else [_row(key, field)]
    lines += [_FOREIGN, *(_foreign_row(ours, theirs) for ours, theirs in OURS_FOR_THEIRS.items())]
    return "\n".join(lines) + "\n"


def _foreign_row(ours: str, theirs: str) -> str:
    names = ", ".join(f"`{name}`" for name in theirs.replace("|", " ").split())
    marked = re.sub(r"^(?!no key)[a-z_.]+|(?<= )[a-z]+\.[a-z_]+", r"`\g<0>`", ours)
    return f"| {names} | {marked} |"


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for key, field in section.model_fields.items():
        if field.description:
            yield _row(prefix + key, field)
        inner = section.section_at(key)
        if inner and prefix + key != "data.eval":
            yield from _rows(inner, f"{prefix}{key}.N." if prefix + key in _LISTS else f"{prefix}{key}.")


def _row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
    meaning = " ".join((field.description or "").split())
    return f"| `{key}` | {default} | {f'{choices}. ' if ',' in choices else ''}{meaning} |"


def _choices(annotation: Any) -> Iterator[str]:
    if typing.get_origin(annotation) is Literal:
        yield from typing.get_args(annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _choices(argument)


if __name__ == "__main__":
    print(reference(), end="")
