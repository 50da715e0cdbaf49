"""Writes a folder that stock transformers or PEFT loads, holding one shard of it in memory at a time."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from distrain.errors import RunError
from distrain.models import card, loading
from distrain.models.companions import Files, companion_files, write_files
from distrain.models.conversion import Tensors
from distrain.models.lazy_model import LazyModel
from distrain.models.metadata import base_record, config_files
from distrain.models.result import write_notes
from distrain.models.result_weights import ResultWeights
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec
from distrain.models.weights import FLOAT_DTYPES, FileWeights
from distrain.runtime import hardware
from distrain.runtime.files import building, write_json

SHARD_BYTES = 2 * 10**9


def export(
    source: ModelSource,
    spec: ModelSpec,
    out: Path,
    *,
    merge: bool = False,
    precision: str | None = None,
    run_id: str | None = None,
) -> None:
    """`out` appears whole or not at all. An adapter stays one unless `merge` is set; all else is an ordinary model.

    Tensors that training never loaded keep their dtype, unless `precision` is given.
    """
    notes: dict[str, Any] = {"precision": precision or source.notes.get("precision", "fp32"), "run_id": run_id}
    notes |= {"prompt_style": source.notes.get("prompt_style"), "card": card.facts_of(source)}
    dtype, lazy_model = hardware.DTYPES[notes["precision"]], loading.reopen(source, spec)
    is_adapter = source.is_adapter and not merge
    try:
        files: Files = companion_files(source)[0]
        files[card.CARD] = card.model_card(notes, source, lazy_model, files, is_adapter=is_adapter).encode()
        with building(out) as folder:
            if is_adapter:
                notes = source.notes | _write_adapter(lazy_model, source, folder, dtype) | notes
            else:
                files |= config_files(lazy_model.architecture, dtype)
                _write_shards(_in_dtype(ResultWeights(lazy_model), dtype, casts_all=bool(precision)), folder)
            write_files(files, folder)
            write_notes(folder, {key: value for key, value in notes.items() if value is not None})
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {out}: {error}. If the disk is full, free some space; then run the same command."
        ) from error


def _write_adapter(lazy_model: LazyModel, source: ModelSource, folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the notes that say where its base model now is."""
    adapter, base = lazy_model.adapter, source.base
    assert adapter and base
    if source.checkpoint:  # PEFT wants a tied tensor under each of its names
        tensors = {name: lazy_model.value(lazy_model.name_of(tensor)) for name, tensor in adapter.tensors.items()}
    else:
        stored = FileWeights(source.weight_files())
        tensors = {name: stored.read(name) for name in stored.names}
    _save({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    write_files(adapter.config_files(base.path, base.revision), folder)
    return {"base": base_record(base)}


def _in_dtype(weights: ResultWeights, dtype: torch.dtype, *, casts_all: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Buffers such as router biases stay in fp32, and so does what a half-precision base keeps in fp32."""
    counts = collections.Counter(header.dtype for header in weights.headers.values())
    is_half = counts["BF16"] + counts["F16"] > counts["F32"]
    for name in weights.names:
        value, stored = weights.read(name), weights.headers[name].dtype
        if not value.is_floating_point() or name in weights.buffers:
            yield name, value
        elif (is_half and stored == "F32") or (name in weights.carried and not casts_all):
            yield name, value.to(FLOAT_DTYPES.get(stored, dtype))
        else:
            yield name, value.to(dtype)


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
