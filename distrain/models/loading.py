"""Finds the `WeightSources` of a recipe, or of an earlier run's result or checkpoint, and refuses incomplete ones."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import Checkpoint
from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.missing_weights import require_weights
from distrain.models.result_weights import ResultWeights
from distrain.models.source import ModelSource, has_weights, other_base
from distrain.models.spec import ModelSpec
from distrain.models.weight_sources import Base, WeightSources, build
from distrain.models.weights import CheckpointWeights, FileWeights, StoredWeights
from distrain.runtime.world import World


def starting_model(spec: ModelSpec, seed: int, world: World | None, checkpoint: Checkpoint | None = None) -> LazyModel:
    """The model that a run starts from, or resumes with. Without `world`, no weight is looked at or downloaded."""
    model = spec.recipe
    sources = WeightSources(
        spec.architecture, seed, quantize=model.quantize, quantize_skip=model.quantize_skip, config_changes=spec.changes
    )
    if spec.adapter:
        return _with_stored_adapter(sources, spec, spec.adapter, world)
    if checkpoint:
        return _resumed(sources, spec, checkpoint, world)
    if model.upcycle is not None:
        return _upcycled(sources, spec, world)
    return _pretrained(sources, spec, world) if model.path else build(sources)


def reopen(source: ModelSource, spec: ModelSpec, *, with_vision: bool = False) -> LazyModel:
    """The model that `source` holds, on top of its base if it holds only the trained weights.

    Of a run's result or checkpoint, a parameter is initialised from the seed only if it was in training too.
    """
    lazy_model, unrecorded = _built(sources_of(source, spec, with_vision=with_vision))
    lost = [name for name in unrecorded if name in lazy_model.parameter_names]
    if lost and source.notes:
        raise UserError(
            f"{source.path} has no {lost[0]}, and records no base model that has it. "
            "If its model class has changed since it was trained, use the earlier one."
        )
    if not source.notes:
        require_weights(lazy_model, source, spec, unrecorded)
    return lazy_model


def sources_of(source: ModelSource, spec: ModelSpec, *, with_vision: bool = False) -> WeightSources:
    """Of a stored model: a model's files, a checkpoint or an adapter."""
    notes, base, architecture = source.notes, source.base, spec.architecture_at(source)
    if with_vision:
        architecture = architecture.for_images(source.path)
    if base is None and source.checkpoint is None:
        return WeightSources(architecture, base=_as_base(source, spec, decides_tying=True))
    if base and notes.get("base", {}).get("fingerprint") not in (None, base.fingerprint):
        raise other_base(base.path, source)
    sources = WeightSources(architecture, quantize=notes.get("quantize"), quantize_skip=notes.get("quantize_skip", ()))
    return _with_trained_weights(sources, source, spec)


def _pretrained(sources: WeightSources, spec: ModelSpec, world: World | None) -> LazyModel:
    if world is None:
        return build(sources)
    source = _fetched(spec, world)
    lazy_model = build(replace(sources, base=_as_base(source, spec, decides_tying=True)))
    require_weights(lazy_model, source, spec, lazy_model.missing())
    return lazy_model


def _resumed(sources: WeightSources, spec: ModelSpec, checkpoint: Checkpoint, world: World | None) -> LazyModel:
    """The base is opened only if the checkpoint, or the result that will be made of it, needs something from it."""
    notes, trained = checkpoint.model_notes, CheckpointWeights(checkpoint)
    sources = replace(sources, trained=trained, stored_as=notes.get("stored_as", {}))
    if not (spec.recipe.path and spec.source):
        return build(sources)
    architecture = sources.architecture.holding(trained.names)
    sources = replace(sources, architecture=architecture).changed(notes.get("config_changes", {}))
    if world is None:
        return build(sources)
    if not _result_needs_base(notes, spec.source) and not (lazy_model := build(sources)).missing():
        return lazy_model
    return build(replace(sources, base=_as_base(_fetched(spec, world), spec)))


def _result_needs_base(notes: dict[str, Any], source: ModelSource) -> bool:
    """A checkpoint that records neither a base nor stored names takes the names from the base, if that exists."""
    if "base" in notes or notes.get("stored_as"):
        return "base" in notes
    return bool(source.hub_name or source.checkpoint) or has_weights(Path(source.folder))


def _with_stored_adapter(
    sources: WeightSources, spec: ModelSpec, adapter: ModelSource, world: World | None
) -> LazyModel:
    """For `model.adapter`. At a resume, the run's own checkpoint is the adapter."""
    if spec.architecture.vocabulary > spec.architecture_at(adapter).vocabulary:
        raise UserError(
            f"The recipe or its chat template adds tokens, and the adapter {adapter.path} has no place for them. "
            "Remove them, or train a new adapter on top of it, with model.path and model.lora."
        )
    if world is None:
        return build(replace(sources, adapter=adapter))
    base = _fetched(spec, world)
    sources = replace(sources, config_changes=adapter.notes.get("config_changes", {}) | spec.changes)
    adapter = replace(adapter.fetched(world), given_base=base)
    lazy_model, unrecorded = _built(_with_trained_weights(sources, adapter, spec))
    require_weights(lazy_model, base, spec, unrecorded)
    return lazy_model


def _upcycled(sources: WeightSources, spec: ModelSpec, world: World | None) -> LazyModel:
    """A new MoE made of a dense model. Its checkpoints and results need no base."""
    assert spec.source
    architecture = spec.architecture_at(spec.source).changed(spec.recipe.config_overrides)
    architecture = architecture.with_vocabulary(spec.architecture.vocabulary)
    dense = _pretrained(WeightSources(architecture, sources.seed), spec, world)
    return build(replace(sources.changed(dense.config_changes), upcycled_from=dense))


def _with_trained_weights(sources: WeightSources, source: ModelSource, spec: ModelSpec) -> WeightSources:
    """`source` is a checkpoint or an adapter. One that distrain did not write has no notes."""
    notes, trained = source.notes, _trained_weights(source)
    return replace(
        sources,
        architecture=sources.architecture.holding(trained.names),
        seed=notes.get("seed", 0),
        base=_as_base(source.base, spec, decides_tying=not notes) if source.base else None,
        trained=trained,
        adapter=source if source.is_adapter else None,
        stored_as=notes.get("stored_as", {}),
        seeded=notes.get("seeded", ()),
    )


def _trained_weights(source: ModelSource) -> StoredWeights:
    if not source.checkpoint:
        return FileWeights(source.weight_files())
    source.verified(World(torch.device("cpu")))
    return CheckpointWeights(Checkpoint(source.checkpoint))


def _as_base(source: ModelSource, spec: ModelSpec, *, decides_tying: bool = False) -> Base:
    reopened = ResultWeights(*_built(sources_of(source, spec))) if source.base or source.checkpoint else None
    is_tied_by_recipe = spec.recipe.config_overrides.get("tie_word_embeddings")
    return Base(source, spec.architecture_at(source), reopened, decides_tying and not is_tied_by_recipe)


def _fetched(spec: ModelSpec, world: World) -> ModelSource:
    assert spec.source
    spec.source = spec.source.fetched(world)
    return spec.source


def _built(sources: WeightSources) -> tuple[LazyModel, list[str]]:
    """The model, and the tensors that no file holds and that did not start from the seed in training either."""
    lazy_model = build(sources)
    return lazy_model, [name for name in lazy_model.missing() if not sources.was_seeded(name)]
