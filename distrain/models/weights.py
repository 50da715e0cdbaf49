"""Reads stored weights a tensor at a time, under the names that the live model gives them."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from distrain.checkpoint.format import WEIGHTS, Checkpoint
from distrain.errors import UserError
from distrain.models.source import ModelSource
from distrain.runtime.files import read_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


class Weights(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> torch.Tensor:
        """A tensor on the CPU that the caller may keep and change."""


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.names = {key.removeprefix(WEIGHTS) for key in checkpoint.tensors if key.startswith(WEIGHTS)}

    def read(self, name: str) -> torch.Tensor:
        return self.checkpoint.read(WEIGHTS + name)


class FileWeights:
    """The tensors of a transformers or PEFT folder, under the names that the files give them."""

    def __init__(self, source: ModelSource) -> None:
        self._files = {name: file for file in weight_files(source) for name in _names_in(file)}
        self.names = self._files.keys()

    def read(self, name: str) -> torch.Tensor:
        file = self._files[name]
        if file.suffix == ".bin":
            return _load_pickle(file)[name].clone()
        with safe_open(file, "pt") as tensors:  # opened each time, so that its pages do not stay in this process
            return tensors.get_tensor(name).clone()


class ConvertedWeights:
    """Applies transformers' own renamings and conversions, such as fusing experts, to one tensor at a time."""

    def __init__(self, stored: Weights, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        self._stored, self._model = stored, model
        steps = get_model_conversion_mapping(model)
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._made_with: dict[str, str] = {}  # a conversion with several results goes by the name of its first
        live = model.state_dict()
        for key in sorted(stored.names, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, live)
            if name not in live and key in live:
                name, pattern = key, None
            self._sources[name].append((key, pattern))
            targets = self._converters[pattern].target_patterns if pattern else [name]
            self._made_with |= {name.replace(targets[0], target): name for target in targets}
        self.names = self._made_with.keys()

    def read(self, name: str) -> torch.Tensor:
        first = self._made_with[name]
        key, pattern = self._sources[first][0]
        if pattern is None:
            return self._stored.read(key)
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._sources[first]:
            converter.add_tensor(first, key, pattern, functools.partial(self._stored.read, key))
        result = converter.convert(first, model=self._model, config=self._model.config)[name]
        return result[0] if isinstance(result, list) else result


def weight_files(source: ModelSource) -> list[Path]:
    """Downloads them if the origin is on the hub."""
    fetch: Callable[..., str | None] = functools.partial(cached_file, source.folder, revision=source.revision)
    try:
        for name in _WEIGHT_FILES:
            if file := fetch(name, _raise_exceptions_for_missing_entries=False):
                return [Path(file)]
            if index := fetch(f"{name}.index.json", _raise_exceptions_for_missing_entries=False):
                return [Path(str(fetch(shard))) for shard in sorted(set(read_json(Path(index))["weight_map"].values()))]
    except OSError as error:
        raise UserError(f"Cannot get the weights of {source.folder}: {str(error).splitlines()[0]}") from error
    raise UserError(f"{source.folder} holds no weights. To train its architecture from scratch, use model.config.")


def fingerprint(source: ModelSource) -> str:
    """Tells one set of weights from another by sizes and sampled blocks, without reading them all."""
    if source.checkpoint:
        return xxhash.xxh3_64_hexdigest(repr(sorted(Checkpoint(source.checkpoint).files.items())).encode())
    digest = xxhash.xxh3_64()
    for path in weight_files(source):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(64):
                file.seek(size * sample // 64)
                digest.update(file.read(1 << 14))
    return digest.hexdigest()


def _names_in(file: Path) -> list[str]:
    try:
        if file.suffix == ".bin":
            return list(_load_pickle(file))
        with safe_open(file, "pt") as tensors:
            return tensors.keys()
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download or copy it again.") from error


@functools.lru_cache(maxsize=1)
def _load_pickle(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
