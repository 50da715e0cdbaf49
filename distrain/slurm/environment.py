"""Which of the caller's environment variables reach a job."""

import re
from collections.abc import Mapping

# What Slurm, its MPI plugins or a batch script set within an allocation: its nodes, tasks, memory and devices.
_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_NAMES = {
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"),
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
}
# These say how to reach the cluster and how its commands behave.
_OF_THE_CLUSTER = (
    *("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_", "SLURM_MPI_TYPE"),
    *("SLURM_TIME_FORMAT", "SLURM_DEBUG_FLAGS", "SLURM_EXIT_", "SLURM_HOME", "SLURM_ROOT"),
)


def variables_of_the_allocation(environ: Mapping[str, str]) -> list[str]:
    """Those of the `salloc`, `srun` or job that the caller is in. A new job's `srun` would take them for its own."""
    if not (job := environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")):
        return []
    names = [name for name in environ if name.startswith(_PREFIXES) or name in _NAMES]
    is_own_folder = job in re.findall(r"\d+", environ.get("TMPDIR", ""))  # which ends with the allocation
    return [name for name in names if not name.startswith(_OF_THE_CLUSTER)] + (["TMPDIR"] if is_own_folder else [])
