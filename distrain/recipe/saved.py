"""A recipe as it is stored, and what may not change between a stop and a resume."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from distrain.errors import UserError
from distrain.recipe.load import load_recipe
from distrain.recipe.schema import Recipe
from distrain.recipe.section import Section
from distrain.runtime.secrets import could_be, redact_address, redact_all, redact_shell

FREE_TO_CHANGE = (
    "output_dir",  # a run's folder may be moved
    "layout",
    "checkpoint",
    "log",
    "slurm",
    "train.stop_at_step",
    "train.skip_steps",  # those that are still to come; `past_skips_changed` compares the rest
    "train.eval_every",
    "train.eval_at_start",
    *("train.eval_tasks", "train.eval_task_limit"),
    "train.best.patience",
    "callbacks",
    *("rollout.server", "rollout.weights_dir", "rollout.concurrency", "rollout.max_sampler_gap"),
    "data.workers",
    "data.cache_dir",
    *("data.train.N.ignore", "data.eval.N.ignore"),  # the fingerprints tell if it changes the rows
)
# These may name another path at a resume, if the content there is the same.
KNOWN_BY_CONTENT = (
    *("model.path", "model.config", "model.tokenizer", "objective.teacher"),
    *("data.train.N.path", "data.eval.N.path", "data.chat_template"),
)
LEARNED_FUNCTION_LISTS = ("objective.rewards", "rollout.tools")  # the user's functions that decide what is learned
FUNCTION_LISTS = (*LEARNED_FUNCTION_LISTS, "callbacks")
SHELL_KEYS = ("setup", "args")  # of the `slurm` section
MODEL_KEYS = ("model.path", "model.adapter", "objective.teacher", "objective.reference")
ADDRESS_KEYS = (*MODEL_KEYS, "data.train", "data.eval", "checkpoint.mirror", "rollout.server")
_LISTED_CHANGES = 20


def saved_form(recipe: Recipe) -> dict[str, Any]:
    """Every key as JSON values, for recipe.json. Secrets are hidden in the keys that hold shell lines or addresses.

    A `Dataset` has no such form: `store_datasets` comes first.
    """
    keys = recipe.model_dump(mode="json")
    for key in SHELL_KEYS:
        keys["slurm"][key] = redact_all(keys["slurm"][key], redact_shell)
    for section, key in (dotted.split(".") for dotted in ADDRESS_KEYS):
        keys[section][key] = redact_all(keys[section][key], redact_address)
    return keys


def shareable_form(recipe: Recipe) -> dict[str, Any]:
    """The saved form without its shell lines, for what leaves the run folder: trackers, checkpoints and results."""
    keys = saved_form(recipe)
    for key in SHELL_KEYS:
        del keys["slurm"][key]
    return keys


def completed(keys: dict[str, Any], section: type[Section] = Recipe) -> dict[str, Any]:
    """A saved form with the defaults of the keys that it lacks. Nothing is checked, so any stored recipe opens."""
    whole = dict(keys)
    for key, field in section.model_fields.items():
        inner = section.section_at(key)
        if key not in keys and not field.is_required():
            whole[key] = to_jsonable_python(field.get_default(call_default_factory=True))
        elif inner and isinstance(keys.get(key), dict):
            whole[key] = completed(keys[key], inner)
        elif inner and isinstance(keys.get(key), list):
            whole[key] = [completed(item, inner) if isinstance(item, dict) else item for item in keys[key]]
    return whole


def value_at(keys: Any, dotted: str) -> Any:
    """None if the key, or its section, is null or missing."""
    for part in dotted.split("."):
        keys = keys.get(part) if isinstance(keys, dict) else None
    return keys


def unset_keys(section: Section, prefix: str = "") -> list[str]:
    """The keys that decide what is learned and are left to distrain: not written, or written as `auto` or null."""
    unset = []
    for key, field in type(section).model_fields.items():
        value, dotted = getattr(section, key), prefix + key
        if dotted in FREE_TO_CHANGE:
            continue
        if isinstance(value, Section):
            unset += unset_keys(value, f"{dotted}.")
        elif key not in section.model_fields_set or (field.default in (None, "auto") and value == field.default):
            unset.append(dotted)
    return unset


def kept_defaults(recipe: Recipe, before: dict[str, Any], unset_before: Collection[str]) -> list[str]:
    """An override for each key that is unset now as it was then, and whose default is no longer the run's value."""
    now, before = saved_form(recipe), completed(before)
    keys = [key for key in unset_keys(recipe) if key in unset_before and value_at(before, key) != value_at(now, key)]
    return [f"{key}={json.dumps(value_at(before, key))}" for key in keys]


def as_started(recipe: Recipe, before: dict[str, Any], unset_before: Collection[str]) -> Recipe:
    """The recipe, with what it leaves unset at the values that its run started with."""
    overrides = kept_defaults(recipe, before, unset_before)
    return load_recipe(recipe, overrides) if overrides else recipe


def code_in(keys: dict[str, Any]) -> list[tuple[str, str]]:
    """Each key of a saved form that names the user's code, with its `place:name`."""
    named = [("model.model_class", keys["model"]["model_class"]), ("objective.name", keys["objective"]["name"])]
    named += [(key, code) for key in FUNCTION_LISTS for code in value_at(keys, key) or ()]
    return [(key, code) for key, code in named if ":" in (code or "")]


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each key that differs between two saved forms and that changes what is learned."""
    return [_line(*difference) for difference in _all_differences(before, now) if not _is_a_move(*difference)]


def past_skips_changed(before: dict[str, Any], now: Recipe, step: int) -> list[str]:
    """A line if `train.skip_steps` differs in the steps that a run has already taken."""
    changed = set(value_at(before, "train.skip_steps") or ()) ^ set(now.train.skip_steps)
    first = min(changed, default=step + 1)
    line = f"train.skip_steps: step {first} is already taken, so a branch must start from a checkpoint before it"
    return [line] if first <= step else []


def moves(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A line for each key that names another path than it did, by key. These are compared by content instead."""
    return {
        difference[0]: _line(*difference) for difference in _all_differences(before, now) if _is_a_move(*difference)
    }


def _all_differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    return _differences(completed(before), now, "")


def _is_a_move(key: str, before: Any, now: Any) -> bool:
    are_texts = isinstance(before, str) and isinstance(now, str)
    if key.startswith(("model.model_class", "objective.name", *LEARNED_FUNCTION_LISTS)) and are_texts:
        return _is_same_code(before, now)
    return key in ("model.path", "model.revision") or (are_texts and re.sub(r"\.\d+\.", ".N.", key) in KNOWN_BY_CONTENT)


def _is_same_code(before: str, now: str) -> bool:
    """Whether the `file.py` of `file.py:name` has only moved."""
    (old, _, old_name), (new, _, new_name) = before.rpartition(":"), now.rpartition(":")
    if old_name != new_name or not (old.endswith(".py") and Path(new).is_file()):
        return False
    return not Path(old).is_file() or Path(old).read_bytes() == Path(new).read_bytes()


def _line(key: str, before: Any, now: Any) -> str:
    return f"{key}: was {json.dumps(before, ensure_ascii=False)}, is {json.dumps(now, ensure_ascii=False)}"


def listed_changes(lines: list[str]) -> str:
    more = [f"and {len(lines) - _LISTED_CHANGES:,} more"] if len(lines) > _LISTED_CHANGES else []
    return "".join(f"\n  {line}" for line in lines[:_LISTED_CHANGES] + more)


def refuse_changes(lines: list[str], run: Path) -> None:
    if lines:
        raise UserError(
            f"{run} already holds a run with different settings:{listed_changes(lines)}\n"
            f"Change them back to go on. To branch off instead, choose a new output_dir and set "
            f"checkpoint.resume_from={run}; to start again, train with --overwrite."
        )


def _differences(before: Any, now: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if re.sub(r"\.\d+\.", ".N.", key) in FREE_TO_CHANGE or before == now:
        return
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for inner in before | now:
            yield from _differences(before.get(inner), now.get(inner), f"{key}.{inner}".lstrip("."))
    elif not (isinstance(before, str) and isinstance(now, str) and could_be(before, now)):  # a hidden part may be any
        yield key, before, now
