"""Hands a script to sbatch, and asks sinfo about the nodes."""

import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from distrain.errors import UserError
from distrain.runtime.secrets import redact

log = logging.getLogger(__name__)

_SINFO_SECONDS = 20


def submit(script: str, log_folder: Path, unset: list[str]) -> str:
    """Returns the job's id. The script goes through a pipe, so that secrets in `slurm.setup` reach no file of ours."""
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch on this machine. Submit from a login node of the cluster, see the script with "
            "--dry-run, or train here with `distrain train`."
        )
    try:
        log_folder.mkdir(parents=True, exist_ok=True)  # Slurm fails a job in silence if it is missing
    except OSError as error:
        raise UserError(f"Cannot make {log_folder}: {error.strerror}. Set another output_dir.") from error
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    answer = subprocess.run(["sbatch", "--parsable"], input=script, env=environ, capture_output=True, text=True)
    remarks = redact(answer.stderr.strip())
    if answer.returncode:
        raise UserError(
            f"Slurm refused the job:\n{remarks}\n"
            "Check --nodes and the slurm keys (gpus_per_node, partition, account, time, args) against `sinfo`; "
            "--dry-run shows what was asked for."
        )
    if remarks:
        log.warning("%s", remarks)
    return answer.stdout.strip().rpartition("\n")[2].partition(";")[0]  # JOB;CLUSTER, after any greeting of the site's


def largest_node_mib(partitions: str | None) -> int | None:
    """The most memory of a node in these partitions, or in the default one. None if Slurm does not say."""
    command = [
        "sinfo",
        "--noheader",
        "--exact",
        "--format=%P %m",
        *([f"--partition={partitions}"] if partitions else []),
    ]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=_SINFO_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return max(map(int, re.findall(r" (\d+)" if partitions else r"\* (\d+)", listed)), default=None)
