"""Creates the `LazyModel` for a recipe, or for a result or checkpoint of an earlier run."""

import logging
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import Checkpoint
from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.lazy_model import LazyModel
from distrain.models.source import ModelSource, other_base
from distrain.models.spec import ModelSpec
from distrain.models.weights import CheckpointWeights, ConvertedWeights, FileWeights, Weights
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def new_model(spec: ModelSpec, seed: int) -> LazyModel:
    """The stock model on the meta device, with no weight read or downloaded yet."""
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
    """The model that `source` holds, on top of its base if it holds only the trained weights.

    Of a run's result or checkpoint, a parameter is initialised from the seed only if it was in training too.
    """
    lazy_model, unaccounted = _reopen(source, spec)
    lost = [name for name in unaccounted if name in lazy_model.parameter_names]
    if lost and source.notes:
        raise UserError(
            f"{source.path} has no {lost[0]}, and records no base model that has it. "
            "If its model class has changed since it was trained, use the earlier one."
        )
    if unaccounted:
        _report_missing(lazy_model, source)
    return lazy_model


def _reopen(source: ModelSource, spec: ModelSpec) -> tuple[LazyModel, list[str]]:
    """Also returns the names of the tensors whose value is recorded nowhere."""
    config, notes, base = spec.config_at(source, {}), source.notes, source.base
    lazy_model = LazyModel(spec.class_for(config), config, notes.get("seed", 0), notes.get("quantize"))
    if base is None:
        lazy_model.trained = ConvertedWeights(_stored_at(source), lazy_model.model)
        is_repaired = _repair(lazy_model, source, spec)
        return lazy_model, [name for name in lazy_model.missing() if not is_repaired or name in lazy_model.trainable]
    if notes.get("base", {}).get("fingerprint") not in (None, base.fingerprint):
        raise other_base(base.path, source)
    lazy_model.base, lazy_model.trained = _weights_at(base, spec, lazy_model.model), _stored_at(source)
    if source.is_adapter:
        lazy_model.add_adapter(Path(source.folder))
        if lacking := [name for name in lazy_model.trainable if not lazy_model.is_in(lazy_model.trained, name)]:
            raise UserError(f"The adapter {source.path} lacks {lacking[0]}. Merge it with PEFT, and name the result.")
    missing = lazy_model.missing()
    seeded = notes.get("seeded", missing if "seed" in notes else [])  # the first release recorded only the seed
    return lazy_model, [name for name in missing if name not in seeded]


def _repair(lazy_model: LazyModel, source: ModelSource, spec: ModelSpec) -> bool:
    """The first release left out what a model class froze, and recorded no base. The saved recipe names it."""
    checkpoint = Checkpoint(source.checkpoint) if source.checkpoint else None
    missing = lazy_model.missing()
    if not missing or checkpoint is None or checkpoint.run_id:
        return False
    model = checkpoint.recipe["model"]
    if not (model["model_class"] or model["trust_remote_code"]) and set(missing) & lazy_model.trainable.keys():
        return False
    lazy_model.seed = checkpoint.recipe["seed"]
    if model["path"]:
        try:
            lazy_model.base = _weights_at(source.find_base(model["path"], model["revision"]), spec, lazy_model.model)
        except UserError as error:
            raise UserError(
                f"{source.path} needs the frozen weights of {model['path']}, which cannot be read. "
                "If that model has moved, say where with --base PATH."
            ) from error
    log.info("%s lacks %d frozen tensors; they come from %s.", source.path, len(missing), model["path"] or "its seed")
    return True


class _Merged:
    """The weights of a reopened model, with its adapter merged."""

    def __init__(self, lazy_model: LazyModel, unaccounted: list[str]) -> None:
        found = [name for name in lazy_model.stock_names if name not in unaccounted]
        self.names = {alias: name for name in found for alias in lazy_model.aliases[name]}
        self._lazy_model = lazy_model

    def read(self, name: str) -> torch.Tensor:
        return self._lazy_model.merged(self.names[name])


def _weights_at(source: ModelSource, spec: ModelSpec, model: Any) -> Weights:
    if source.base or source.checkpoint:
        return _Merged(*_reopen(source, spec))
    return ConvertedWeights(_stored_at(source), model)


def _stored_at(source: ModelSource) -> Weights:
    if not source.checkpoint:
        return FileWeights(source)
    source.verified(World(torch.device("cpu")))
    return CheckpointWeights(Checkpoint(source.checkpoint))


def _report_missing(lazy_model: LazyModel, source: ModelSource) -> None:
    missing = lazy_model.missing()
    if len(missing) * 2 > len(lazy_model.stock_names):
        raise UserError(
            f"{source.path} has no weights for most of {lazy_model.model_class.__name__}, such as {missing[0]}. "
            "Check model.path, model.config_overrides and model.model_class."
        )
    if missing:
        log.warning(
            "%s lacks %d tensors, which start from the seed: %s", source.path, len(missing), ", ".join(missing[:5])
        )
