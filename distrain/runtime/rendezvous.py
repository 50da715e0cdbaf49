"""The environment variables by which ranks find each other: under plain `srun`, and when they share a GPU."""

import math
import os
import re
import subprocess
from collections.abc import Mapping

import psutil

# Below torchrun's 29400 and 29500, and below the ports that Linux hands to outgoing connections.
_PORTS = range(15000, 29000)
_PORTS_BETWEEN_STEPS = 1009
RANKS_PER_GPU = "DISTRAIN_RANKS_PER_GPU"


def rank_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """torch.distributed's variables for a task of `srun`.

    Empty under another launcher, and for a lone process: a batch script sees `SLURM_NTASKS` too, but is no step.
    """
    if "RANK" in environ or int(environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or _was_typed_at_a_prompt(environ):
        return {}
    tasks_by_node = _tasks_by_node(environ["SLURM_STEP_TASKS_PER_NODE"])
    return {
        "RANK": environ["SLURM_PROCID"],
        "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environ["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node[int(environ["SLURM_NODEID"])]),
        "MASTER_ADDR": environ.get("MASTER_ADDR")
        or ("127.0.0.1" if len(tasks_by_node) == 1 else _address(_first_node(environ["SLURM_STEP_NODELIST"]))),
        "MASTER_PORT": environ.get("MASTER_PORT") or str(_port(environ)),
    }


def shared_gpu_environment(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU of one host. So each rank claims its own host, and they talk over loopback."""
    return {
        "NCCL_HOSTID": f"distrain-rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        RANKS_PER_GPU: str(math.ceil(ranks / gpus)),
    }


def _was_typed_at_a_prompt(environ: Mapping[str, str]) -> bool:
    """In `srun -n 4 --pty bash` only task 0 gets the terminal, so no other task will run this command.

    An interactive shell starts each command in a new process group, which `srun --pty COMMAND` and scripts do not.
    """
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    task = int(environ.get("SLURM_TASK_PID", -1))
    is_inherited = psutil.pid_exists(task) and not psutil.Process(task).terminal()  # by a job submitted from there
    return not is_inherited and os.getpgrp() != task


def _tasks_by_node(counts: str) -> list[int]:
    """`8(x2),4` is `[8, 8, 4]`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _first_node(node_list: str) -> str:
    """`rack[1-2]-gpu[07,09],spare` starts with `rack1-gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]


def _address(node: str) -> str:
    """A node's name need not be a host name. Inside a container there is no `scontrol` to ask, and it has to do."""
    try:
        described = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return node
    found = re.search(r"\bNodeAddr=(\S+)", described.stdout)
    return found[1] if found else node


def _port(environ: Mapping[str, str]) -> int:
    """Differs between jobs that share a node, and between the steps of one job."""
    job, step = int(environ["SLURM_JOB_ID"]), int(environ["SLURM_STEP_ID"])
    return _PORTS[(job + step * _PORTS_BETWEEN_STEPS) % len(_PORTS)]
