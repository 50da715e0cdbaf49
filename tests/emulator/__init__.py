"""An emulated H100 for the CPU build of torch. docs/hardware.md says what it shows, and what it cannot.

Tensors really have device `cuda`. Their memory is the host's, and each operator runs its CPU kernel under CUDA's rules.
This is the one place that patches torch. Importing this package imports no torch.

    native/         the device: allocators, host syncs, what torch asks of a backend, and dispatch
    library.py      builds and loads that
    torch_cuda.py   `torch.cuda` on top of it
    kernels.py      operators that only CUDA has. Add here one that fails as "not implemented for CPU"
    startup/        turns it on in each Python process that has `environment()`
    forwarding.py   runs the tests that are marked `gpu` in such a process
"""

import os
import shutil
import sys
from pathlib import Path

from tests.emulator import library

GPUS = "EMULATED_GPUS"
GIB = "EMULATED_GPU_GIB"


def why_unavailable():
    """Why this machine cannot run the emulator, or None if it can."""
    if not (library.TORCH / "lib" / "libtorch_cpu.so").exists():
        return "the emulated GPU needs Linux"
    if any((library.TORCH / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return "the emulated GPU needs the CPU build of torch, from https://download.pytorch.org/whl/cpu"
    if not shutil.which(library.COMPILER):
        return f"the emulated GPU needs a C++ compiler, and {library.COMPILER} is not installed"
    return None


def environment(gpus):
    """The variables with which a new Python process, and each that it starts, has that many GPUs."""
    here = Path(__file__).parent
    paths = [here / "startup", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    visible = ",".join(map(str, range(gpus)))
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), GPUS: str(gpus), "CUDA_VISIBLE_DEVICES": visible}


def is_on():
    return GPUS in os.environ


def restart_unless_on_a_gpu():
    """For a program that is run with `python -m`: without a GPU, it starts again with an emulated one."""
    import torch

    if not torch.cuda.is_available():
        if reason := why_unavailable():
            sys.exit(f"This needs a GPU, and {reason}.")
        command = [sys.executable, "-m", sys.modules["__main__"].__spec__.name, *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | environment(1))
