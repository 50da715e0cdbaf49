"""The one source of batch scripts: those of `distrain submit`, and the editable ones in launch/."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.recipe import Recipe, SlurmConfig
from distrain.recipe.saved import ADDRESS_KEYS, code_in, saved_form
from distrain.runtime.run_folder import RunFolder
from distrain.slurm import directives
from distrain.slurm.options import job_options

_SUPERVISE = Path(__file__).with_name("supervise.sh")
_IN_SCRIPT = RunFolder("$output_dir")
_PATHS = f"status_file={_IN_SCRIPT.status_file}\nslurm_dir={_IN_SCRIPT.slurm}"


def job_script(recipe: Recipe, nodes: int, memory: str | None = None) -> str:
    """The script holds the recipe, so editing the recipe's file changes neither a waiting job nor a requeued one."""
    folder = job_folder(recipe)
    return _script(
        usage="# Written by `distrain submit`.",
        header=directives.header(sbatch_options(recipe, nodes, memory)),
        python=sys.executable,
        setup="\n".join(recipe.slurm.setup),
        find_recipe=f"""\
output_dir={shlex.quote(str(folder.path))}
{_PATHS}
set -- "$slurm_dir/$SLURM_JOB_ID.json"
mkdir -p "$slurm_dir"
(umask 077 && cat >"$1") <<'RECIPE'
{json.dumps(_frozen(recipe), indent=2)}
RECIPE""",
    )


def sbatch_options(recipe: Recipe, nodes: int, memory: str | None = None) -> list[str]:
    folder = job_folder(recipe)
    place = {
        "job-name": recipe.log.name or folder.path.name,
        "chdir": str(Path.cwd()),
        "output": directives.log_pattern(folder.slurm),
    }
    return job_options(recipe.slurm, nodes, place | ({"mem": memory} if memory else {}))


def job_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(Path(recipe.output_dir).expanduser().absolute())


def editable_scripts() -> dict[str, str]:
    """The sbatch files of launch/, by name."""
    server = "\n\n" + _SUPERVISE.with_name("rollout_server.sh").read_text(encoding="utf-8").rstrip()
    kinds = [("one_node.sbatch", 1, ""), ("multi_node.sbatch", 4, ""), ("rollout_server.sbatch", 2, server)]
    return {name: _editable(name, nodes, before_ranks) for name, nodes, before_ranks in kinds}


def _editable(name: str, nodes: int, before_ranks: str) -> str:
    place = {"job-name": "distrain", "output": "%x-%j.log"}
    return _script(
        usage=f"""\
# sbatch [sbatch options] {name} RECIPE [key=value ...]
#
# One task for each GPU: keep --ntasks-per-node equal to --gpus-per-node. The recipe is read again at each requeue,
# and its slurm keys are for `distrain submit` only.""",
        header=directives.header(job_options(SlurmConfig(time="04:00:00"), nodes, place)),
        python="python",
        setup="# module load cuda\n# source .venv/bin/activate",
        find_recipe="""\
output_dir=$(srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 "${srun_options[@]}" \\
    "${python[@]}" -m distrain.slurm "$@")
"""
        + _PATHS
        + before_ranks,
    )


def _script(*, usage: str, header: list[str], python: str, setup: str, find_recipe: str) -> str:
    start = f"""\
set -e
# Submitted from within another allocation, the job inherits that one's binding and memory, which srun would refuse.
[[ ${{SLURM_STEP_ID-}} ]] && unset "${{!SLURM_CPU_BIND@}}" "${{!SLURM_STEP@}}"
memory=("${{!SLURM_MEM_PER_@}}")
((${{#memory[@]}} < 2)) || unset "${{memory[@]}}"

python=({shlex.quote(python)})  # in a container: (apptainer exec --nv distrain.sif python)
srun_options=()  # with Pyxis: (--container-image=IMAGE --container-mounts="$PWD:$PWD" --container-workdir="$PWD")
{setup}"""
    parts = ["\n".join(["#!/bin/bash", usage, *header]), start.rstrip(), f"{find_recipe}\nset +e"]
    return "\n\n".join([*parts, _SUPERVISE.read_text(encoding="utf-8")])


def _frozen(recipe: Recipe) -> dict[str, Any]:
    saved, whole = saved_form(recipe), recipe.model_dump(mode="json")
    for section, key in (dotted.split(".") for dotted in ADDRESS_KEYS):
        if saved[section][key] != whole[section][key]:
            raise UserError(
                f"{section}.{key} holds a password or token, and a job's recipe is saved without secrets. Put it in "
                "the environment (HF_TOKEN, for the hub), which sbatch passes to the job."
            )
    for key, code in code_in(saved):
        if "<" in code.rpartition(":")[2] or code.startswith("__main__:"):
            raise UserError(
                f"{key}: a job cannot find {code} again. Define it with def or class at the top level of a file."
            )
    return saved
