"""`distrain submit`: train as a Slurm job that saves and requeues itself until the run is finished."""

import argparse
import logging
import os
import re
import shlex
from operator import attrgetter
from pathlib import Path

from distrain.checkpoint.identity import Identity
from distrain.cli.arguments import add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import Recipe, SlurmConfig, load_recipe
from distrain.recipe.saved import MODEL_KEYS, SHELL_KEYS, as_started, changes, code_in, refuse_changes, saved_form
from distrain.runtime.object_store import is_url
from distrain.runtime.secrets import HIDDEN
from distrain.slurm.environment import variables_of_the_allocation
from distrain.slurm.options import allocation, decides_memory, overruled_variables, parse, with_variables
from distrain.slurm.sbatch import largest_node_mib, submit
from distrain.slurm.script import job_folder, job_script, sbatch_options

log = logging.getLogger(__name__)

_LOCAL_PATH = re.compile(r"[./~].*|.*/.*/.*|.*\.(jsonl?|jinja|py|txt)")  # what cannot be a Hub name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--nodes", type=positive_int, default=1, metavar="N", help="nodes to ask for (default: 1)")
    parser.add_argument("--dry-run", action="store_true", help="print the batch script, and submit nothing")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    recipe.data.require_train()
    _refuse_hidden_secrets(recipe.slurm)
    from distrain.data import store_datasets

    recipe = store_datasets(recipe)
    recipe = _as_its_run_started(recipe)
    if overruled := overruled_variables(recipe.slurm, os.environ):
        log.info("The recipe's slurm keys win over %s.", ", ".join(overruled))
    recipe = recipe.model_copy(update={"slurm": with_variables(recipe.slurm, os.environ)})
    job_script(recipe, args.nodes)  # it refuses what cannot go into a script, before the slower checks
    for path, problem in _unreadable_inputs(recipe):
        if not args.dry_run and not _may_come_later(path, recipe.slurm):
            raise UserError(f"{problem}\nIf only the compute nodes have it, name it in slurm.setup: test -e PATH")
        log.warning("%s", problem)
    memory = _memory_request(recipe, args.nodes)
    script = job_script(recipe, args.nodes, memory)
    if args.dry_run:
        _show(recipe, args.nodes, memory)
        return
    logs = job_folder(recipe).slurm
    unset = [*overruled_variables(recipe.slurm, os.environ), *variables_of_the_allocation(os.environ)]
    job = submit(script, logs, unset)
    print(f"Submitted batch job {job}")
    log.info("Follow it:       tail -F %s", shlex.quote(str(logs / f"{job}.log")))
    log.info("Save and stop:   scancel --signal=USR1 %s", job)


def _memory_request(recipe: Recipe, nodes: int) -> str | None:
    """The value of `--mem`, unless the user has chosen one or the cluster does not count memory."""
    options = sbatch_options(recipe, nodes)
    if decides_memory(options, os.environ):
        return None
    largest = largest_node_mib(parse(options).get("partition") or os.environ.get("SBATCH_PARTITION"))
    if largest == 1:  # Slurm's default for a node whose memory is not configured
        return None
    from distrain.commands.plan.slurm_memory import gib_to_request

    try:
        gib = gib_to_request(recipe, *allocation(options))
    except Exception as error:  # the model, or code that it needs, may be on the compute nodes only
        log.info("The job asks for all of a node's memory, as the run cannot be planned here: %s", error)
        return "0"
    if largest and gib * 1024 > largest:
        log.warning("The run could use %d GiB per node, and the largest has %d. It asks for all.", gib, largest // 1024)
        return "0"
    return f"{gib}G"


def _refuse_hidden_secrets(slurm: SlurmConfig) -> None:
    for key in SHELL_KEYS:
        if redacted := [line for line in getattr(slurm, key) if HIDDEN in line]:
            raise UserError(
                f"slurm.{key} is from a saved recipe, which leaves secrets out: {redacted[0]}\n"
                f"Submit the original recipe, or replace {HIDDEN} by a $VARIABLE from your environment."
            )


def _unreadable_inputs(recipe: Recipe) -> list[tuple[str, str]]:
    """The local paths that the job would fail on, each with the reason. No data is read, and the Hub is not asked."""
    from distrain.data.cache import Cache
    from distrain.data.read.sources import find_source, is_hub_name

    problems = []
    for role, sources in [("train", recipe.data.train), ("eval", recipe.data.eval)]:
        for index, source in enumerate(sources or ()):
            if is_hub_name(source.path) and not source.dtype:
                log.info("%s is not a local path, so the job will look for it on the Hub.", source.path)
                continue
            if is_url(source.path):  # only the job may have the credentials, and the room
                continue
            try:
                find_source(source, role, index, Cache(recipe.data.cache_dir))
            except UserError as error:
                problems.append((source.path, str(error)))
    keys = (*MODEL_KEYS, "model.tokenizer", "data.chat_template", "layout.deepspeed", "checkpoint.resume_from")
    paths = [(key, attrgetter(key)(recipe)) for key in keys]
    paths += [(key, code.rpartition(":")[0]) for key, code in code_in(saved_form(recipe))]
    local = [(key, path) for key, path in paths if isinstance(path, str) and _LOCAL_PATH.fullmatch(path)]
    for key, path in [*local, ("log.samples", recipe.log.samples_file)]:
        if path and not Path(path).expanduser().exists():
            problems.append((path, f"{key}: there is no {path}. A relative path starts at {Path.cwd()}."))
    return problems


def _may_come_later(path: str, slurm: SlurmConfig) -> bool:
    """Whether an earlier job may write the path, or `slurm.setup` may copy, mount or `cd` to it."""
    given = Path(path).expanduser()
    missing = {part.name for part in [given, *given.parents] if not os.path.lexists(part)}
    words = {word for line in slurm.setup for word in re.findall(r"[\w.-]+", line)}
    names = {word for name in missing for word in re.findall(r"[\w.-]+", name)}
    return "dependency" in parse(slurm.args) or bool(names & words) or ("cd" in words and not given.is_absolute())


def _as_its_run_started(recipe: Recipe) -> Recipe:
    """With the defaults of the run that it resumes. Another run is refused now, not after its wait in the queue."""
    folder = job_folder(recipe)
    if folder.saved_steps() and (before := Identity.of_run(folder)):
        recipe = as_started(recipe, before.recipe, before.unset)
        refuse_changes(changes(before.recipe, saved_form(recipe)), folder.path)
    return recipe


def _show(recipe: Recipe, nodes: int, memory: str | None) -> None:
    without_secrets = SlurmConfig(**saved_form(recipe)["slurm"])
    print(job_script(recipe.model_copy(update={"slurm": without_secrets}), nodes, memory), end="")
    if without_secrets != recipe.slurm:
        log.warning("Secrets in the slurm keys are hidden here. A submitted job gets them as they are.")
    if not (logs := job_folder(recipe).slurm).is_dir():
        log.info("To pass this to sbatch yourself, first: mkdir -p %s", shlex.quote(str(logs)))
