"""Where a model's weights come from, as one value, and the one function that builds a `LazyModel` from it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from distrain.models.architecture import Architecture
from distrain.models.conversion import ConvertedWeights
from distrain.models.lazy_model import LazyModel
from distrain.models.overrides import Keys
from distrain.models.source import ModelSource
from distrain.models.spec import read_config
from distrain.models.stored_formats import declared_format, dequantized
from distrain.models.upcycle import UpcycledWeights
from distrain.models.weights import FileWeights, Header, StoredWeights

UNTIED = {"tie_word_embeddings": False}


@dataclass(frozen=True)
class Base:
    """A pretrained model that supplies the weights which a run has not trained."""

    source: ModelSource
    architecture: Architecture  # as it was saved, without the recipe's overrides
    reopened: StoredWeights | None = None  # its weights, if it is a checkpoint or an adapter and not a model's files
    decides_tying: bool = False  # whether a head stored with values of its own overrules `tie_word_embeddings`


@dataclass(frozen=True)
class WeightSources:
    """A model, and where its values come from: `trained` if that has them, else `base`, else the seed."""

    architecture: Architecture
    seed: int = 0
    base: Base | None = None
    trained: StoredWeights | None = None  # a checkpoint's or a stored adapter's tensors
    adapter: ModelSource | None = None  # the stored adapter that `trained` belongs to
    upcycled_from: LazyModel | None = None  # the dense model of which the experts are copies
    quantize: str | None = None
    quantize_skip: Sequence[str] = ()
    config_changes: Keys = field(default_factory=dict)  # those in `architecture` that a run made, besides overrides
    stored_as: Mapping[str, Any] = field(default_factory=dict)  # a base's headers, which a checkpoint knows without it
    seeded: Sequence[str] = ()  # patterns of the tensors that started from the seed in the run that made `trained`
    twins: Mapping[str, str] = field(default_factory=dict)  # for an untied tensor, the one that it was tied to

    def changed(self, changes: Keys) -> "WeightSources":
        architecture = self.architecture.changed(changes)
        return replace(self, architecture=architecture, config_changes=self.config_changes | changes)

    def was_seeded(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.seeded)


def build(sources: WeightSources) -> LazyModel:
    """The model that `sources` describes. If its base or its adapter proves to untie the head, it is built untied."""
    lazy_model = LazyModel(sources.architecture, sources.seed)
    lazy_model.config_changes = dict(sources.config_changes)
    lazy_model.stored_as = StoredWeights({name: Header(*header) for name, header in sources.stored_as.items()})
    lazy_model.trained = sources.trained
    if sources.base:
        _attach_base(lazy_model, sources.base, sources)
        if sources.base.decides_tying and _head_differs_from_embedding(lazy_model):
            return build(replace(sources.changed(UNTIED), base=replace(sources.base, decides_tying=False)))
    elif sources.upcycled_from:
        lazy_model.trained = UpcycledWeights(sources.upcycled_from, lazy_model)
    elif sources.trained:
        _follow_renamings(lazy_model, sources.trained)
    lazy_model.quantize(sources.quantize, sources.quantize_skip)
    return _with_adapter(lazy_model, sources.adapter, sources) if sources.adapter else lazy_model


def _attach_base(lazy_model: LazyModel, base: Base, sources: WeightSources) -> None:
    stored = base.reopened or _files_of(base.source, lazy_model.model)
    weights = lazy_model.base = ConvertedWeights(stored, lazy_model.model)
    used = [name for conversion in weights.conversions.values() for name in conversion.stored_names]
    lazy_model.stored_as = StoredWeights({name: stored.headers[name] for name in used})
    twins = _account_for_overrides(lazy_model, weights, base.architecture)
    lazy_model.starts_as = {name: twin for name, twin in twins.items() if not sources.was_seeded(name)}
    lazy_model.starts_as |= sources.twins


def _files_of(source: ModelSource, model: torch.nn.Module) -> StoredWeights:
    declared = declared_format(read_config(source), source.folder, source.path)
    conv1d = [name for name, module in model.named_modules() if isinstance(module, Conv1D)]
    transposed = {".".join([*name.split(".")[-2:], "weight"]) for name in conv1d}
    return dequantized(FileWeights(source.weight_files()), declared, transposed)


def _account_for_overrides(lazy_model: LazyModel, weights: ConvertedWeights, saved: Architecture) -> dict[str, str]:
    """Drops the stored tensors that an override removes. Returns, for each that one unties, the twin to start as."""
    is_covered = all(lazy_model.is_in(weights, name) for name in lazy_model.stock_names)
    if saved.keys == lazy_model.architecture.keys or (is_covered and not weights.unused):
        return {}
    original = saved.meta_model(with_vision=lazy_model.architecture.has_vision)
    never_loaded = set(ConvertedWeights(weights.stored, original).unused)
    weights.unused = [name for name in weights.unused if name in never_loaded]
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in original.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    twins: dict[str, str] = {}
    for names in aliases.values():
        twin = next((name for name in names if name in weights.names), None)
        twins |= {name: twin for name in names if twin and name not in weights.names}
    return twins


def _embedding_names(lazy_model: LazyModel) -> list[str]:
    return lazy_model.aliases[lazy_model.name_of(lazy_model.model.get_input_embeddings().weight)]


def _head_differs_from_embedding(lazy_model: LazyModel) -> bool:
    """Whether the base stores two tied tensors with different values. transformers then unties them too."""
    base = lazy_model.base
    assert base
    names = [name for name in _embedding_names(lazy_model) if name in base.names]
    return len(names) > 1 and not torch.equal(base.read(names[0]).float(), base.read(names[-1]).float())


def _follow_renamings(lazy_model: LazyModel, trained: StoredWeights) -> None:
    """A checkpoint has the live names of its day, and transformers may have renamed some since."""
    if missing := lazy_model.missing():
        renamed = ConvertedWeights(trained, lazy_model.model)
        if any(name in renamed.names for name in missing):
            lazy_model.trained = renamed


def _with_adapter(lazy_model: LazyModel, adapter: ModelSource, sources: WeightSources) -> LazyModel:
    """An adapter that changes a tied embedding, but not the head, unties the two."""
    from distrain.models.stored_adapter import attach_adapter, peft_config

    if sources.trained is None:  # a plan, which reads no weights
        lazy_model.add_adapter(peft_config(adapter))
        return lazy_model
    first, *tied = _embedding_names(lazy_model)
    attach_adapter(lazy_model, adapter, sources.trained)
    assert lazy_model.adapter
    if sources.twins or not (tied and lazy_model.adapter.changes(lazy_model.tensors[first])):
        return lazy_model
    twins = dict.fromkeys(tied, first) | {first: tied[0]}
    return build(replace(sources, architecture=sources.architecture.changed(UNTIED), twins=twins))
