"""Writes a folder that stock transformers or PEFT loads, holding one shard of it in memory at a time."""

import collections
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from distrain.errors import RunError
from distrain.models import loading
from distrain.models.conversion import ConvertedWeights, Tensors
from distrain.models.lazy_model import LazyModel
from distrain.models.result_weights import ResultWeights
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.models.weights import ALL_ROWS, FLOAT_DTYPES, FileWeights, StoredWeights, rows_of
from distrain.results import averaging, card, history
from distrain.results.companions import BASE_FOLDER, CARD, Files, companion_files, write_files
from distrain.results.metadata import config_files
from distrain.results.result import write_notes
from distrain.results.result_form import Form, form_for
from distrain.results.rounding import StartOf, TensorToSave, rounded, safe_to_cast
from distrain.runtime import hardware
from distrain.runtime.files import building, write_json

SHARD_BYTES = 2 * 10**9
_INHERITED_NOTES = ("prompt_style", "data", "seed")


def export(
    source: ModelSource,
    spec: ModelSpec,
    out: Path,
    *,
    merge: bool = False,
    adapter_only: bool = False,
    precision: str | None = None,
    run_id: str | None = None,
    averaged: Mapping[int, Path] | None = None,
) -> LazyModel:
    """`out` appears whole or not at all. Returns the model that it holds.

    An adapter takes the form that loads as what was trained, unless `merge` or `adapter_only` says which.
    Tensors that training never loaded keep their dtype, unless `precision` is given.
    With `averaged`, a run's checkpoints by step of which `source` is the last, it writes their mean as a merged model.
    """
    lazy_model, files = loading.reopen(source, spec), companion_files(source)[0]
    form, shortfall = Form.MODEL, None
    if source.is_adapter and source.base and not (merge or averaged):
        form, shortfall = form_for(lazy_model, source.base, files, source.notes)
        form = Form.ADAPTER if adapter_only else form
    notes, value = _notes(source, form, precision, run_id), lazy_model.merged
    if averaged:
        earlier = averaging.sources_beside(source, list(averaged.values())[:-1])
        value = functools.partial(averaging.mean_of, [*(loading.reopen(each, spec) for each in earlier), lazy_model])
        notes["card"] = averaging.facts_of_the_mean(notes["card"], list(averaged))
    files[CARD] = card.model_card(notes, source, lazy_model, files, form, shortfall).encode()
    dtype = hardware.DTYPES[notes["precision"]]
    try:
        with building(out) as folder:
            if form is Form.MODEL:
                tensors = _in_dtype(ResultWeights(lazy_model, value=value), dtype, casts_all=bool(precision))
                _write_model(lazy_model, tensors, source, folder, dtype)
            elif form is Form.ADAPTER_WITH_BASE:
                _write_base(lazy_model, files, folder / BASE_FOLDER, dtype)
                _write_adapter(lazy_model, source, folder, dtype, on=out.absolute() / BASE_FOLDER)
            else:
                _write_adapter(lazy_model, source, folder, dtype)
            write_files(files, folder)
            write_notes(folder, notes)
    except (OSError, SafetensorError) as error:
        smaller = " The adapter alone needs less: checkpoint.adapter_only=true, or export --adapter-only."
        raise RunError(
            f"Could not write {out}: {error}. If the disk is full, free some space; then run the same command."
            + (smaller if shortfall and not adapter_only else "")
        ) from error
    return lazy_model


def round_as_exported(lazy_model: LazyModel, source: ModelSource, dtype: torch.dtype) -> None:
    """Lets `source`'s model load in `dtype` with the small update that its export keeps, and a plain cast loses.

    An adapter's update is apart from its base, and quantized weights are rounded in their own way.
    """
    start = _start_of_the_model(source)
    if dtype != torch.float32 and start and not (lazy_model.adapter or lazy_model.quantization):
        masters = ResultWeights(copy.copy(lazy_model))
        weights = _RoundedWeights(masters, dtype, _read_from(start, source), source.notes.get("seed", 0))
        lazy_model.trained = ConvertedWeights(weights, lazy_model.model)


class _RoundedWeights(StoredWeights):
    """Master weights whose matrices are safe to cast. Vectors are held in fp32."""

    def __init__(self, masters: ResultWeights, dtype: torch.dtype, start_of: StartOf, seed: int) -> None:
        super().__init__(masters.headers)
        self._masters, self._dtype, self._start_of, self._seed = masters, dtype, start_of, seed

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        value = self._masters.read(name)
        if value.ndim > 1 and name not in self._masters.buffers:
            tensor = TensorToSave(name, value, self._dtype, self._masters.first_name(name))
            value = safe_to_cast(tensor, self._start_of, self._seed)
        return rows_of(value, rows)


def _notes(source: ModelSource, form: Form, precision: str | None, run_id: str | None) -> dict[str, Any]:
    """The result's distrain.json. Only an adapter's has a local path, that of its base."""
    notes = {key: source.notes.get(key) for key in _INHERITED_NOTES}
    if form is not Form.MODEL and source.base:
        notes = source.notes | {"base": history.base_record(source.base)}
    start = _start_of_the_model(source) if form is Form.MODEL else source.notes.get("start")
    notes |= {
        "precision": precision or source.notes.get("precision", "fp32"),
        "run_id": run_id,
        "card": history.facts_of(source),
        "start": start and start | {"path": start["path"] if start["revision"] else None},
    }
    return {key: value for key, value in notes.items() if value is not None}


def _start_of_the_model(source: ModelSource) -> dict[str, Any] | None:
    return history.start_beneath(source.base) if source.base else source.notes.get("start")


def _write_model(
    lazy_model: LazyModel, tensors: Iterable[TensorToSave], source: ModelSource, folder: Path, dtype: torch.dtype
) -> None:
    start_of = _read_from(_start_of_the_model(source), source)
    _write_shards(rounded(tensors, start_of, source.notes.get("seed", 0)), folder)
    write_files(config_files(lazy_model.architecture, dtype), folder)


def _write_base(lazy_model: LazyModel, files: Files, folder: Path, dtype: torch.dtype) -> None:
    """The model under the adapter, rounded to nearest as it was in training."""
    folder.mkdir()
    tensors = _in_dtype(ResultWeights(lazy_model, value=lazy_model.value), dtype, casts_all=False)
    _write_shards(((tensor.name, tensor.value.to(tensor.dtype)) for tensor in tensors), folder)
    companions = {name: content for name, content in files.items() if name != CARD}
    write_files(companions | config_files(lazy_model.architecture, dtype), folder)


def _write_adapter(
    lazy_model: LazyModel, source: ModelSource, folder: Path, dtype: torch.dtype, on: Path | None = None
) -> None:
    """`on` is the base to name in place of its own. It is absolute, as PEFT starts from the working directory."""
    adapter, base = lazy_model.adapter, source.base
    assert adapter and base
    write_files(adapter.config_files(str(on), None) if on else adapter.config_files(base.path, base.revision), folder)
    first_names = {name: lazy_model.name_of(tensor) for name, tensor in adapter.tensors.items()}
    if source.checkpoint:  # PEFT wants a tied tensor under each of its names
        values = {name: lazy_model.value(first) for name, first in first_names.items()}
    else:
        stored = FileWeights(source.weight_files())
        values = {name: stored.read(name) for name in stored.names}
    continued = source.notes.get("start")
    start_of = _read_from(continued, source) if continued else functools.partial(_start_in_a_new_adapter, lazy_model)
    tensors = (TensorToSave(name, value, dtype, first_names.get(name, name)) for name, value in values.items())
    _save(dict(rounded(tensors, start_of, source.notes.get("seed", 0))), folder / "adapter_model.safetensors")


def _start_in_a_new_adapter(lazy_model: LazyModel, tensor: TensorToSave) -> torch.Tensor:
    """Only what began as a copy of base weights began on the half-precision grid; the rest is rounded to nearest."""
    assert lazy_model.adapter
    own = lazy_model.adapter.tensors.get(tensor.name)
    copied = lazy_model.adapter.copied_from(own, lambda base: lazy_model.value(lazy_model.name_of(base)))
    return tensor.value if copied is None else copied


def _read_from(record: dict[str, Any] | None, source: ModelSource) -> StartOf:
    """Without a record, training began from random weights, and rounding to nearest has no bias."""
    if record is None:
        return lambda tensor: tensor.value
    find = functools.cache(lambda: history.stored_start(record, source))

    def read(tensor: TensorToSave) -> torch.Tensor | None:
        stored, shape = find(), list(tensor.value.shape)
        header = stored.headers.get(tensor.name) if stored else None
        is_like = header and header.dtype in FLOAT_DTYPES and header.shape[1:] == shape[1:] and header.shape <= shape
        return stored.read(tensor.name) if stored and is_like else None

    return read


def _in_dtype(weights: ResultWeights, dtype: torch.dtype, *, casts_all: bool) -> Iterator[TensorToSave]:
    """Buffers such as router biases stay in fp32, and so does what a half-precision base keeps in fp32."""
    counts = collections.Counter(header.dtype for header in weights.headers.values())
    is_half = counts["BF16"] + counts["F16"] > counts["F32"]
    for name in weights.names:
        value, stored = weights.read(name), weights.headers[name].dtype
        if not value.is_floating_point() or name in weights.buffers:
            own = value.dtype
        elif (is_half and stored == "F32") or (name in weights.carried and not casts_all):
            own = FLOAT_DTYPES.get(stored, dtype)
        else:
            own = dtype
        yield TensorToSave(name, value.to(own) if name in weights.carried else value, own, weights.first_name(name))


def _write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    shards: list[tuple[Path, list[str]]] = []
    size = 0
    for shard in _in_shards(tensors):
        shards.append((folder / f"shard-{len(shards)}", list(shard)))
        size += sum(tensor.nbytes for tensor in shard.values())
        _save(shard, shards[-1][0])
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        named = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, named.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})


def _in_shards(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in tensors:
        if size >= SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
