"""What this rank's device can do, and how much memory it has."""

import ctypes
import gc
import os
import platform
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from distrain.errors import UserError
from distrain.runtime.cuda_check import refuse_unusable_gpus
from distrain.runtime.gpus import find_gpu
from distrain.runtime.rendezvous import RANKS_PER_GPU

GIB = 1 << 30
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt
_USUAL_MMAP_THRESHOLD = 32 << 20  # the most that glibc raises it to by itself
_reusing = threading.Lock()  # held within `reusing_freed_memory`


def default_device() -> torch.device:
    """The device that models run on, ready for use."""
    # From Hopper on, SDPA would prefer cuDNN, which builds a graph for each shape. Only a checked call turns it on.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    refuse_unusable_gpus()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def ranks_per_gpu() -> int:
    """More than 1 under `distrain train --share-gpus`."""
    return int(os.environ.get(RANKS_PER_GPU, "1"))


def choose_precision(wanted: str, device: torch.device) -> str:
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        has_bf16 = features.get("amx_bf16") or features.get("avx512_bf16")
        return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp32"
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bf16" and not has_bf16:
        raise UserError(f"{device_name(device)} has no bf16. Set train.precision to fp16, fp32 or auto.")
    return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp16"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device, precision: str) -> float | None:
    gpu = find_gpu(device_name(device))
    return gpu.tflops * 1e12 / ranks_per_gpu() if gpu and precision != "fp32" else None


def total_memory(device: torch.device, local_ranks: int) -> int:
    """One rank's share in bytes. Never free memory, which would make `auto` depend on the moment."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // ranks_per_gpu()
    return host_memory() // local_ranks


def host_memory() -> int:
    """The bytes that this node's ranks may use together: the machine's, or less under Slurm or in a container."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu))  # 0 means all
    return min([*limits, mebibytes << 20] if mebibytes else limits)


def _cgroup_limits(membership: Path, root: Path) -> Iterator[int]:
    """Those of this process's cgroup and of the ones above it, in both versions of cgroups."""
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            own, name = Path(group.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            files = [root / controllers / folder / name for folder in (own, *own.parents)]
            texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            yield from map(int, filter(str.isdecimal, texts))


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: allocated tensors on a GPU, the process's resident size on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def forget_peak(device: torch.device) -> None:
    """After the start-up checks: hand back what they held on a GPU, and leave it out of the run's peak."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@contextmanager
def reusing_freed_memory(device: torch.device) -> Iterator[None]:
    """Keeps glibc from unmapping each large CPU tensor that is freed, as the next one would fault its pages in again.

    Only for steps, whose sizes repeat. Other work can grow the heap without bound, and Linux refuses to fork a process
    whose heap is larger than memory. Of nested blocks, the outermost decides.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or not _reusing.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, GIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * GIB - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
        libc.malloc_trim(0)
        _reusing.release()
