"""`key=value` from the command line, applied to a recipe's plain keys."""

import json
from contextlib import suppress
from typing import Any

from distrain.errors import UserError
from distrain.recipe.data_keys import DataConfig, Source
from distrain.recipe.limits import nested_too_deeply
from distrain.recipe.model_keys import ModelConfig
from distrain.recipe.schema import Recipe, TrainConfig
from distrain.recipe.section import Section
from distrain.recipe.stages import checked_stages, stages_of

_TEXT_KEYS = {"output_dir", "path", "revision", "name", "project", "split", "subset", "partition", "account"}
_TEXT_KEYS |= {"adapter", "teacher", "reference", "samples"}
_STAGED_KEYS = ((TrainConfig, "global_batch_size"), (Source, "weight"))


class _Stages(dict[str, Any]):
    """A staged setting that an override reaches into, as `train.global_batch_size.2000=1024`. Null removes a stage."""


def apply_override(keys: dict[str, Any], override: str) -> None:
    dotted, is_pair, text = override.partition("=")
    if not is_pair or not all(dotted.split(".")):
        raise UserError(f"Cannot read {override!r} as an override. Write key=value, such as optim.lr=2e-4.")
    holder, section, last = _find(keys, Recipe, dotted)
    try:
        value = _value(text, is_text=section is not None and last in _TEXT_KEYS)
    except RecursionError:
        raise nested_too_deeply(f"The value of {dotted}") from None
    _assign(holder, section, last, value)


def set_key(keys: dict[str, Any], root: type[Section], dotted: str, value: Any) -> None:
    """As an override does, with a value in place of its text. `keys` are those of a `root`."""
    _assign(*_find(keys, root, dotted), value)


def _find(keys: dict[str, Any], root: type[Section], dotted: str) -> tuple[Any, type[Section] | None, Any]:
    """The dict or list that holds a dotted key, the section that it stands for, and the key's place in it."""
    *parents, last = dotted.split(".")
    holder: Any = keys
    section: type[Section] | None = root
    for part in parents:
        holder, section = _descend(holder, section, part, dotted)
    return holder, section, _index(holder, last, dotted) if isinstance(holder, list) else last


def _assign(holder: Any, section: type[Section] | None, key: Any, value: Any) -> None:
    if section and value is not None and isinstance(holder, dict):
        _clear_alternatives(holder, section, key)
    if value is None and isinstance(holder, _Stages):
        holder.pop(key, None)
    else:
        holder[key] = value


def _value(text: str, is_text: bool) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if is_text and isinstance(value, int | float) else value  # a run named 1.10 is not 1.1


def _descend(holder: Any, section: type[Section] | None, part: str, dotted: str) -> tuple[Any, type[Section] | None]:
    """Step into `part`, first spelling out a default or a short form (a bare path for a list of sources)."""
    key: Any = part
    if isinstance(holder, list):
        key = _index(holder, part, dotted)
    else:
        holder.setdefault(part, None)
        if section and (section, part) in _STAGED_KEYS:
            holder[part] = _as_stages(holder[part] if holder[part] is not None else section.model_fields[part].default)
        if holder[part] is None or (holder[part] == "auto" and section and section.section_at(part)):
            default = section.model_fields[part].default if section and part in section.model_fields else None
            holder[part] = list(default) if isinstance(default, tuple) else {}
        if section is DataConfig and part in ("train", "eval"):
            sources = holder[part] if isinstance(holder[part], list) else [holder[part]]
            holder[part] = [source if type(source) is dict else {"path": source} for source in sources]
        section = section.section_at(part) if section else None
    if not isinstance(holder[key], dict | list):
        raise UserError(f"{dotted}: {part} holds a single value, so it has no keys. Override {part} as a whole.")
    return holder[key], section


def _as_stages(value: Any) -> _Stages:
    with suppress(ValueError):  # the recipe's own check says what is wrong
        value = checked_stages(value)
    return _Stages({str(step): each for step, each in stages_of(value).items() if each is not None})


def _index(items: list[Any], part: str, dotted: str) -> int:
    if not part.isdecimal() or int(part) >= len(items):
        raise UserError(
            f"{dotted}: {part!r} is no position in a list of {len(items)}. Positions count from 0, as in "
            "data.train.0.weight=2; to add an item, override the whole list."
        )
    return int(part)


def _clear_alternatives(holder: dict[str, Any], section: type[Section], key: str) -> None:
    for group in section.alternatives:
        if key in group:
            for other in group:
                holder.pop(other, None)
    if section is ModelConfig and key == "path" and isinstance(holder.get("tokenizer"), dict):
        del holder["tokenizer"]  # trained weights bring their own
