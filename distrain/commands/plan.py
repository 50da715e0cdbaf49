"""What a run would be on a machine that need not be this one. No weight is loaded or downloaded."""

from dataclasses import asdict
from typing import Any

import torch

from distrain.engines.memory import bytes_sent
from distrain.engines.planner import USABLE_MEMORY_FRACTION, Machine
from distrain.errors import UserError
from distrain.kernels.base import KernelConfig
from distrain.kernels.registry import select_kernels, usual_kernels
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.hardware import GIB
from distrain.runtime.world import World
from distrain.training.setup import Job, kernel_trial, plan_with, prepare
from distrain.training.summary import parameter_counts

_LARGEST_CHECKED = 5e8  # active parameters; checking a larger model's kernels would take a CPU minutes


def forecast(
    recipe: Recipe, *, ranks: int | None = None, memory_gib: float | None = None, device: str | None = None
) -> dict[str, Any]:
    machine, world = _machine(recipe, ranks, memory_gib, device), World(hardware.default_device())
    job = prepare(recipe, world, machine=machine, with_weights=False)
    plan, corpus, precision = plan_with(job, _kernels(job, world.device)), job.corpus, machine.precision
    tokens_per_rank = recipe.train.global_batch_size * corpus.train.mean_length / machine.ranks
    return {
        "layout": asdict(plan.layout),
        "steps": job.length.steps,
        "estimated_memory_gib": sum(plan.memory.values()) / GIB,
        "memory_by_part_gib": {part: size / GIB for part, size in plan.memory.items()},
        "memory_gib": machine.memory / GIB,
        "memory_limit_gib": USABLE_MEMORY_FRACTION * machine.memory / GIB,
        "fits": plan.fits,
        "ranks": machine.ranks,
        "device": machine.device,
        "precision": precision,
        "parameters": parameter_counts(job),
        "tokens": round(job.length.rows * corpus.train.mean_length),
        "passes": corpus.train.epochs(job.length.rows),
        "checkpoint_gib": plan.workload.checkpoint_bytes() / GIB,
        "sent_gib_per_step": bytes_sent(plan.layout, job.stats, precision, machine.ranks, tokens_per_rank) / GIB,
    }


def _kernels(job: Job, device: torch.device) -> KernelConfig:
    if job.stats.active <= _LARGEST_CHECKED:
        return select_kernels(kernel_trial(job, device))
    return usual_kernels(
        is_own_code=job.runs_own_code,
        has_fused_experts=job.stats.fused_experts,
        turned_off=job.recipe.layout.kernels_turned_off,
    )


def _machine(recipe: Recipe, ranks: int | None, memory_gib: float | None, kind: str | None) -> Machine:
    device, wanted = torch.device(kind or hardware.default_device()), recipe.train.precision
    is_elsewhere = device.type == "cuda" and not torch.cuda.is_available()
    if is_elsewhere and not memory_gib:
        raise UserError("There is no GPU here to take the size from. Add --memory, such as --memory 80.")
    ranks = ranks or max(1, torch.cuda.device_count())
    ranks_per_node = min(ranks, recipe.slurm.gpus_per_node or 1) if device.type == "cuda" else ranks
    memory = memory_gib * GIB if memory_gib else hardware.total_memory(device, ranks_per_node)
    precision = wanted.replace("auto", "bf16") if is_elsewhere else hardware.choose_precision(wanted, device)
    return Machine(device.type, ranks, ranks_per_node, memory, precision)
