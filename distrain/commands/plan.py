"""What a run would be on a machine that need not be this one. No weight is loaded or downloaded."""

from dataclasses import asdict
from typing import Any

import torch

from distrain.data import prepare_corpus
from distrain.engines.memory import bytes_sent
from distrain.engines.planner import Machine
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.hardware import GIB
from distrain.training.setup import Job, read_architecture
from distrain.training.summary import parameter_counts

_LARGEST_TRIED = 5e8  # active parameters; trying a larger model's fast paths would take a CPU minutes


def forecast(
    recipe: Recipe, *, ranks: int | None = None, memory_gib: float | None = None, device: str | None = None
) -> dict[str, Any]:
    machine, precision = _machine(recipe, ranks, memory_gib, device)
    spec = read_architecture(recipe, machine.ranks)
    corpus = prepare_corpus(recipe, spec.limits())
    job = Job(recipe, spec, corpus, machine, precision, with_weights=False)
    if job.stats.active <= _LARGEST_TRIED:
        job.find_paths(hardware.default_device())
    else:
        job.assume_paths()
    tokens_per_rank = recipe.train.global_batch_size * corpus.train.mean_length / machine.ranks
    return {
        "layout": asdict(job.layout),
        "steps": job.length.steps,
        "estimated_memory_gib": sum(job.memory.values()) / GIB,
        "memory_by_part_gib": {part: size / GIB for part, size in job.memory.items()},
        "memory_gib": machine.memory / GIB,
        "fits": job.fits,
        "ranks": machine.ranks,
        "device": machine.device,
        "precision": precision,
        "parameters": parameter_counts(job),
        "tokens": round(job.length.rows * corpus.train.mean_length),
        "passes": corpus.train.passes(job.length.rows),
        "checkpoint_gib": job.workload.checkpoint_bytes() / GIB,
        "sent_gib_per_step": bytes_sent(job.layout, job.stats, precision, machine.ranks, tokens_per_rank) / GIB,
    }


def _machine(recipe: Recipe, ranks: int | None, memory_gib: float | None, kind: str | None) -> tuple[Machine, str]:
    device, wanted = torch.device(kind or hardware.default_device()), recipe.train.precision
    is_elsewhere = device.type == "cuda" and not torch.cuda.is_available()
    if is_elsewhere and not memory_gib:
        raise UserError("There is no GPU here to take the size from. Add --memory, such as --memory 80.")
    ranks = ranks or max(1, torch.cuda.device_count())
    ranks_per_node = min(ranks, recipe.slurm.gpus_per_node or 1) if device.type == "cuda" else ranks
    memory = memory_gib * GIB if memory_gib else hardware.total_memory(device, ranks_per_node)
    precision = wanted.replace("auto", "bf16") if is_elsewhere else hardware.choose_precision(wanted, device)
    return Machine(device.type, ranks, ranks_per_node, memory), precision
