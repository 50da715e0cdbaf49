"""Writes a folder that stock transformers or PEFT loads, holding one shard of it in memory at a time."""

import collections
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from distrain.errors import RunError
from distrain.models import card, history, loading
from distrain.models.companions import CARD, Files, companion_files, write_files
from distrain.models.conversion import Tensors
from distrain.models.lazy_model import LazyModel
from distrain.models.metadata import config_files
from distrain.models.result import write_notes
from distrain.models.result_form import BASE_FOLDER, Form, form_for
from distrain.models.result_weights import ResultWeights
from distrain.models.rounding import StartOf, TensorToSave, rounded
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.models.weights import FLOAT_DTYPES, FileWeights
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
) -> LazyModel:
    """`out` appears whole or not at all. Returns the model that it holds.

    An adapter takes the form that loads as what was trained, unless `merge` or `adapter_only` says which.
    Tensors that training never loaded keep their dtype, unless `precision` is given.
    """
    notes: dict[str, Any] = {key: source.notes.get(key) for key in _INHERITED_NOTES}
    notes |= {"precision": precision or source.notes.get("precision", "fp32"), "run_id": run_id}
    notes["card"] = history.facts_of(source)
    dtype, lazy_model = hardware.DTYPES[notes["precision"]], loading.reopen(source, spec)
    try:
        files: Files = companion_files(source)[0]
        form, shortfall = Form.MODEL, None
        if source.is_adapter and source.base and not merge:
            form, shortfall = form_for(lazy_model, source.base, files)
            form = Form.ADAPTER if adapter_only else form
        with building(out) as folder:
            if form is Form.MODEL:
                start = history.start_beneath(source.base) if source.base else source.notes.get("start")
                tensors = _in_dtype(ResultWeights(lazy_model), dtype, casts_all=bool(precision))
                _write_shards(rounded(tensors, _start_of(start, source), notes["seed"] or 0), folder)
                files |= config_files(lazy_model.architecture, dtype)
            else:
                assert source.base
                start = source.notes.get("start")
                notes = source.notes | notes | {"base": history.base_record(source.base)}
                if form is Form.ADAPTER_WITH_BASE:
                    _write_base(lazy_model, files, folder / BASE_FOLDER, dtype)
                files |= _adapter_config(lazy_model, source.base, out if form is Form.ADAPTER_WITH_BASE else None)
                _write_adapter(lazy_model, source, folder, dtype)
            files[CARD] = card.model_card(notes, source, lazy_model, files, form, shortfall).encode()
            notes["start"] = start and start | {"path": start["path"] if start["revision"] else None}  # none local
            write_files(files, folder)
            write_notes(folder, {key: value for key, value in notes.items() if value is not None})
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {out}: {error}. If the disk is full, free some space; then run the same command."
        ) from error
    return lazy_model


def _adapter_config(lazy_model: LazyModel, base: ModelSource, with_base_in: Path | None) -> Files:
    assert lazy_model.adapter
    if with_base_in:  # PEFT takes a relative path from the working directory
        return lazy_model.adapter.config_files(str(with_base_in.absolute() / BASE_FOLDER), None)
    return lazy_model.adapter.config_files(base.path, base.revision)


def _write_base(lazy_model: LazyModel, files: Files, folder: Path, dtype: torch.dtype) -> None:
    """The model under the adapter, rounded to nearest as it was in training."""
    folder.mkdir()
    tensors = _in_dtype(ResultWeights(lazy_model, merge=False), dtype, casts_all=False)
    _write_shards(((tensor.name, tensor.value.to(tensor.dtype)) for tensor in tensors), folder)
    write_files(files | config_files(lazy_model.architecture, dtype), folder)


def _write_adapter(lazy_model: LazyModel, source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    adapter = lazy_model.adapter
    assert adapter
    first_names = {name: lazy_model.name_of(tensor) for name, tensor in adapter.tensors.items()}
    if source.checkpoint:  # PEFT wants a tied tensor under each of its names
        values = {name: lazy_model.value(first) for name, first in first_names.items()}
    else:
        stored = FileWeights(source.weight_files())
        values = {name: stored.read(name) for name in stored.names}

    def start_in_a_new_adapter(tensor: TensorToSave) -> torch.Tensor:
        """Only what began as a copy of base weights began on the grid of a half precision."""
        copied = adapter.copied_from(adapter.tensors.get(tensor.name), lambda base: lazy_model.value(name_of(base)))
        return tensor.value if copied is None else copied

    name_of, continued = lazy_model.name_of, source.notes.get("start")
    start_of = _start_of(continued, source) if continued else start_in_a_new_adapter
    tensors = (TensorToSave(name, value, dtype, first_names.get(name, name)) for name, value in values.items())
    _save(dict(rounded(tensors, start_of, source.notes.get("seed", 0))), folder / "adapter_model.safetensors")


def _start_of(record: dict[str, Any] | None, source: ModelSource) -> StartOf:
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
