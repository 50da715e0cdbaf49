"""The `#SBATCH` lines of a script. sbatch reads them with its own quoting rules, not the shell's."""

import re
from pathlib import Path

from distrain.errors import UserError
from distrain.recipe import SlurmConfig

SECONDS_TO_SAVE = 300
CORES_PER_GPU = 4


def header(slurm: SlurmConfig, nodes: int, place: dict[str, str]) -> list[str]:
    """One task a GPU. `slurm.args` come last, because the last of two values wins."""
    options = {
        **place,
        "nodes": nodes,
        "ntasks-per-node": slurm.gpus_per_node or 1,
        "gpus-per-node": slurm.gpus_per_node,
        "cpus-per-task": slurm.gpus_per_node and CORES_PER_GPU,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "signal": f"B:USR1@{_warning_seconds(slurm.time)}",
        "open-mode": "append",
    }
    ours = [f"--{name}={value}" for name, value in options.items() if value]
    return [f"#SBATCH {_directive(option)}" for option in [*ours, "--requeue", *slurm.args]]


def log_pattern(folder: Path) -> str:
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write a log under {folder}, because of the backslash. Set another output_dir.")
    return str(folder).replace("%", "%%") + "/%j.log"


def _directive(option: str) -> str:
    """`--name=value` or `--name value`; the value stays one word, whatever it holds."""
    if re.search(r"[\x00-\x1f]", option):
        raise UserError(f"sbatch cannot take a line break or control character, as in {option!r}. Remove it.")
    named = re.fullmatch(r"(--?[\w-]+(?:=| +|$))(.*)", option)
    name, value = named.groups() if named else ("", option)
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return name + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _warning_seconds(time_limit: str | None) -> int:
    """A short job would otherwise be told to stop as soon as it starts."""
    limit = _seconds(time_limit) if time_limit else 0
    return min(SECONDS_TO_SAVE, max(1, limit // 4)) if limit else SECONDS_TO_SAVE


def _seconds(time_limit: str) -> int:
    """0 for no limit."""
    if time_limit.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time_limit):
        raise UserError(
            f"slurm.time cannot be {time_limit!r}. Write minutes (90), hours:minutes:seconds (12:00:00) or "
            "days-hours (2-00)."
        )
    days, _, clock = time_limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
