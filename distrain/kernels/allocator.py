"""Expandable segments for PyTorch's CUDA allocator, so that micro-batches of varying size do not fragment memory."""

import os

import torch

_PROBE_BYTES = 1 << 26


def is_left_to_us() -> bool:
    """A user's own allocator settings stand."""
    return not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()


def set_expandable_segments(on: bool) -> None:
    """Not through the environment, which torch reads only once, so that a failed check could not undo it."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")


def check_expandable_segments(device: torch.device) -> None:
    """Raises where the driver cannot map memory that way, as under some virtual GPUs."""
    torch.cuda.empty_cache()  # or the probe could be served from an old segment
    set_expandable_segments(True)
    try:
        torch.ones(_PROBE_BYTES, dtype=torch.uint8, device=device)[-1].item()
    finally:
        set_expandable_segments(False)
