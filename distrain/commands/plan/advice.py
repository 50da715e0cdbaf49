"""What to change when a run does not fit. Each change is planned in turn, and given only if the run then fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from distrain.commands.plan.assumptions import AssumedRows, changed
from distrain.engines import planner
from distrain.engines.auto_layout import choose_layout
from distrain.engines.host_memory import host_memory
from distrain.engines.planner import Machine, Workload
from distrain.errors import UserError
from distrain.recipe import LayoutConfig, LoraConfig, Recipe
from distrain.runtime.world import World
from distrain.training.setup import Job, Plan, prepare
from distrain.training.setup.planning import workload_of

_MOST_RANKS, _SHORTEST_ROW = 1024, 128
_KEYS_THAT_COST_MEMORY = (
    *("engine", "micro_tokens", "shard_ranks"),
    *("recompute", "tile_tokens", "offload_activations", "context_parallel"),
)

Attempts = Iterator[tuple[str, Workload, Machine]]  # the least change first


def changes_that_fit(job: Job, plan: Plan) -> list[str]:
    """Any one of them is enough."""
    found = []
    for attempts in (_left_to_auto, _more_ranks, _offloaded, _shorter_rows, _adapted):
        for change, work, machine in attempts(job, plan):
            if _fits(work, machine):
                found.append(change)
                break
    return found


def _fits(work: Workload, machine: Machine) -> bool:
    with suppress(UserError):  # the change does not go with the rest of the recipe
        layout = choose_layout(work, machine)
        return planner.fits(work, layout, machine) and host_memory(work, layout, machine).fits
    return False


def _left_to_auto(job: Job, plan: Plan) -> Attempts:
    defaults = {key: getattr(LayoutConfig(), key) for key in _KEYS_THAT_COST_MEMORY}
    pinned = {key: value for key, value in defaults.items() if getattr(job.recipe.layout, key) != value}
    for keys in [*({key: value} for key, value in pinned.items()), pinned]:
        words = " ".join(f"layout.{key}={value or 'null'}" for key, value in keys.items())
        yield words, replace(plan.workload, recipe=changed(job.recipe, "layout", **keys)), job.machine


def _more_ranks(job: Job, plan: Plan) -> Attempts:
    ranks = job.machine.ranks
    while job.machine.device == "cuda" and (ranks := 2 * ranks) <= _MOST_RANKS:
        per_node = min(ranks, job.recipe.slurm.gpus_per_node or 1)
        yield f"--ranks {ranks}", plan.workload, replace(job.machine, ranks=ranks, ranks_per_node=per_node)


def _offloaded(job: Job, plan: Plan) -> Attempts:
    for offload in ("optimizer", "all"):
        work = replace(plan.workload, recipe=changed(job.recipe, "layout", offload=offload))
        yield f"layout.offload={offload}", work, job.machine


def _shorter_rows(job: Job, plan: Plan) -> Attempts:
    length = job.corpus.train.longest
    could_help = _fits(replace(plan.workload, largest_row=_SHORTEST_ROW), job.machine)  # spares measuring each length
    while could_help and (length := length // 2) >= _SHORTEST_ROW:
        rows = AssumedRows(min(length, job.corpus.train.mean_length), length)
        shorter = replace(job, corpus=replace(job.corpus, train=rows))  # type: ignore[arg-type]
        yield f"data.max_length={length}", workload_of(shorter, plan.kernels), job.machine


def _adapted(job: Job, plan: Plan) -> Attempts:
    model = job.recipe.model
    lora = [] if model.lora else ["model.lora={}"]
    adapted = changed(job.recipe, "model", lora=model.lora or LoraConfig())
    options: list[tuple[list[str], Recipe]] = [(lora, adapted)] if lora else []
    if model.quantize in (None, "int8"):
        options.append(([*lora, "model.quantize=nf4"], changed(adapted, "model", quantize="nf4")))
    for words, recipe in options if model.path else ():
        with suppress(UserError):
            other = prepare(
                recipe, World(torch.device("cpu")), machine=job.machine, with_weights=False, corpus=job.corpus
            )
            yield " ".join(words), workload_of(other, plan.kernels), job.machine
