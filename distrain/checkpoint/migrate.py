"""Turns format 1 into format 2 as it is read. No other module knows of format 1, and no stored file is changed.

Two releases wrote format 1. The first recorded less: no run id in a checkpoint, and no list of files in a result.
"""

import copy
import fnmatch
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from distrain.checkpoint import FORMAT_VERSION, MANIFEST, MODEL_FOLDER
from distrain.recipe.saved import completed, value_at
from distrain.runtime.files import files_in, json_object_in
from distrain.runtime.run_folder import RunFolder

Keys = dict[str, Any]

_LEARNING_RATE = 1e-4
_ROW_LENGTH = 2048
_DATA_SETTINGS = {"bad_rows": "drop", "prompt_style": "plain", "hold_out": "position"}
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_TOKEN_KEYS = ("token", "use_auth_token", "hf_token")
_ROUTER = re.compile(r"optimizer/.*\.(gate|router)\.(\w+\.)?weight")
_FILES_OF_A_RESULT = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "config.json", "adapter_config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_EVENTS_WITHOUT_RUN_ID = re.compile(r"events\.out\.tfevents\..*\.\d+\.\d{1,6}")


def manifest(stored: Keys, checkpoint: Path) -> Keys:
    """A checkpoint's manifest, in format 2."""
    if stored["format_version"] > 1:
        return stored
    run = RunFolder.around(checkpoint)
    status = run.status() if run else {}
    run_id = stored.get("run_id") or status.get("run_id") or stored["checksum"][:12]
    setup = status.get("setup") if status.get("run_id") == run_id else None
    keys, unset = _recipe(stored["recipe"], setup or _setup_without_a_status(stored, checkpoint))
    fingerprints = {"reading": "1"} | stored["fingerprints"]
    weights = {"model.path": fingerprints.get("base model"), "objective.teacher": fingerprints.get("teacher")}
    return stored | {
        "format_version": FORMAT_VERSION,
        "run_id": run_id,
        "progress": _progress(stored, run),
        "recipe": keys,
        "unset": unset,
        "fingerprints": fingerprints,
        "inputs": {key: digest for key, digest in weights.items() if digest and value_at(keys, key)},
    }


def _progress(stored: Keys, run: RunFolder | None) -> Keys:
    progress = stored["progress"] | {"keeps_tokenizer": f"{MODEL_FOLDER}/tokenizer.json" in stored["files"]}
    progress.pop("is_branch", None)
    lines = run.metrics(progress["step"]) if run else []
    if "lr" not in progress and run:
        progress["lr"] = next((line["lr"] for line in reversed(lines) if "lr" in line), None)
    progress["total_tokens"] = sum(line.get("tokens", 0) for line in lines)
    recipe, train = stored["recipe"], stored["recipe"]["data"]["train"]
    sources = [content or source["path"] for content, source in zip(_sources(stored), train, strict=True)]
    weights = [source["weight"] for source in train]
    order = {"seed": recipe["seed"], "shuffle": recipe["data"]["shuffle"], "rows": progress["cursor"]}
    start = {"sources": sources, "weights": weights if all(weights) else None, **order}
    return progress | {"data": {"from_start": start}}


def _sources(stored: Keys) -> list[str | None]:
    """The content of each training source. The first release did not record it."""
    labels = [f"data.train.{index}" for index in range(len(stored["recipe"]["data"]["train"]))]
    return [stored["fingerprints"].get(label) for label in labels]


def saved_recipe(stored: Keys, run: RunFolder) -> tuple[Keys, list[str]]:
    """A run's recipe.json in format 2, and the keys in it that stand for a default of format 1."""
    if stored["data"].keys() >= _DATA_SETTINGS.keys():
        return stored, []
    return _recipe(stored, run.status().get("setup", {}))


def _recipe(stored: Keys, setup: Keys) -> tuple[Keys, list[str]]:
    """Writes out the defaults that have changed since. `setup` is what status.json says that the run got."""
    keys = completed(copy.deepcopy(stored))
    keys["model"]["config_overrides"] = _without_tokens(keys["model"]["config_overrides"])
    if "://" in keys["output_dir"]:  # it was taken for a local folder
        keys["output_dir"] = str(Path(keys["output_dir"]))
    keys["data"] |= _DATA_SETTINGS
    unset = [f"data.{key}" for key in _DATA_SETTINGS]
    if keys["data"]["max_length"] is None:
        keys["data"]["max_length"] = setup.get("max_length", _ROW_LENGTH)
        unset.append("data.max_length")
    if keys["moe"]["balance"] == "auto" and setup.get("balance") in ("loss", "bias"):
        keys["moe"]["balance"] = setup["balance"]
        unset.append("moe.balance")
    for key, default in (("optim.lr", _LEARNING_RATE), ("train.best.mode", "min")):
        if value_at(keys, key) == default:
            unset.append(key)
    return keys, unset


def _without_tokens(overrides: Keys) -> Keys:
    return {key: value for key, value in overrides.items() if key not in _TOKEN_KEYS}


def _setup_without_a_status(stored: Keys, checkpoint: Path) -> Keys:
    """For a checkpoint that was copied out of its run: what the old defaults gave, told from its own files."""
    model = stored["recipe"]["model"]
    config = json_object_in(checkpoint / MODEL_FOLDER / "config.json") or _config_of_the_base(model)
    config = config.get("text_config") or config
    positions = next((config[key] for key in _POSITION_KEYS if (config.get(key) or 0) > 0), _ROW_LENGTH)
    return {"max_length": min(_ROW_LENGTH, positions), "balance": _balance(stored["tensors"], model)}


def _balance(tensors: Collection[str], model: Keys) -> str:
    if not any(map(_ROUTER.fullmatch, tensors)):
        return "none"
    has_bias = any(name.endswith(("e_score_correction_bias", "expert_bias")) for name in tensors)
    return "bias" if has_bias and not model["lora"] else "loss"


def _config_of_the_base(model: Keys) -> Keys:
    if not model["path"]:
        return {}
    folder = _cached_folder(model) or Path(model["path"]).expanduser()
    return json_object_in(folder / "config.json") | model["config_overrides"]


def _cached_folder(model: Keys) -> Path | None:
    """Where the Hugging Face cache has the model, if that is on the hub. The folder is named after its commit."""
    from huggingface_hub import try_to_load_from_cache

    if model["path"] and not Path(model["path"]).expanduser().exists():
        with suppress(ValueError):  # no name on the hub
            config = try_to_load_from_cache(model["path"], "config.json", revision=model["revision"])
            return Path(config).parent if isinstance(config, str) else None
    return None


def notes(stored: Keys, folder: Path) -> Keys:
    """The distrain.json of a result, or of a checkpoint's `model/`, in format 2."""
    if "precision" not in stored or "format_version" in stored:
        return stored
    migrated = stored | {"format_version": FORMAT_VERSION}
    if "config_overrides" in stored:
        migrated["config_overrides"] = _without_tokens(stored["config_overrides"])
    if "seed" in stored and "seeded" not in stored:
        migrated["seeded"] = ["*"]
    run, is_checkpoint = RunFolder.around(folder), folder.name == MODEL_FOLDER and (folder.parent / MANIFEST).is_file()
    checkpoint = folder.parent if is_checkpoint else run and run.newest_checkpoint()
    listing = json_object_in(checkpoint / MANIFEST) if checkpoint else {}
    if checkpoint and listing.get("format_version") == 1:
        migrated = _held_out_rows(manifest(listing, checkpoint)) | migrated
    if is_checkpoint:
        if listing.get("format_version") != 1:
            return migrated
        unrecorded = {} if "run_id" in listing else _notes_of_the_first_release(listing["recipe"], folder.parent)
        return _start(listing) | unrecorded | migrated
    return migrated if "files" in stored else migrated | _notes_of_a_result(folder)


def _start(stored: Keys) -> Keys:
    """The seed, and the model that a full fine-tune began at. A result is rounded so as to keep its update to that."""
    recipe, model = stored["recipe"], stored["recipe"]["model"]
    start = {
        "path": model["path"],
        "revision": model["revision"],
        "fingerprint": stored["fingerprints"].get("base model"),
    }
    is_full = model["path"] and not any(model.get(key) is not None for key in ("lora", "adapter", "upcycle"))
    return {"seed": recipe["seed"]} | ({"start": start} if is_full else {})


def _held_out_rows(stored: Keys) -> Keys:
    """So that a later run holds out the same rows. The paths are hashed, as results are published with these notes."""
    recipe, data = stored["recipe"], stored["recipe"]["data"]
    paths = [xxhash.xxh3_64_hexdigest(os.fsencode(source["path"])) for source in data["train"]]
    rule = {"sources": _sources(stored), "paths": paths, "seed": recipe["seed"]}
    return {"data": {"by_position": [rule | {key: data[key] for key in ("eval_rows", "eval_fraction", "max_length")}]}}


def _notes_of_the_first_release(recipe: Keys, checkpoint: Path) -> Keys:
    """The first release pinned no commit. It left out what a model class froze, and recorded no base for that."""
    model, run = recipe["model"], RunFolder.around(checkpoint)
    added: Keys = {"origin": {"base": Path(model["path"]).name}} if model["path"] else {}
    if cached := _cached_folder(model):
        added["hub"] = {f"{model['path']}@{model['revision'] or 'main'}": cached.name}
    setup = run.status().get("setup") if run else None
    if not (_has_frozen_weights(setup) if setup else model["model_class"] or model["trust_remote_code"]):
        return added
    added["seeded"] = ["*"]
    if model["path"]:
        place = Path(model["path"]).expanduser()
        is_hub_name = cached or (not place.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model["path"]))
        path = model["path"] if is_hub_name else str(place.resolve())
        added["base"] = {"path": path, "revision": model["revision"], "fingerprint": None}
    return added


def _has_frozen_weights(setup: Keys) -> bool:
    return setup.get("trainable_share", 1) < 1 and not setup.get("quantize")


def _notes_of_a_result(folder: Path) -> Keys:
    """The first release listed no files, so their digests are unknown."""
    run, present = RunFolder.around(folder), files_in(folder)
    newest = run.newest_checkpoint() if run else None
    copied = files_in(newest / MODEL_FOLDER) if newest else []
    names = [
        name for name in present if name in copied or any(fnmatch.fnmatchcase(name, p) for p in _FILES_OF_A_RESULT)
    ]
    is_adapter = "adapter_config.json" in present or "adapter_model.safetensors" in present
    if is_adapter:
        names += ["adapter_config.json", "adapter_model.safetensors"]
    else:
        shards = json_object_in(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        names += ["config.json", *(shards or ["model.safetensors"])]
    status = run.status() if run else {}
    added = {"files": dict.fromkeys(names), "run_id": status.get("run_id")}
    if _has_frozen_weights(status.get("setup", {})) and not is_adapter:
        added["damage"] = "the release that wrote it put random values in place of the frozen weights"
    return added


def is_unrecorded_recipe(run: RunFolder, path: Path) -> bool:
    """Whether the run wrote this recipe file, though its status.json has no record of one."""
    keys, newest = json_object_in(path), run.newest_checkpoint()
    stored = json_object_in(newest / MANIFEST) if newest else {}
    return keys == stored["recipe"] if "recipe" in stored else "run_id" in run.status() and "slurm" in keys


def is_unmarked_events(path: Path) -> bool:
    """Whether this is a TensorBoard file of a run, though its name has no run id. Such a file opens with the recipe."""
    if not _EVENTS_WITHOUT_RUN_ID.fullmatch(path.name) or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return b"recipe/text_summary" in head and b'"global_batch_size"' in head
