"""Importing DeepSpeed, and building its CPU optimizer."""

import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from distrain.recipe import OptimConfig
from distrain.runtime.world import World, ensure_process_group

log = logging.getLogger(__name__)


def import_deepspeed(world: World) -> Any:
    ensure_process_group(world)
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    # It takes its device from this variable, which a lone process lacks, and which Slurm's binding can make too high.
    os.environ["LOCAL_RANK"] = (
        str(world.device.index) if world.device.type == "cuda" else os.environ.get("LOCAL_RANK", "0")
    )
    with redirect_stdout(sys.stderr):
        import deepspeed

    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, once a rank
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # A private switch. On a CPU, DeepSpeed would spend 90 s compiling a shared-memory op; gloo does the same job.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)
    return deepspeed


def cpu_adam(optim: OptimConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
    """DeepSpeed's Adam for an offloaded state, or None, said aloud, if it cannot be built."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from torch.utils.cpp_extension import get_default_build_root

    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    builds.mkdir(parents=True, exist_ok=True)
    # torch's own lock is a file that a killed build leaves behind; the next one would wait on it for ever.
    with FileLock(builds / "distrain.lock"):
        for stale in builds.rglob("cpu_adam/lock"):
            stale.unlink()
        try:
            return DeepSpeedCPUAdam(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps)
        except RuntimeError as error:
            log.warning("DeepSpeed's CPU Adam did not build (%s); torch's fused AdamW runs instead.", str(error)[:200])
            return None
