"""Where a model came from: the weights that its training started from, and the stages that its model card lists.

A stage is one run. The facts are meant to be uploaded, so they hold names and never a local path.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml

from distrain.checkpoint.format import Checkpoint
from distrain.checkpoint.store import saved_recipe
from distrain.errors import UserError
from distrain.models.source import ModelSource, locate
from distrain.models.weights import FileWeights
from distrain.results.companions import CARD
from distrain.runtime.run_folder import RunFolder

Facts = dict[str, Any]

_SETTINGS = (
    *("model.quantize", "model.config_overrides", "model.lora.rank", "model.lora.alpha", "model.lora.targets"),
    *("model.freeze", "model.train_vision", "model.upcycle", "optim.groups", "objective.beta"),
    *("data.max_length", "train.global_batch_size", "optim.name", "optim.lr", "optim.schedule", "optim.weight_decay"),
    "seed",
)
_OF_A_STAGE = ("datasets", "data", "settings", "figures")
_OF_THE_ORIGIN = ("base", "commit", "license", "earlier")


def base_record(base: ModelSource) -> dict[str, Any]:
    return {"path": base.path, "revision": base.revision, "fingerprint": base.fingerprint}


def start_beneath(base: ModelSource) -> dict[str, Any] | None:
    """The record of the last saved model under all the training on `base`, whose weights may be in half precision."""
    root = base.lineage()[-1]
    return root.notes.get("start") if root.checkpoint else base_record(root)


def stored_start(record: dict[str, Any], source: ModelSource) -> FileWeights | None:
    """The weights that `record` names, if they are still on this machine. `source` was trained from them."""
    model = (saved_recipe(Path(source.path)) or {}).get("model", {})
    places = [record["path"], record["path"] and _cached_folder(record), source.moved_base, model.get("path")]
    for folder in (Path(place).expanduser() for place in places if place):
        with suppress(UserError):
            if folder.is_dir() and record["fingerprint"] in (None, (found := locate(str(folder))).fingerprint):
                return FileWeights(found.weight_files())
    return None


def _cached_folder(record: dict[str, Any]) -> Path | None:
    """Nothing is downloaded only to choose a way of rounding."""
    config = None
    with suppress(ValueError):  # no name on the hub
        config = huggingface_hub.try_to_load_from_cache(record["path"], "config.json", revision=record["revision"])
    return Path(config).parent if isinstance(config, str) else None


def name_of(source: ModelSource, saved_at: Path | None = None) -> str:
    place = saved_at or Path(source.path)
    run = RunFolder.around(place)
    return source.hub_name or (run.path if run else place).name


def origin_after(start: ModelSource, saved_at: Path | None = None) -> Facts:
    """The first base, and the stages since, of a run that begins at `start`. That may be a copy of `saved_at`."""
    facts, named = facts_of(start, saved_at), {"commit": start.revision}
    if not facts:
        return named | {"base": name_of(start), "license": _license_of(start)}
    stage = named | {"name": name_of(start, saved_at)} | {key: facts[key] for key in _OF_A_STAGE if key in facts}
    if start.given_base and start.given_base.fingerprint != start.notes.get("base", {}).get("fingerprint"):
        facts = origin_after(start.given_base)
    origin = {key: facts[key] for key in _OF_THE_ORIGIN if key in facts}
    return origin | {
        "earlier": [*origin.get("earlier", []), stage],
        "license": origin.get("license", {}) | _license_of(start),
    }


def _license_of(source: ModelSource) -> dict[str, str]:
    fields = {}
    with suppress(OSError, ValueError, yaml.YAMLError):
        fields = huggingface_hub.metadata_load(Path(source.folder, CARD)) or {}
    return {key: str(value) for key, value in fields.items() if key.startswith("license")}


def facts_of(source: ModelSource, saved_at: Path | None = None) -> Facts:
    """What the card says of the run that saved `source`. A result keeps them in its notes, for later runs."""
    if source.checkpoint is None:
        return source.notes.get("card") or (origin_after(source.base) if source.base else {})
    checkpoint, run = Checkpoint(source.checkpoint), RunFolder.around(saved_at or source.checkpoint)
    recipe, step, pins = checkpoint.recipe, checkpoint.progress.step, source.notes.get("hub", {})
    origin, sources = source.notes.get("origin", {}), recipe["data"]["train"]
    on_hub = [each["path"] for each in sources if any(key.startswith(f"datasets/{each['path']}@") for key in pins)]
    lines = run.metrics(step) if run else []
    figures = {
        key: line[key]
        for line in lines
        for key in line
        if re.match("loss$|eval_loss|eval_reward($|/|_accuracy)|perplexity", key)
    }
    length = {"steps": step - origin.get("first_step", 0), "tokens": sum(e.get("tokens", 0) for e in lines) or None}
    return origin | {
        "datasets": list(dict.fromkeys(on_hub)),
        "data": [each["path"] if each["path"] in on_hub else _local_name(each) for each in sources],
        "settings": {key: value for key in _SETTINGS if (value := _value_at(recipe, key)) not in (None, {}, [])}
        | _objective(recipe.get("objective") or {}),
        "figures": length | figures,
    }


def _objective(keys: dict[str, Any]) -> dict[str, str]:
    """A function and a model are named without the folders that they are in."""
    names = {key: keys.get(key) for key in ("name", "teacher", "reference")}
    return {f"objective.{key}": Path(name).name for key, name in names.items() if name not in (None, "lm")}


def _value_at(recipe: Any, key: str) -> Any:
    for part in key.split("."):
        recipe = (recipe or {}).get(part)
    return recipe


def _local_name(source: dict[str, Any]) -> str:
    name = source["name"] or Path(source["path"]).name
    was_in_memory = re.search(r"/datasets/[0-9a-f]{32}(/rows\.jsonl)?$", source["path"])
    return "a Dataset object" if was_in_memory and not source["name"] else name
