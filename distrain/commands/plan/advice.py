"""What to change when a run does not fit. Each change is planned in turn, and given only if the run then fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from distrain.commands.plan.assumptions import changed
from distrain.errors import UserError
from distrain.planner.auto_layout import can_fit
from distrain.planner.peak_memory import Machine, Workload
from distrain.recipe import LayoutConfig, LoraConfig, Recipe
from distrain.runtime.world import World
from distrain.training.setup import Job, Plan, prepare
from distrain.training.setup.planning import max_length_that_fits, workload_of

_MOST_RANKS = 1024
_FEWEST_NEW_TOKENS = 128
_KEYS_THAT_COST_MEMORY = (
    *("engine", "micro_tokens", "shard_ranks"),
    *("recompute", "tile_tokens", "offload_activations", "context_parallel"),
)

Attempts = Iterator[tuple[str, Workload, Machine]]  # the least change first


def changes_that_fit(job: Job, plan: Plan) -> list[str]:
    """Any one of them is enough."""
    found = [
        _first_that_fits(attempts(job, plan)) for attempts in (_left_to_auto, _more_ranks, _offloaded, _shorter_samples)
    ]
    length = max_length_that_fits(job, plan.workload)
    found += [f"data.max_length={length}" if length else None, _first_that_fits(_adapted(job, plan))]
    return [change for change in found if change]


def _first_that_fits(attempts: Attempts) -> str | None:
    for change, work, machine in attempts:
        with suppress(UserError):  # the change does not go with the rest of the recipe
            if can_fit(work, machine):
                return change
    return None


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


def _shorter_samples(job: Job, plan: Plan) -> Attempts:
    tokens = job.corpus.new_tokens
    while (tokens := tokens // 2) >= _FEWEST_NEW_TOKENS:
        shorter = replace(job, corpus=replace(job.corpus, new_tokens=tokens))
        yield f"rollout.max_new_tokens={tokens}", workload_of(shorter, plan.kernels), job.machine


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
