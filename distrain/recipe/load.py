"""From a file, a dict or a `Recipe`, plus overrides, to a checked `Recipe`."""

import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from distrain.errors import UserError
from distrain.recipe.classes import run_file
from distrain.recipe.data_keys import as_sources
from distrain.recipe.explain import explain
from distrain.recipe.formats import PARSERS, read_keys
from distrain.recipe.limits import MAX_RECIPE_BYTES, check_limits
from distrain.recipe.overrides import apply_override, set_key
from distrain.recipe.schema import Recipe
from distrain.recipe.section import Section
from distrain.runtime.run_folder import RunFolder

S = TypeVar("S", bound=Section)


def load_recipe(source: Recipe | dict[str, Any] | str | PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Raises `UserError`, naming the wrong keys, if the result is no valid recipe."""
    with _explaining():
        keys = _written(_holding_rows(source if isinstance(source, Recipe | dict) else _read(Path(source))))
        for override in overrides:
            apply_override(keys, override)
        return Recipe.model_validate(_written(keys))


def with_keys(section: S, changes: Mapping[str, Any]) -> S:
    """A checked copy of a recipe or of one of its sections, with dotted keys set as overrides set them."""
    keys = _written(section)
    for dotted, value in changes.items():
        is_data = re.fullmatch(r"data\.(train|eval)", str(dotted))
        set_key(keys, type(section), str(dotted), _written(as_sources(value) if is_data else value))
    with _explaining():
        return type(section).model_validate(_written(keys))


def _holding_rows(recipe: Recipe | dict[str, Any]) -> Recipe | dict[str, Any]:
    """Lists of rows become single values, as the limits and overrides of settings are not for them."""
    if not (isinstance(recipe, dict) and type(data := recipe.get("data")) is dict):
        return recipe
    return recipe | {"data": data | {role: as_sources(data[role]) for role in ("train", "eval") if role in data}}


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _written(settings: Any) -> Any:
    """A copy made of dicts and lists that holds only the keys that were written. Data sets are not copied."""
    check_limits(settings, "The recipe", MAX_RECIPE_BYTES)
    return _plain(settings)


def _plain(value: Any) -> Any:
    if isinstance(value, Section):  # a dict that is empty by default may have been filled in place
        given = value.model_fields_set
        value = {key: item for key, item in vars(value).items() if key in given or (type(item) is dict and item)}
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read(path: Path) -> Recipe | dict[str, Any]:
    if not path.is_file():
        hint = f"To run it again, pass {saved}." if (saved := RunFolder(path).recipe_file).is_file() else ""
        raise UserError(f"There is no recipe file {path}. {hint or '`distrain init` lists the bundled recipes.'}")
    if path.suffix.lower() in PARSERS:
        return read_keys(path)
    if path.suffix.lower() != ".py":
        raise UserError(f"{path} is not a recipe: its name must end in .py, .json, .yaml or .toml.")
    recipe = getattr(_run(path), "recipe", None)
    if not isinstance(recipe, Recipe | dict):
        raise UserError(f"{path} must define `recipe = Recipe(...)`.")
    return recipe


def _run(path: Path) -> Any:
    try:
        return run_file(path)
    except (ValidationError, UserError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
