"""Creates the `LazyModel` for a recipe, or for a result or checkpoint of an earlier run."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from distrain.checkpoint.format import Checkpoint
from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.architecture import Architecture
from distrain.models.conversion import ConvertedWeights
from distrain.models.lazy_model import LazyModel
from distrain.models.missing_weights import require_weights
from distrain.models.result_weights import ResultWeights
from distrain.models.source import ModelSource, has_weights, other_base
from distrain.models.spec import ModelSpec, read_config
from distrain.models.stored_formats import DequantizedWeights, declared_format, dequantized
from distrain.models.upcycle import UpcycledWeights
from distrain.models.weights import CheckpointWeights, FileWeights, Header, StoredWeights
from distrain.runtime.world import World

_UNTIED = {"tie_word_embeddings": False}


def starting_model(spec: ModelSpec, seed: int, world: World | None, checkpoint: Checkpoint | None = None) -> LazyModel:
    """The model that a run starts from, or resumes with. Without `world`, no weight is looked at or downloaded."""
    if spec.adapter:
        return _with_stored_adapter(spec, spec.adapter, world)
    if spec.recipe.upcycle is not None and not checkpoint:
        return _upcycled(spec, seed, world)
    architecture, notes = spec.architecture, checkpoint.model_notes if checkpoint else {}
    trained = CheckpointWeights(checkpoint) if checkpoint else None
    if trained and spec.recipe.path:
        architecture = architecture.holding(trained.names, with_towers=False).changed(notes.get("config_changes", {}))
    lazy_model = LazyModel(architecture, seed)
    lazy_model.trained, lazy_model.stored_as = trained, _stored_as(notes)
    if world and spec.recipe.path and spec.source and (lazy_model.missing() or _has_base_to_carry(notes, spec.source)):
        spec.source = spec.source.fetched(world)
        _attach_base(lazy_model, spec.source, spec)
        if not checkpoint:
            lazy_model = _untied_if_stored_so(lazy_model, spec.source, spec)
            require_weights(lazy_model, spec.source, spec, lazy_model.missing())
    lazy_model.config_changes |= spec.changes | notes.get("config_changes", {})
    lazy_model.quantize(spec.recipe.quantize, spec.recipe.quantize_skip)
    return lazy_model


def _with_stored_adapter(spec: ModelSpec, adapter: ModelSource, world: World | None) -> LazyModel:
    """For `model.adapter`. At a resume, the run's own checkpoint is the adapter."""
    from distrain.models.stored_adapter import peft_config

    assert spec.source
    model = spec.recipe
    if spec.architecture.vocabulary > spec.architecture_at(adapter).vocabulary:
        raise UserError(
            f"The recipe or its chat template adds tokens, and the adapter {adapter.path} has no place for them. "
            "Remove them, or train a new adapter on top of it, with model.path and model.lora."
        )
    if world is None:
        lazy_model = LazyModel(spec.architecture, 0)
        lazy_model.quantize(model.quantize, model.quantize_skip)
        lazy_model.add_adapter(peft_config(adapter))
        return lazy_model
    spec.source = spec.source.fetched(world)
    adapter = replace(adapter.fetched(world), given_base=spec.source)
    trained = _trained_at(adapter)
    architecture = spec.architecture.holding(trained.names, with_towers=True)
    lazy_model = _on_its_base(adapter, architecture, trained, spec, model.quantize, model.quantize_skip)
    lazy_model.config_changes |= adapter.notes.get("config_changes", {}) | spec.changes
    require_weights(lazy_model, spec.source, spec, _unrecorded(lazy_model, adapter))
    return lazy_model


def _upcycled(spec: ModelSpec, seed: int, world: World | None) -> LazyModel:
    """It is a new model, whose checkpoints and results need no base."""
    assert spec.source
    lazy_model = LazyModel(spec.architecture, seed)
    architecture = spec.architecture_at(spec.source).changed(spec.recipe.config_overrides)
    dense = LazyModel(architecture.with_vocabulary(spec.architecture.vocabulary), seed)
    if world:
        spec.source = spec.source.fetched(world)
        _attach_base(dense, spec.source, spec)
        if (untied := _untied_if_stored_so(dense, spec.source, spec)) is not dense:
            dense, lazy_model = untied, LazyModel(spec.architecture.changed(_UNTIED), seed)
            lazy_model.config_changes |= _UNTIED
        require_weights(dense, spec.source, spec, dense.missing())
    lazy_model.trained = UpcycledWeights(dense, lazy_model)
    return lazy_model


def _has_base_to_carry(notes: dict[str, Any], source: ModelSource) -> bool:
    """For a checkpoint with every weight. One that lists no stored names takes them from its base, while that lasts."""
    if "base" in notes or notes.get("stored_as"):
        return "base" in notes
    return bool(source.hub_name or source.checkpoint) or has_weights(Path(source.folder))


def _stored_as(notes: dict[str, Any]) -> StoredWeights:
    return StoredWeights({name: Header(*header) for name, header in notes.get("stored_as", {}).items()})


def _attach_base(lazy_model: LazyModel, source: ModelSource, spec: ModelSpec) -> None:
    stored = (
        ResultWeights(*_reopen(source, spec)) if source.base or source.checkpoint else _files_at(source, lazy_model)
    )
    base = lazy_model.base = ConvertedWeights(stored, lazy_model.model)
    if base.unused or lazy_model.missing():
        _account_for_overrides(lazy_model, base, spec.architecture_at(source))
    used = [name for conversion in base.conversions.values() for name in conversion.stored_names]
    lazy_model.stored_as = StoredWeights({name: stored.headers[name] for name in used})


def _account_for_overrides(lazy_model: LazyModel, base: ConvertedWeights, as_stored: Architecture) -> None:
    """Tensors that an override removes are not carried, and a head that one unties starts as the embedding."""
    if as_stored.keys == lazy_model.architecture.keys:
        return
    original = LazyModel(as_stored, 0)
    never_loaded = set(ConvertedWeights(base.stored, original.model).unused)
    base.unused = [name for name in base.unused if name in never_loaded]
    for names in original.aliases.values():
        twin = next((name for name in names if name in base.names), None)
        lazy_model.starts_as |= {name: twin for name in names if twin and name not in base.names}


def _files_at(source: ModelSource, lazy_model: LazyModel) -> StoredWeights:
    declared = declared_format(read_config(source), source.folder, source.path)
    modules = lazy_model.model.named_modules()
    transposed = {".".join([*name.split(".")[-2:], "weight"]) for name, module in modules if isinstance(module, Conv1D)}
    return dequantized(FileWeights(source.weight_files()), declared, transposed)


def _untied_if_stored_so(lazy_model: LazyModel, source: ModelSource, spec: ModelSpec) -> LazyModel:
    """As in transformers, a head that is stored with values of its own counts for more than `tie_word_embeddings`."""
    base, embedding = lazy_model.base, lazy_model.model.get_input_embeddings().weight
    assert base
    names = [name for name in lazy_model.aliases[lazy_model.name_of(embedding)] if name in base.names]
    is_asked_for = spec.recipe.config_overrides.get("tie_word_embeddings")
    if len(names) < 2 or is_asked_for or torch.equal(base.read(names[0]).float(), base.read(names[-1]).float()):
        return lazy_model
    untied = LazyModel(lazy_model.architecture.changed(_UNTIED), lazy_model.seed)
    untied.config_changes |= _UNTIED
    _attach_base(untied, source, spec)
    return untied


def notes_on_the_base(lazy_model: LazyModel) -> list[str]:
    """What a run says at its start about the fate of its base's tensors."""
    base, notes = lazy_model.base, []
    if base and isinstance(base.stored, DequantizedWeights):
        stored = base.stored.format
        fate = "used as it is" if stored == lazy_model.quantization else "dequantized as it is read"
        notes.append(f"the base is stored in {stored}, and is {fate}; a full or merged result is unquantized")
    if base and base.unused:
        groups = list(dict.fromkeys(_group_of(name) for name in base.unused))
        notes.append(
            f"{len(base.unused):,} stored tensors that text never passes through are not loaded; a full or merged "
            f"result carries them: {', '.join(groups[:6])}" + (", ..." if len(groups) > 6 else "")
        )
    if base and (added := lazy_model.missing()):
        notes.append(f"{len(added):,} tensors that the base does not have start from the seed: {', '.join(added[:5])}")
    if lazy_model.config_changes.items() >= _UNTIED.items():
        notes.append("the base's head differs from its embedding, so they are not tied, whatever its config says")
    return notes


def notes_on_the_start(spec: ModelSpec) -> list[str]:
    source, notes = spec.source, []
    trained_on = spec.adapter and spec.adapter.notes.get("base", {}).get("fingerprint")
    if source and trained_on and trained_on != source.fingerprint:
        notes.append("model.adapter was trained on another base than model.path")
    return notes


def _group_of(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[: 3 if parts[1:2] == ["layers"] else 2 if parts[0] == "model" else 1])


def attach_lora(lazy_model: LazyModel, spec: ModelSpec, corpus: Corpus, added_tokens: set[str]) -> list[int]:
    """Adds the recipe's adapters. Returns the tokens that they cannot teach, whose rows train by default."""
    lora = spec.recipe.lora
    if lora is None or spec.source is None or spec.adapter:
        return []
    stored = spec.architecture_at(spec.source).config
    tokens = set(range(stored.get_text_config().vocab_size, lazy_model.config.get_text_config().vocab_size))
    if corpus.tokenizer is not None:
        tokens |= set(corpus.tokenizer.convert_tokens_to_ids(list(spec.recipe.new_tokens)))
        added = corpus.tokenizer.convert_tokens_to_ids(list(added_tokens))
        if not lora.train_tokens and (tokens or max(added, default=0) >= lazy_model.architecture.vocabulary):
            raise UserError(
                "The recipe or its chat template adds tokens, and a plain adapter has no place for them. "
                "Remove them, or model.lora.train_tokens."
            )
    head = lazy_model.model.get_output_embeddings()
    if lazy_model.base and head is not None:
        name = lazy_model.name_of(head.weight)
        tokens |= set(lora_targets.unlearnable_stops(corpus.answer_stop_ids, stored, lambda: lazy_model.value(name)))
    token_ids = sorted(tokens) if lora.train_tokens else []
    saved = lazy_model.trained.names if lazy_model.trained else ()
    lazy_model.add_adapter(lora_targets.peft_settings(lazy_model.model, lora, token_ids, saved=saved))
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
    if not source.notes:
        require_weights(lazy_model, source, spec, unaccounted)
    return lazy_model


def _reopen(source: ModelSource, spec: ModelSpec) -> tuple[LazyModel, list[str]]:
    """Also returns the names of the tensors whose value is recorded nowhere."""
    notes, base, architecture = source.notes, source.base, spec.architecture_at(source)
    if base is None and source.checkpoint is None:
        lazy_model = LazyModel(architecture, 0)
        _attach_base(lazy_model, source, spec)
        lazy_model = _untied_if_stored_so(lazy_model, source, spec)
        return lazy_model, lazy_model.missing()
    trained = _trained_at(source)
    architecture = architecture.holding(trained.names, with_towers=True)
    if base is None:
        lazy_model = LazyModel(architecture, notes.get("seed", 0))
        lazy_model.trained, lazy_model.stored_as = trained, _stored_as(notes)
        if lazy_model.missing():  # transformers may have renamed some since
            lazy_model.trained = ConvertedWeights(trained, lazy_model.model)
        return lazy_model, _unrecorded(lazy_model, source)
    if notes.get("base", {}).get("fingerprint") not in (None, base.fingerprint):
        raise other_base(base.path, source)
    lazy_model = _on_its_base(
        source, architecture, trained, spec, notes.get("quantize"), notes.get("quantize_skip", ())
    )
    return lazy_model, _unrecorded(lazy_model, source)


def _on_its_base(
    source: ModelSource,
    architecture: Architecture,
    trained: StoredWeights,
    spec: ModelSpec,
    quantize: str | None,
    skip: Sequence[str],
) -> LazyModel:
    notes, base = source.notes, source.base
    assert base
    lazy_model = LazyModel(architecture, notes.get("seed", 0))
    _attach_base(lazy_model, base, spec)
    lazy_model.starts_as = {name: twin for name, twin in lazy_model.starts_as.items() if not _was_seeded(name, source)}
    if not notes:
        lazy_model = _untied_if_stored_so(lazy_model, base, spec)
    lazy_model.quantize(quantize, skip)
    lazy_model.trained = trained
    if not source.is_adapter:
        return lazy_model
    from distrain.models.stored_adapter import attach_adapter

    embedding = lazy_model.model.get_input_embeddings().weight
    first, *tied = lazy_model.aliases[lazy_model.name_of(embedding)]
    attach_adapter(lazy_model, source, trained)
    if not tied or not lazy_model.adapter or not lazy_model.adapter.changes(embedding):
        return lazy_model
    untied = LazyModel(architecture.changed(_UNTIED), 0)
    _attach_base(untied, base, spec)
    untied.starts_as = dict.fromkeys(tied, first) | {first: tied[0]}
    untied.quantize(quantize, skip)
    attach_adapter(untied, source, trained)
    return untied


def _trained_at(source: ModelSource) -> StoredWeights:
    if not source.checkpoint:
        return FileWeights(source.weight_files())
    source.verified(World(torch.device("cpu")))
    return CheckpointWeights(Checkpoint(source.checkpoint))


def _unrecorded(lazy_model: LazyModel, source: ModelSource) -> list[str]:
    """The tensors that no file holds, and that did not start from the seed in the run that made `source`."""
    return [name for name in lazy_model.missing() if not _was_seeded(name, source)]


def _was_seeded(name: str, source: ModelSource) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in source.notes.get("seeded", ()))
