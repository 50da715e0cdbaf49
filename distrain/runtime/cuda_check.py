"""Refuses a GPU that the installed torch cannot use, and names the wheel that can.

Otherwise an old driver means training on the CPU without a word, and an old card "no kernel image" in the first step.
"""

import functools
import os
import re
import warnings

import torch

from distrain.errors import UserError

_OR_CPU = 'To run on CPUs, set CUDA_VISIBLE_DEVICES="".'
_OLDEST_CARD, _NEWEST_CU126_CARD = 50, 90  # compute capabilities of the published wheels


@functools.cache
def refuse_unusable_gpus() -> None:
    if not torch.version.cuda or not (gpus := torch.cuda.device_count()):  # counted by NVML, which any driver answers
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        raise UserError(f"{_why_cuda_fails(str(error))} {_OR_CPU}") from None
    # Every rank checks all of the node's GPUs that are in use, because only the first rank reports a mistake.
    for index in range(min(gpus, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))):
        major, minor = torch.cuda.get_device_capability(index)
        if not _has_kernels(capability := 10 * major + minor):
            wheel = _install("cu126" if capability <= _NEWEST_CU126_CARD else "cu130")
            raise UserError(
                f"torch {torch.__version__} has no kernels for GPU {index}, {torch.cuda.get_device_name(index)} "
                f"(compute capability {major}.{minor}). "
                f"{wheel if capability >= _OLDEST_CARD else 'No current wheel has.'} {_OR_CPU}"
            )


def _why_cuda_fails(error: str) -> str:
    if not (found := re.search(r"too old \(found version (\d+)\)", error)):
        return f"This machine has GPUs, but CUDA does not start ({error.strip()}). Check the driver with nvidia-smi."
    major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
    cause = (
        f"The NVIDIA driver supports CUDA {major}.{minor}, and torch {torch.__version__} needs {torch.version.cuda}."
    )
    if major < 12:
        return f"{cause} No current wheel runs on it: update the driver, to 525 or newer for the cu126 wheel."
    blackwell = " A Blackwell card needs cu128 or cu129 in place of cu126." if (major, minor) >= (12, 8) else ""
    return f"{cause} {_install('cu126' if major == 12 else 'cu130')}{blackwell} Or update the driver."


def _has_kernels(capability: int) -> bool:
    """Binary code (`sm_80`) runs on later cards of its major version; PTX (`compute_80`) on every later card."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        int(number) <= capability and (kind == "compute" or int(number) // 10 == capability // 10)
        for kind, number in built
    )


def _install(build: str) -> str:
    release = torch.__version__.partition("+")[0]
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install the {build} wheel: `pip install torch=={release}+{build} --extra-index-url {index}`."
