"""All that is saved of a model besides its weights: config or adapter config, tokenizer, stop tokens and notes."""

import copy
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from distrain.data import Corpus
from distrain.models.lazy_model import LazyModel
from distrain.models.source import NOTES, ModelSource
from distrain.models.spec import ModelSpec, is_native
from distrain.runtime.files import write_json

_VARIED_TEXT = "In 2024 it's $1,234.50 (see self.x_1[0]):\n\n    naïve  cafe\u0301 你好!\n"


class ModelMetadata:
    """The `model/` folder of a run's checkpoints, from which its results get their config and tokenizer."""

    def __init__(self, spec: ModelSpec, lazy_model: LazyModel, corpus: Corpus, precision: str) -> None:
        self.lazy_model, self.tokenizer, recipe = lazy_model, corpus.tokenizer, spec.recipe
        self.source = spec.source if recipe.path else None
        self.generation = _generation_config(self.source, lazy_model, corpus)
        self.notes: dict[str, Any] = {"precision": precision, "prompt_style": corpus.prompt_style}
        self.has_other_tokenizer = isinstance(recipe.tokenizer, str) and not recipe.trust_remote_code
        if self.source and lazy_model.needs_base:
            source = self.source
            self.notes |= {
                "base": {"path": source.path, "revision": source.revision, "fingerprint": source.fingerprint},
                "quantize": recipe.quantize,
                "config_overrides": recipe.config_overrides,
                "vocab_size": lazy_model.config.get_text_config().vocab_size,
                "seed": lazy_model.seed,
                "seeded": [name for name in lazy_model.stock_names if not lazy_model.is_in(lazy_model.base, name)],
            }

    def tokenizer_notes(self) -> list[str]:
        """Beside some configs, `AutoTokenizer` picks the architecture's own class whatever was saved."""
        if not self.has_other_tokenizer:
            return []
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if reloaded.encode(_VARIED_TEXT) == self.tokenizer.encode(_VARIED_TEXT):
            return []
        return [
            f"beside this config AutoTokenizer loads a {type(reloaded).__name__}, which splits text differently from "
            "model.tokenizer; load the result's tokenizer with PreTrainedTokenizerFast"
        ]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.lazy_model.adapter and self.source:
            self.lazy_model.adapter.save_config(folder, self.source.path, self.source.revision)
        else:
            write_config(self.lazy_model, folder, "float32")
        self.generation.save_pretrained(folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        write_json(folder / NOTES, self.notes)


def write_config(lazy_model: LazyModel, folder: Path, dtype: str) -> None:
    """From the config as it was before the run pointed the live model's at its own attention and experts."""
    config, model_class = copy.deepcopy(lazy_model.config), lazy_model.model_class
    if type(config) is not type(lazy_model.model.config):
        config = config.get_text_config()
    config.architectures, config.dtype = [model_class.__name__], dtype
    if is_native(model_class) and hasattr(config, "auto_map"):
        del config.auto_map
    elif getattr(model_class, "_auto_class", None):
        custom_object_save(object.__new__(model_class), folder, config=config)
    config.save_pretrained(folder)


def _generation_config(source: ModelSource | None, lazy_model: LazyModel, corpus: Corpus) -> GenerationConfig:
    generation = GenerationConfig.from_model_config(lazy_model.config)
    if source:
        with suppress(OSError):  # not every model has one
            generation = GenerationConfig.from_pretrained(source.folder, revision=source.revision)
    generation._from_model_config = False  # or transformers would take the stop tokens from config.json again
    own = generation.eos_token_id if source and generation.eos_token_id is not None else []
    stops = list(dict.fromkeys([*corpus.stop_token_ids, *(own if isinstance(own, list) else [own])]))
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        pad = getattr(corpus.tokenizer, "pad_token_id", None)
        generation.pad_token_id = stops[0] if pad is None else pad
    if not generation.do_sample:  # transformers refuses to save sampling settings that would go unused
        generation.temperature = generation.top_p = generation.top_k = None
    return generation
