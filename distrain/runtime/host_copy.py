"""Reads a result from a GPU without waiting for the work that was queued after it."""

import torch


class HostCopy:
    """A tensor's copy on the host, which is queued now and waited for only when it is read.

    `Tensor.item` would drain the GPU's whole queue, and leave it idle while the host logs and starts the next step.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read(self) -> torch.Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy
