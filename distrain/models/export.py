"""Writes a folder that stock transformers or PEFT loads, holding one shard of it in memory at a time."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from distrain.errors import RunError
from distrain.models import loading
from distrain.models.lazy_model import LazyModel
from distrain.models.metadata import write_config
from distrain.models.result import write_notes
from distrain.models.source import ADAPTER_CONFIG, ModelSource
from distrain.models.spec import ModelSpec
from distrain.runtime import hardware
from distrain.runtime.files import building, write_json

SHARD_BYTES = 2 * 10**9
_WEIGHTS_AND_HIDDEN = shutil.ignore_patterns("*.safetensors*", "*.bin", "*.bin.index.json", ".*")

Tensors = dict[str, torch.Tensor]


def export(
    source: ModelSource,
    spec: ModelSpec,
    out: Path,
    *,
    merge: bool = False,
    precision: str | None = None,
    run_id: str | None = None,
) -> None:
    """`out` appears whole or not at all. An adapter stays one unless `merge` is set; all else is an ordinary model."""
    precision = precision or source.notes.get("precision", "fp32")
    dtype, lazy_model = hardware.DTYPES[precision], loading.reopen(source, spec)
    notes = {"precision": precision, "prompt_style": source.notes.get("prompt_style"), "run_id": run_id}
    try:
        with building(out) as folder:
            shutil.copytree(source.folder, folder, ignore=_WEIGHTS_AND_HIDDEN, dirs_exist_ok=True)
            if lazy_model.adapter and not merge:
                notes = source.notes | _write_adapter(lazy_model, source, folder, dtype) | notes
            else:
                _write_model(lazy_model, folder, dtype)
            write_notes(folder, {key: value for key, value in notes.items() if value is not None})
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {out}: {error}. If the disk is full, free some space; then run the same command."
        ) from error


def _write_adapter(lazy_model: LazyModel, source: ModelSource, folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the notes that say where its base model now is."""
    adapter, base = lazy_model.adapter, source.base
    assert adapter and base
    # PEFT wants a tied tensor under each of its names.
    names = {saved: lazy_model.name_of(tensor) for saved, tensor in adapter.tensors.items()}
    _save(
        {saved: lazy_model.value(name).to(dtype) for saved, name in names.items()}, folder / "adapter_model.safetensors"
    )
    adapter.save_config(folder, base.path, base.revision)
    return {"base": {"path": base.path, "revision": base.revision, "fingerprint": base.fingerprint}}


def _write_model(lazy_model: LazyModel, folder: Path, dtype: torch.dtype) -> None:
    (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    write_config(lazy_model, folder, str(dtype).removeprefix("torch."))
    shards: list[tuple[Path, list[str]]] = []
    size = 0
    for shard in _in_shards(_stock_tensors(lazy_model, dtype)):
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


def _stock_tensors(lazy_model: LazyModel, dtype: torch.dtype) -> Iterator[Tensors]:
    """A layer at a time, under the names that the hub's files use. Router biases and other buffers stay in fp32."""

    def value(name: str) -> torch.Tensor:
        merged = lazy_model.merged(name)
        return merged.to(dtype) if isinstance(lazy_model.tensors[name], nn.Parameter) else merged

    def layer_of(name: str) -> str | None:
        return next((part for part in name.split(".") if part.isdecimal()), None)

    for _, names in itertools.groupby(lazy_model.stock_names, layer_of):
        yield revert_weight_conversion(lazy_model.model, {name: value(name) for name in names})


def _in_shards(layers: Iterable[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    for layer in layers:
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard.clear()
        shard |= layer
    yield shard


def _save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
