"""Tells a job that Slurm has requeued, or torchrun has restarted, from a new one with the same command."""

import os
from collections.abc import Mapping


def job_attempts() -> dict[str, int]:
    """For each job that this process is part of, how often it has been restarted."""
    attempts = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        attempts[f"slurm {job}"] = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    if job := os.environ.get("TORCHELASTIC_RUN_ID"):
        name = f"process {os.getppid()}" if job == "none" else job  # its default; the launcher outlives its ranks
        attempts[f"torchrun {name}"] = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
    return attempts


def is_restart_of(earlier: Mapping[str, int]) -> bool:
    """`earlier` is what `job_attempts` gave then."""
    return any(job in earlier and earlier[job] < attempt for job, attempt in job_attempts().items())
