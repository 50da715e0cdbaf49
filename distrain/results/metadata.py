"""All that is saved of a model besides its weights: its config or adapter config, companion files and notes."""

import copy
import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from distrain.checkpoint import FORMAT_VERSION
from distrain.checkpoint.format import Checkpoint
from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models.architecture import Architecture
from distrain.models.direct_reads import read_directly
from distrain.models.lazy_model import LazyModel
from distrain.models.result_weights import ResultWeights
from distrain.models.source import NOTES, locate
from distrain.models.spec import ModelSpec
from distrain.modules.layers import linear_layers
from distrain.results import card, history
from distrain.results.companions import (
    GENERATION_CONFIG,
    Files,
    as_json,
    companion_files,
    saved_by,
    with_tokenizer,
    without_credentials,
    write_files,
)
from distrain.results.result_form import Form, form_for, stop_tokens


class ModelMetadata:
    """The `model/` folder of a run's checkpoints, from which its results get all but their weights."""

    def __init__(
        self,
        spec: ModelSpec,
        lazy_model: LazyModel,
        corpus: Corpus,
        precision: str,
        checkpoint: Checkpoint | None = None,
        *,
        is_branch: bool = False,
        adapter_only: bool = False,
    ) -> None:
        """`checkpoint` is the one that the run resumes, or branches from."""
        self.spec, self.lazy_model, self.corpus, self.adapter_only = spec, lazy_model, corpus, adapter_only
        self.source = spec.source if spec.recipe.path else None
        self.left_out: list[str] = []
        self.notes: dict[str, Any] = {"format_version": FORMAT_VERSION, "precision": precision, "seed": lazy_model.seed}
        self.notes |= {"prompt_style": corpus.prompt_style, "data": corpus.notes}
        self.notes |= {"hub": spec.hub.pins, "config_changes": lazy_model.config_changes}
        self.notes |= _inherited(checkpoint, is_branch) if checkpoint else self._beginning()
        if self.source and lazy_model.needs_base:
            self.notes |= {
                "base": history.base_record(self.source),
                "quantize": spec.recipe.quantize,
                "quantize_skip": spec.recipe.quantize_skip,
                "config_overrides": spec.recipe.config_overrides,
                "vocab_size": lazy_model.architecture.vocabulary,
                "seeded": [name for name in lazy_model.stock_names if not lazy_model.is_in(lazy_model.base, name)],
            }
        elif self.source:  # a result has the base's tensor names, also once the base is gone
            self.notes["stored_as"] = dict(lazy_model.stored_as.headers)

    def _beginning(self) -> dict[str, Any]:
        """The `origin` for the model card, and the `start`: the saved weights from which the trained ones began."""
        adapter, source = self.spec.adapter, self.source
        if source is None:
            return {}
        if adapter:
            start = adapter.notes.get("start") if adapter.checkpoint else history.base_record(adapter)
        else:
            start = None if self.lazy_model.adapter or self.spec.recipe.upcycle else history.start_beneath(source)
        return {"origin": history.origin_after(adapter or source), "start": start}

    def rehearse(self) -> list[str]:
        """Does all that a save or an export could refuse, short of writing. Returns notes for the user."""
        ResultWeights(self.lazy_model)
        notes = self._adapter_notes(self._files)
        if self.left_out:
            names = ", ".join(self.left_out[:10]) + (", ..." if len(self.left_out) > 10 else "")
            notes.append(f"results leave out these of the base's files, which are no part of the new model: {names}")
        return notes

    def _adapter_notes(self, files: Files) -> list[str]:
        adapter, notes = self.lazy_model.adapter, []
        if not (adapter and self.source):
            return []
        form, shortfall = form_for(self.lazy_model, self.source, files, self.notes)
        if shortfall and self.adapter_only:
            notes.append(f"final/ will be {Form.ADAPTER.value}, and load as another model, since {shortfall}")
        elif shortfall:
            notes.append(f"final/ will be {form.value}, since {shortfall} (see checkpoint.adapter_only)")
        if adapter.config.use_dora and (self.adapter_only or form is not Form.MODEL):
            notes.append(card.DORA)
        passed_by = read_directly(self.lazy_model.model) & linear_layers(self.lazy_model.model).keys()
        if kinds := sorted({name.rpartition(".")[2] for name in passed_by} - {"base_layer"}):  # PEFT's, for token rows
            notes.append(f"{', '.join(kinds)} get no adapter where the model reads their weight without calling them")
        return notes

    @property
    def generation_keys(self) -> dict[str, Any]:
        return json.loads(bytes(self._files[GENERATION_CONFIG]))

    def write(self, folder: Path) -> None:
        write_files(self._files | {NOTES: as_json(self.notes)}, folder)

    @functools.cached_property
    def _files(self) -> Files:
        files: Files = {}
        if self.source:
            files, self.left_out = companion_files(self.source)
        if self.corpus.tokenizer is not None:
            recipe = self.spec.recipe
            keeps_its_config = bool(recipe.path and not recipe.tokenizer and not recipe.lora)
            files = with_tokenizer(files, self.corpus.tokenizer, recipe.trust_remote_code, keeps_its_config)
        if self.corpus.images:
            settings = self.corpus.images.changed_files(or_unchanged=not self.source)  # a new model carries no files
            files |= without_credentials({name: as_json(keys) for name, keys in settings.items()})
        if self.lazy_model.adapter and self.source:
            files |= self.lazy_model.adapter.config_files(self.source.path, self.source.revision)
        else:
            files |= config_files(self.lazy_model.architecture, torch.float32)
        generation = self._generation_keys(files.get(GENERATION_CONFIG))
        return files | {GENERATION_CONFIG: as_json(generation)}

    def _generation_keys(self, stored: bytes | None) -> dict[str, Any]:
        """The base's with the run's stop tokens. As JSON, since transformers loads settings that it will not save."""
        try:
            keys = dict(
                json.loads(stored or GenerationConfig.from_model_config(self.lazy_model.config).to_json_string())
            )
        except (ValueError, TypeError) as error:
            raise UserError(f"The model's {GENERATION_CONFIG} is not valid ({error}). Correct or remove it.") from error
        own = stop_tokens(keys) if self.source else []
        stops = list(dict.fromkeys([*self.corpus.stop_token_ids, *own]))
        if set(stops) != set(own):
            keys["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        if set(stops) != set(own) or not stored:
            keys["_from_model_config"] = False  # or transformers would take the stop tokens from config.json again
        if stops and (not stored or keys.get("pad_token_id") is None or self.spec.recipe.special_tokens.pad):
            pad = getattr(self.corpus.tokenizer, "pad_token_id", None)
            keys["pad_token_id"] = stops[0] if pad is None else pad
        return keys


def _inherited(checkpoint: Checkpoint, is_branch: bool) -> dict[str, Any]:
    """A branch is a stage of its own, which begins at the step that its progress gives."""
    notes: dict[str, Any] = {key: value for key, value in checkpoint.model_notes.items() if key in {"origin", "start"}}
    if is_branch and (origin := checkpoint.progress.origin):
        parent = history.origin_after(locate(str(checkpoint.path)), saved_at=Path(origin["path"]))
        notes["origin"] = parent | {"first_step": checkpoint.progress.step}
    return notes


def config_files(architecture: Architecture, dtype: torch.dtype) -> Files:
    """config.json, and the code of classes that are registered to be saved with it."""
    keys = copy.deepcopy(architecture.keys)
    files: Files = {}
    for part in (keys, keys.get("text_config") or {}):
        part |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if part.get(key)}
    if not keys.get("dtype"):
        keys["torch_dtype"] = str(dtype).removeprefix("torch.")
    for cls in (architecture.model_class, type(architecture.config)):
        if getattr(cls, "_auto_class", None):
            files |= saved_by(functools.partial(custom_object_save, object.__new__(cls), config=keys))
    return files | {"config.json": as_json(keys)}
