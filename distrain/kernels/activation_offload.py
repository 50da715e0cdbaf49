"""Keeps the inputs of checkpointed layers in host memory. The copies run on a stream beside the layers."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

# Pinned memory is cached by size, rounded up to a power of two. Equal blocks waste none, whatever the lengths.
_BLOCK_BYTES = 32 << 20


class ActivationOffload:
    """One model's. An input leaves while its own layer runs, and returns during the backward of the layer after it."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._latest: Any = lambda: None  # a weak reference, which ends with the micro-batch's graph

    @contextmanager
    def of(self, hidden: torch.Tensor) -> Iterator[None]:
        """Around the checkpoint that saves `hidden`."""
        self._stream = self._stream or torch.get_device_module(hidden.device).Stream()
        stored, identity = _Stored(hidden, self._stream, self._latest), id(hidden)
        self._latest = weakref.ref(stored)
        with saved_tensors_hooks(lambda saved: stored if id(saved) == identity else saved, _unpack):
            yield
        stored.wait()  # before the device's memory can be used again


def _unpack(saved: Any) -> torch.Tensor:
    return saved.take() if isinstance(saved, _Stored) else saved


def host_block(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


class _Stored:
    """A tensor in host memory."""

    def __init__(self, tensor: torch.Tensor, stream: Any, earlier: Any) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.stream, self.earlier = stream, earlier
        self.on_device: torch.Tensor | None = tensor.detach().contiguous()
        self.blocks = [host_block(block) for block in _blocks(self.on_device)]
        self._copy(self.blocks, _blocks(self.on_device))

    def wait(self) -> torch.Tensor | None:
        """Makes the device wait for the copy, and gives up the tensor there. The host goes on."""
        torch.get_device_module(self.device).current_stream().wait_stream(self.stream)
        tensor, self.on_device = self.on_device, None
        return tensor

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            self._copy(_blocks(self.on_device), self.blocks)

    def take(self) -> Any:
        self.fetch()
        tensor = self.wait()
        if earlier := self.earlier():
            earlier.fetch()
        return tensor

    def _copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        devices = torch.get_device_module(self.device)
        self.stream.wait_stream(devices.current_stream())
        with devices.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)


def _blocks(tensor: torch.Tensor) -> list[torch.Tensor]:
    return list(tensor.view(-1).split(_BLOCK_BYTES // tensor.itemsize))
