"""Chooses a job's sbatch options. `slurm.args` win, then the recipe's keys, then `SBATCH_*` variables."""

import math
import re
from collections.abc import Mapping, Sequence

from distrain.errors import UserError
from distrain.recipe import SlurmConfig

SECONDS_TO_SAVE = 300
CORES_PER_GPU = 4

# Options that ask for the same thing in different ways, and that Slurm refuses or adds up when it gets two.
_ALTERNATIVES = {
    "gpus": ["gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"],
    "cpus": ["cpus-per-task", "cpus-per-gpu"],
    "tasks": ["ntasks-per-node", "ntasks-per-gpu"],
    "mem": ["mem", "mem-per-cpu", "mem-per-gpu"],
    "requeue": ["requeue", "no-requeue"],
}
_SHORT = {"A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "d": "dependency", "e": "error"}
_SHORT |= {"G": "gpus", "J": "job-name", "M": "clusters", "N": "nodes", "n": "ntasks", "o": "output"}
_SHORT |= {"p": "partition", "q": "qos", "t": "time"}
_KNOWN = {*_SHORT.values(), *(name for names in _ALTERNATIVES.values() for name in names), "gres", "signal"}
_OPTION_OF_VARIABLE = {"timelimit": "time", "array-inx": "array", "mem-per-node": "mem"}
# The options that sbatch has a variable for, and that replace one of ours or that ours follow from.
_TAKEN_FROM_VARIABLES = {
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "tres-per-task", "constraint", "time"),
    *("job-name", "output", "open-mode", "signal", "no-requeue"),
}


def parse(args: Sequence[str]) -> dict[str, str]:
    """The value of each option by its full name, from `--name=value`, `--name value`, `--nam=value` or `-nvalue`."""
    options = {}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if found := re.fullmatch(r"--([\w-]+)[= ]* *(.*)|-(\w) *(.*)", arg.strip()):
            name = found[1] or _SHORT.get(found[3], f"-{found[3]}")
            longer = [known for known in _KNOWN if known.startswith(name)]
            value = found[2] or found[4] or ("" if following.startswith("-") else following)
            options[longer[0] if len(longer) == 1 else name] = value
    return options


def job_options(slurm: SlurmConfig, nodes: int, place: Mapping[str, str]) -> list[str]:
    """One task per GPU, without the options that `slurm.args` replace."""
    theirs = parse(slurm.args)
    nodes = _leading_number(theirs.get("nodes", "")) or nodes
    gpu_type, gpus = _gpus_per_node(theirs, nodes) or ("", slurm.gpus_per_node)
    ours = {
        **place,
        "nodes": nodes,
        "ntasks-per-node": math.ceil(_leading_number(theirs.get("ntasks", "")) / nodes) or gpus or 1,
        "ntasks": _leading_number(theirs.get("ntasks-per-gpu", "")) * gpus * nodes,  # or Slurm grants too few cores
        "gpus-per-node": gpus and f"{gpu_type}{gpus}",
        "cpus-per-task": gpus and CORES_PER_GPU,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "signal": f"B:USR1@{_warning_seconds(theirs.get('time') or slurm.time)}",
        "open-mode": "append",
        "requeue": True,
    }
    # --gpus is a total, which Slurm would spread unevenly: ours stays beside it.
    replaced = set().union(*(_subjects(name, value) for name, value in theirs.items() if name != "gpus"))
    kept = {name: value for name, value in ours.items() if value and not _subjects(name) & replaced}
    return [*(f"--{name}" if value is True else f"--{name}={value}" for name, value in kept.items()), *slurm.args]


def with_variables(slurm: SlurmConfig, environ: Mapping[str, str]) -> SlurmConfig:
    """With the `SBATCH_*` variables among its `args`, where the recipe is silent. They beat distrain's defaults."""
    decided = _decided_by_recipe(slurm)
    args = [
        f"--{option}" if option == "no-requeue" else f"--{option}={environ[name]}"
        for name, option in _options_of_variables(environ).items()
        if option in _TAKEN_FROM_VARIABLES and not _subjects(option, environ[name]) & decided
    ]
    return slurm.model_copy(update={"args": (*args, *slurm.args)}) if args else slurm


def overruled_variables(slurm: SlurmConfig, environ: Mapping[str, str]) -> list[str]:
    """The `SBATCH_*` variables for what the recipe sets. sbatch would let them beat the script's options."""
    decided = _decided_by_recipe(slurm)
    return [
        name for name, option in _options_of_variables(environ).items() if _subjects(option, environ[name]) & decided
    ]


def _decided_by_recipe(slurm: SlurmConfig) -> set[str]:
    keys = {key for key in ("partition", "account", "time") if getattr(slurm, key)}
    gpus = {"gpus"} if "gpus_per_node" in slurm.model_fields_set else set()
    return keys.union(gpus, *(_subjects(name, value) for name, value in parse(slurm.args).items()))


def _options_of_variables(environ: Mapping[str, str]) -> dict[str, str]:
    options = {
        name: name[7:].lower().replace("_", "-") for name in environ if name.startswith("SBATCH_") and environ[name]
    }
    return {name: _OPTION_OF_VARIABLE.get(option, option) for name, option in options.items()}


def decides_memory(options: Sequence[str], environ: Mapping[str, str]) -> bool:
    variables = any(name.startswith("SBATCH_MEM_PER_") for name in environ)
    return variables or any("mem" in _subjects(name) for name in parse(options))


def allocation(options: Sequence[str]) -> tuple[int, int, str | None]:
    """The nodes, the ranks on each, and the words that ask for GPUs or their type. Without GPUs, those are None."""
    given = parse(options)
    nodes = _leading_number(given["nodes"]) or 1
    _, gpus = _gpus_per_node(given, nodes) or ("", 0)
    words = " ".join(given.get(name, "") for name in ("gres", "gpus", "gpus-per-node", "constraint"))
    return nodes, _leading_number(given.get("ntasks-per-node", "")) or gpus or 1, words if gpus else None


def _subjects(name: str, value: str = "") -> set[str]:
    """What an option decides."""
    if name in ("gres", "tres-per-task"):
        return {name, *(f"{kind}s" for kind in re.findall(r"\b(gpu|cpu)\b", value))}
    return {next((subject for subject, names in _ALTERNATIVES.items() if name in names), name)}


def _gpus_per_node(options: Mapping[str, str], nodes: int) -> tuple[str, int] | None:
    """The type (`h100:`, or empty) and number of GPUs per node, if the options say."""
    in_gres = re.findall(r"(?:^|,)(?:gres[:/])?gpu\b([^,]*)", options.get("gres", ""))
    if requests := in_gres or [item for item in options.get("gpus-per-node", "").split(",") if item]:
        counts = [request.rpartition(":")[2] for request in requests]
        return "", sum(int(count) if count.isdecimal() else 1 for count in counts)
    gpu_type, colon, total = options.get("gpus", "").rpartition(":")
    if not total.isdecimal():
        return None
    if int(total) % nodes:
        raise UserError(f"slurm.args asks for {total} GPUs, which {nodes} nodes cannot share evenly. Change --nodes.")
    return gpu_type + colon, int(total) // nodes


def _leading_number(text: str) -> int:
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0


def _warning_seconds(time_limit: str | None) -> int:
    """A short job would otherwise be told to stop as soon as it starts."""
    limit = _seconds(time_limit) if time_limit else 0
    return min(SECONDS_TO_SAVE, max(1, limit // 4)) if limit else SECONDS_TO_SAVE


def _seconds(time_limit: str) -> int:
    """0 for no limit."""
    if time_limit.upper() in ("UNLIMITED", "INFINITE", "-1"):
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
