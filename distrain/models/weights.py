"""Reads stored weights a tensor at a time, under the names that the live model gives them."""

import copy
import functools
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from distrain.checkpoint.format import WEIGHTS, Checkpoint
from distrain.errors import UserError
from distrain.models.source import ModelSource


class Weights(Protocol):
    """Named tensors that can be read one at a time."""

    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> torch.Tensor:
        """A tensor on the CPU that the caller may keep and change."""


class CheckpointWeights:
    """The model weights in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.names = {key.removeprefix(WEIGHTS) for key in checkpoint.tensors if key.startswith(WEIGHTS)}

    def read(self, name: str) -> torch.Tensor:
        return self.checkpoint.read(WEIGHTS + name)


class FileWeights:
    """The tensors of a transformers or PEFT folder, under the names that the files give them."""

    def __init__(self, source: ModelSource) -> None:
        self._files = {name: file for file in source.weight_files() for name in _names_in(file)}
        self.names = self._files.keys()

    def read(self, name: str) -> torch.Tensor:
        file = self._files[name]
        if file.suffix == ".bin":
            return _load_pickle(file)[name].clone()
        with safe_open(file, "pt") as tensors:  # opened each time, so that its pages do not stay in this process
            return tensors.get_tensor(name).clone()


class ConvertedWeights:
    """Stored weights under the live model's names: transformers' renamings and conversions, one tensor at a time."""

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
