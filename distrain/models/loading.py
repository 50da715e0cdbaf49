"""Makes the blueprint for a recipe, or for something that an earlier run left."""

import logging
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import Checkpoint
from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.lazy_model import LazyModel
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.models.weights import CheckpointWeights, ConvertedWeights, FileWeights, Weights, fingerprint
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def draft(spec: ModelSpec, seed: int) -> LazyModel:
    """The stock model's shapes, with no weight read or downloaded yet."""
    return LazyModel(spec.model_class, spec.config, seed, spec.recipe.quantize)


def attach_base(lazy_model: LazyModel, spec: ModelSpec) -> None:
    if spec.recipe.path and spec.source:
        lazy_model.base = _weights_at(spec.source, spec, lazy_model.model)
        _report_missing(lazy_model, spec.source)


def attach_lora(lazy_model: LazyModel, spec: ModelSpec, corpus: Corpus) -> list[int]:
    """Adds the recipe's adapters. Returns the tokens whose rows train too, because adapters could not teach them."""
    lora = spec.recipe.lora
    if lora is None or spec.source is None:
        return []
    stored = spec.config_at(spec.source, {})
    tokens = set(range(stored.get_text_config().vocab_size, lazy_model.config.get_text_config().vocab_size))
    if corpus.tokenizer is not None:
        tokens |= set(corpus.tokenizer.convert_tokens_to_ids(list(spec.recipe.new_tokens)))
    head = lazy_model.model.get_output_embeddings()
    if lazy_model.base and head is not None:
        name = lazy_model.name_of(head.weight)
        tokens |= set(lora_targets.unlearnable_stops(corpus.answer_stop_ids, stored, lambda: lazy_model.value(name)))
    lazy_model.add_adapter(lora_targets.peft_settings(lazy_model.model, lora, sorted(tokens)))
    return sorted(tokens)


def reopen(source: ModelSource, spec: ModelSpec) -> LazyModel:
    """The model that `source` holds, on top of its base if it holds only the trained part."""
    base = source.base()
    config = spec.config_at(source, {})
    lazy_model = LazyModel(spec.class_for(config), config, source.notes.get("seed", 0), source.notes.get("quantize"))
    if base is None:
        lazy_model.base = _weights_at(source, spec, lazy_model.model)
        return lazy_model
    if (expected := source.notes.get("base", {}).get("fingerprint")) and fingerprint(base) != expected:
        raise UserError(f"{source.path} was trained beside other weights than {base.path} now holds. Restore those.")
    lazy_model.base = _weights_at(base, spec, lazy_model.model)
    lazy_model.trained = _stored_at(source)
    if source.is_adapter:
        lazy_model.add_adapter(Path(source.folder))
        _refuse_incomplete_adapter(lazy_model, source)
    return lazy_model


class _Merged:
    def __init__(self, lazy_model: LazyModel) -> None:
        self.names, self.read = lazy_model.stock_names, lazy_model.merged


def _weights_at(source: ModelSource, spec: ModelSpec, model: Any) -> Weights:
    if source.base():
        return _Merged(reopen(source, spec))
    return ConvertedWeights(_stored_at(source), model)


def _stored_at(source: ModelSource) -> Weights:
    if not source.checkpoint:
        return FileWeights(source)
    source.verified(World(torch.device("cpu")))
    return CheckpointWeights(Checkpoint(source.checkpoint))


def _refuse_incomplete_adapter(lazy_model: LazyModel, source: ModelSource) -> None:
    assert lazy_model.trained
    missing = [
        name for name in lazy_model.trainable if not set(lazy_model.aliases[name]) & set(lazy_model.trained.names)
    ]
    if missing:
        raise UserError(f"The adapter {source.path} lacks {missing[0]}. Merge it with PEFT, and name the result.")


def _report_missing(lazy_model: LazyModel, source: ModelSource) -> None:
    missing = lazy_model.missing_from_base()
    if len(missing) * 2 > len(lazy_model.stock_names):
        raise UserError(
            f"{source.path} has no weights for most of {lazy_model.model_class.__name__}, such as {missing[0]}. "
            "Check model.path, model.config_overrides and model.model_class."
        )
    if missing:
        log.warning(
            "%s lacks %d tensors, which start from the seed: %s", source.path, len(missing), ", ".join(missing[:5])
        )
