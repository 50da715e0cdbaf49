"""Makes the blueprint for a recipe, or for something that an earlier run left."""

import logging
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import Checkpoint
from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.lazy_model import Blueprint
from distrain.models.source import Origin
from distrain.models.spec import Architecture
from distrain.models.weights import CheckpointWeights, ConvertedWeights, FileWeights, Weights, fingerprint
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def draft(architecture: Architecture, seed: int) -> Blueprint:
    """The stock model's shapes, with no weight read or downloaded yet."""
    return Blueprint(architecture.model_class, architecture.config, seed, architecture.recipe.quantize)


def attach_base(blueprint: Blueprint, architecture: Architecture) -> None:
    if architecture.recipe.path and architecture.origin:
        blueprint.base = _weights_at(architecture.origin, architecture, blueprint.model)
        _report_missing(blueprint, architecture.origin)


def attach_lora(blueprint: Blueprint, architecture: Architecture, corpus: Corpus) -> list[int]:
    """Adds the recipe's adapters. Returns the tokens whose rows train too, because adapters could not teach them."""
    lora = architecture.recipe.lora
    if lora is None or architecture.origin is None:
        return []
    stored = architecture.config_at(architecture.origin, {})
    tokens = set(range(stored.get_text_config().vocab_size, blueprint.config.get_text_config().vocab_size))
    if corpus.tokenizer is not None:
        tokens |= set(corpus.tokenizer.convert_tokens_to_ids(list(architecture.recipe.new_tokens)))
    head = blueprint.model.get_output_embeddings()
    if blueprint.base and head is not None:
        name = blueprint.name_of(head.weight)
        tokens |= set(lora_targets.unlearnable_stops(corpus.answer_stop_ids, stored, lambda: blueprint.value(name)))
    blueprint.add_adapter(lora_targets.peft_settings(blueprint.model, lora, sorted(tokens)))
    return sorted(tokens)


def reopen(origin: Origin, architecture: Architecture) -> Blueprint:
    """The model that `origin` holds, on top of its base if it holds only the trained part."""
    base = origin.base()
    config = architecture.config_at(origin, {})
    blueprint = Blueprint(
        architecture.class_for(config), config, origin.notes.get("seed", 0), origin.notes.get("quantize")
    )
    if base is None:
        blueprint.base = _weights_at(origin, architecture, blueprint.model)
        return blueprint
    if (expected := origin.notes.get("base", {}).get("fingerprint")) and fingerprint(base) != expected:
        raise UserError(f"{origin.path} was trained beside other weights than {base.path} now holds. Restore those.")
    blueprint.base = _weights_at(base, architecture, blueprint.model)
    blueprint.trained = _stored_at(origin)
    if origin.is_adapter:
        blueprint.add_adapter(Path(origin.folder))
        _refuse_incomplete_adapter(blueprint, origin)
    return blueprint


class _Merged:
    def __init__(self, blueprint: Blueprint) -> None:
        self.names, self.read = blueprint.stock_names, blueprint.merged


def _weights_at(origin: Origin, architecture: Architecture, model: Any) -> Weights:
    if origin.base():
        return _Merged(reopen(origin, architecture))
    return ConvertedWeights(_stored_at(origin), model)


def _stored_at(origin: Origin) -> Weights:
    if not origin.checkpoint:
        return FileWeights(origin)
    origin.verified(World(torch.device("cpu")))
    return CheckpointWeights(Checkpoint(origin.checkpoint))


def _refuse_incomplete_adapter(blueprint: Blueprint, origin: Origin) -> None:
    assert blueprint.trained
    missing = [name for name in blueprint.trainable if not set(blueprint.aliases[name]) & set(blueprint.trained.names)]
    if missing:
        raise UserError(f"The adapter {origin.path} lacks {missing[0]}. Merge it with PEFT, and name the result.")


def _report_missing(blueprint: Blueprint, origin: Origin) -> None:
    missing = blueprint.missing_from_base()
    if len(missing) * 2 > len(blueprint.stock_names):
        raise UserError(
            f"{origin.path} has no weights for most of {blueprint.model_class.__name__}, such as {missing[0]}. "
            "Check model.path, model.config_overrides and model.model_class."
        )
    if missing:
        log.warning(
            "%s lacks %d tensors, which start from the seed: %s", origin.path, len(missing), ", ".join(missing[:5])
        )
