"""All that is saved of a model besides its weights: its config or adapter config, companion files and notes."""

import copy
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import card
from distrain.models.architecture import Architecture
from distrain.models.companions import Files, as_json, companion_files, saved_by, with_tokenizer, write_files
from distrain.models.lazy_model import LazyModel
from distrain.models.result_weights import ResultWeights
from distrain.models.source import NOTES, ModelSource
from distrain.models.spec import ModelSpec

_GENERATION = "generation_config.json"
_VARIED_TEXT = "In 2024 it's $1,234.50 (see self.x_1[0]):\n\n    naïve  cafe\u0301 你好!\n"


class ModelMetadata:
    """The `model/` folder of a run's checkpoints, from which its results get all but their weights."""

    def __init__(self, spec: ModelSpec, lazy_model: LazyModel, corpus: Corpus, precision: str) -> None:
        self.spec, self.lazy_model, self.corpus = spec, lazy_model, corpus
        self.source = spec.source if spec.recipe.path else None
        self.left_out: list[str] = []
        self.notes: dict[str, Any] = {"precision": precision, "prompt_style": corpus.prompt_style}
        self.notes |= {"hub": spec.hub.pins, "config_changes": lazy_model.config_changes}
        if self.source:
            self.notes["origin"] = card.origin_of(self.source)
        if self.source and lazy_model.needs_base:
            self.notes |= {
                "base": base_record(self.source),
                "quantize": spec.recipe.quantize,
                "quantize_skip": spec.recipe.quantize_skip,
                "config_overrides": spec.recipe.config_overrides,
                "vocab_size": lazy_model.architecture.vocabulary,
                "seed": lazy_model.seed,
                "seeded": [name for name in lazy_model.stock_names if not lazy_model.is_in(lazy_model.base, name)],
            }
        elif self.source:  # a result has the base's tensor names, also once the base is gone
            self.notes["stored_as"] = dict(lazy_model.stored_as.headers)

    def rehearse(self) -> list[str]:
        """Does all that a save or an export could refuse, short of writing. Returns notes for the user."""
        ResultWeights(self.lazy_model)
        notes = self._tokenizer_notes(self._files)
        if self.left_out:
            names = ", ".join(self.left_out[:10]) + ", ..." * (len(self.left_out) > 10)
            notes.append(f"results leave out these of the base's files, which training outdates: {names}")
        return notes

    @property
    def generation_keys(self) -> dict[str, Any]:
        return json.loads(bytes(self._files[_GENERATION]))

    def write(self, folder: Path) -> None:
        write_files(self._files, folder)

    @functools.cached_property
    def _files(self) -> Files:
        files: Files = {}
        if self.source:
            files, self.left_out = companion_files(self.source)
        if self.corpus.tokenizer is not None:
            recipe = self.spec.recipe
            keeps_its_config = bool(recipe.path and not recipe.tokenizer and not recipe.lora)
            files = with_tokenizer(files, self.corpus.tokenizer, recipe.trust_remote_code, keeps_its_config)
        if self.lazy_model.adapter and self.source:
            files |= self.lazy_model.adapter.config_files(self.source.path, self.source.revision)
        else:
            files |= config_files(self.lazy_model.architecture, torch.float32)
        return files | {_GENERATION: as_json(self._generation_keys(files.get(_GENERATION))), NOTES: as_json(self.notes)}

    def _generation_keys(self, stored: bytes | None) -> dict[str, Any]:
        """The base's with the run's stop tokens. As JSON, since transformers loads settings that it will not save."""
        try:
            keys = dict(
                json.loads(stored or GenerationConfig.from_model_config(self.lazy_model.config).to_json_string())
            )
        except (ValueError, TypeError) as error:
            raise UserError(f"The model's {_GENERATION} is not valid ({error}). Correct or remove it.") from error
        own = keys.get("eos_token_id") if self.source else None
        own = [] if own is None else own if isinstance(own, list) else [own]
        stops = list(dict.fromkeys([*self.corpus.stop_token_ids, *own]))
        if set(stops) != set(own):
            keys["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        if set(stops) != set(own) or not stored:
            keys["_from_model_config"] = False  # or transformers would take the stop tokens from config.json again
        if stops and (not stored or keys.get("pad_token_id") is None or self.spec.recipe.special_tokens.pad):
            pad = getattr(self.corpus.tokenizer, "pad_token_id", None)
            keys["pad_token_id"] = stops[0] if pad is None else pad
        return keys

    def _tokenizer_notes(self, files: Files) -> list[str]:
        """Beside some configs, `AutoTokenizer` picks the architecture's own class whatever was saved."""
        recipe = self.spec.recipe
        has_moved = isinstance(recipe.tokenizer, str) or (recipe.upcycle and self.corpus.tokenizer is not None)
        if not has_moved or recipe.trust_remote_code:
            return []
        with tempfile.TemporaryDirectory() as folder:
            write_files(files, Path(folder))
            reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if reloaded.encode(_VARIED_TEXT) == self.corpus.tokenizer.encode(_VARIED_TEXT):
            return []
        return [
            f"beside this config AutoTokenizer loads a {type(reloaded).__name__}, which splits text differently from "
            "training; load the result's tokenizer with PreTrainedTokenizerFast"
        ]


def base_record(base: ModelSource) -> dict[str, Any]:
    return {"path": base.path, "revision": base.revision, "fingerprint": base.fingerprint}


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
