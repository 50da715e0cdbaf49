"""Reads weights a tensor at a time, from a model's files or from a checkpoint."""

import functools
import math
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open

from distrain.checkpoint.format import WEIGHTS, Checkpoint
from distrain.errors import UserError

ALL_ROWS = slice(None)
FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_OTHER_DTYPES = {"F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_OTHER_DTYPES |= {"I8": torch.int8, "U8": torch.uint8, "I32": torch.int32}
QUANTIZED = "quantized"


class Header(NamedTuple):
    """How a tensor is stored. `dtype` is as safetensors spells it, or QUANTIZED."""

    dtype: str
    shape: list[int]


class Weights(Protocol):
    """Named tensors that can be read one at a time."""

    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """A tensor, or some rows of it, on the CPU. The caller may keep and change it."""


class StoredWeights:
    """Tensors under the names that a model's files give them. This base class knows them, but holds no values."""

    def __init__(self, headers: Mapping[str, Header]) -> None:
        self.headers, self.names = headers, headers.keys()

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        raise KeyError(name)


def rows_of(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor if rows == ALL_ROWS else tensor[rows].clone()


class CheckpointWeights(StoredWeights):
    """The model weights in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        keys = [key for key in checkpoint.tensors if key.startswith(WEIGHTS)]
        super().__init__({key.removeprefix(WEIGHTS): Header("F32", list(checkpoint.shape(key))) for key in keys})

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        if rows == ALL_ROWS:
            return self.checkpoint.read(WEIGHTS + name)
        count, *row = self.headers[name].shape
        span, width = range(count)[rows], math.prod(row)
        values = self.checkpoint.read_range(WEIGHTS + name, span.start * width, (span.start + len(span)) * width)
        return values.view(len(span), *row)


class FileWeights(StoredWeights):
    """The tensors in a transformers or PEFT folder."""

    def __init__(self, files: list[Path]) -> None:
        by_file = {file: _headers_in(file) for file in files}
        self._files = {name: file for file, headers in by_file.items() for name in headers}
        super().__init__({name: by_file[file][name] for name, file in self._files.items()})

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        file = self._files[name]
        if file.suffix == ".bin":
            return rows_of(_load_pickle(file)[name], rows).clone()
        with safe_open(file, "pt") as tensors:  # opened each time, so that its pages do not stay in this process
            return (tensors.get_tensor(name) if rows == ALL_ROWS else tensors.get_slice(name)[rows]).clone()


def _headers_in(file: Path) -> dict[str, Header]:
    try:
        if file.suffix == ".bin":
            spelled = {dtype: name for name, dtype in (FLOAT_DTYPES | _OTHER_DTYPES).items()}
            tensors = {name: value for name, value in _load_pickle(file).items() if isinstance(value, torch.Tensor)}
            return {name: Header(spelled.get(t.dtype, str(t.dtype)), list(t.shape)) for name, t in tensors.items()}
        with safe_open(file, "pt") as stored:
            slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
            return {name: Header(part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    except (SafetensorError, RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{file} cannot be read ({str(error)[:200]}). Download or copy it again.") from error


def _load_pickle(file: Path) -> dict[str, torch.Tensor]:
    return _load_pickle_as_of(file, file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _load_pickle_as_of(file: Path, _modified: int) -> dict[str, torch.Tensor]:
    """Files from before torch 1.6 are no zip archives, and cannot be mapped into memory."""
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
