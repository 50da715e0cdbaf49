"""Refuses to go on with other weights, another tokenizer or other data than a checkpoint was trained with."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from distrain.checkpoint import MODEL_FOLDER
from distrain.checkpoint.format import Checkpoint
from distrain.data.fingerprints import changed_content, is_read_differently, with_corrected_files
from distrain.errors import UserError
from distrain.models.spec import ModelSpec
from distrain.recipe import ModelConfig
from distrain.runtime.files import json_object_in
from distrain.training.setup.preparing import BASE_MODEL, MODEL_CONFIG, REFERENCE_MODEL, TEACHER, Job, data_fingerprints

log = logging.getLogger(__name__)


def compare(
    job: Job, checkpoint: Checkpoint | None, moved: dict[str, str], *, is_branch: bool
) -> tuple[dict[str, str], list[str]]:
    """The hashes of the job's models and data, and a line for each that differs from the checkpoint's and may not."""
    has_moved = any(key in moved for key in ("model.path", "model.config", "model.revision"))
    now = job.corpus.fingerprints | _model_fingerprints(job.spec, with_weights=bool(job.lazy_model.base) or has_moved)
    if job.recipe.objective.traits.live_model == "reference":
        now[REFERENCE_MODEL] = first_weights_fingerprint(job.teacher or job.start or replace(job, checkpoint=None))
    elif job.teacher and job.teacher.spec.source:
        now[TEACHER] = job.teacher.spec.source.fingerprint
    if checkpoint is None:
        return now, []
    before, lines = checkpoint.fingerprints, []
    if checkpoint.progress.keeps_tokenizer:
        before = before | {"tokenizer": now["tokenizer"]}
    template = job.recipe.data.chat_template
    if is_read_differently(before) and "data.chat_template" not in moved and not Path(template or "").is_file():
        before = before | {"template": now["template"]}  # distrain's own are corrected with the reading
    if has_moved and MODEL_CONFIG not in before:
        before = _fingerprints_at_the_old_place(checkpoint.recipe["model"]) | before
        lines = [] if MODEL_CONFIG in before else _compare_without_hashes(job, checkpoint)
    labels = [BASE_MODEL, MODEL_CONFIG, *(["tokenizer"] if is_branch else [TEACHER, REFERENCE_MODEL])]
    changed = [label for label in labels if label in before and label in now and before[label] != now[label]]
    lines += [f"{label}: its content has changed" for label in changed]
    if not is_branch:
        has_moved = any(key.startswith("data.") for key in moved)
        stored = with_corrected_files(data_fingerprints(before), job.recipe.data)
        lines += changed_content(stored, job.corpus.fingerprints, has_moved=has_moved)
    return {label: before[label] for label in (BASE_MODEL,) if label in before} | now, lines


def first_weights_fingerprint(job: Job) -> str:
    """Of all that decides a model's first weights, and not of where they are."""
    spec, model = job.spec, job.spec.recipe
    sources = [source.fingerprint for source in (spec.source, spec.adapter) if source and model.path]
    keys: list[Any] = [model.quantize, model.quantize_skip, model.config_overrides, model.upcycle]
    keys += [sorted(job.checkpoint.files.items()) if job.checkpoint else None, None if sources else job.recipe.seed]
    return xxhash.xxh3_64_hexdigest(json.dumps([sources, keys], sort_keys=True, default=str).encode())


def _model_fingerprints(spec: ModelSpec, *, with_weights: bool) -> dict[str, str]:
    if spec.source is None:
        return {}
    weights = {BASE_MODEL: spec.source.fingerprint} if with_weights and spec.recipe.path else {}
    return weights | {MODEL_CONFIG: spec.config_fingerprint}


def _fingerprints_at_the_old_place(model: dict[str, Any]) -> dict[str, str]:
    """For a checkpoint that has no hash of its model. Empty if the model is gone from there."""
    try:
        return _model_fingerprints(ModelSpec(ModelConfig(**model)), with_weights=True)
    except UserError:
        return {}


def _compare_without_hashes(job: Job, checkpoint: Checkpoint) -> list[str]:
    """The checkpoint's own config can stand in for the model's. Nothing can for weights that it leaves out."""
    if job.lazy_model.needs_base and BASE_MODEL not in checkpoint.fingerprints:
        log.warning("The checkpoint has no hash of its frozen weights, so those of model.path are taken on trust.")
    saved, now = json_object_in(Path(checkpoint.path, MODEL_FOLDER, "config.json")), job.lazy_model.architecture.keys
    shared = [key for key in saved.keys() & now.keys() if "token" not in key]
    numbers = [key for key in shared if type(now[key]) in (int, float) or key.startswith("rope")]
    return [f"{MODEL_CONFIG}: {key} was {saved[key]}, is {now[key]}" for key in numbers if saved[key] != now[key]]
