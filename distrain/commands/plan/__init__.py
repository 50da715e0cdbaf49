"""What a run would be on a machine that need not be this one. No weight is loaded or downloaded."""

import math
from dataclasses import asdict
from typing import Any

import torch

from distrain.commands.plan.advice import changes_that_fit
from distrain.commands.plan.assumptions import AssumedRows, assumed_job, expected_kernels
from distrain.engines.planner import USABLE_MEMORY_FRACTION, Machine
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.gpus import Gpu, find_gpu, known_gpu
from distrain.runtime.hardware import GIB
from distrain.runtime.world import World
from distrain.training.setup import Job, Plan, plan_with, prepare
from distrain.training.summary import memory_notes, parameter_counts

# The MFU that the hours assume, and the factors on it. Only the first has been measured on a GPU.
_MFU = 0.4
_MFU_WITH_CHECKPOINTING = 0.75  # a second forward pass, which MFU does not count
_MFU_ON_A_SLOWER_PATH = 0.7  # each of experts, quantization, padding and offload


def forecast(
    recipe: Recipe,
    *,
    ranks: int | None = None,
    memory_gib: float | None = None,
    device: str | None = None,
    gpu: str | None = None,
    host_memory_gib: float | None = None,
    row_tokens: int | None = None,
) -> dict[str, Any]:
    card = known_gpu(gpu) if gpu else None
    machine = machine_for(recipe, ranks, memory_gib, device, card, host_memory_gib)
    if machine.device == "cuda" and not (card or memory_gib):
        card = find_gpu(hardware.device_name(torch.device("cuda")))
    job = assumed_job(recipe, machine, row_tokens) if row_tokens else _job_on_the_data(recipe, machine)
    plan = plan_with(job, expected_kernels(job))
    fits, rows = plan.fits and plan.host.fits, job.corpus.train
    has_length = not isinstance(rows, AssumedRows) or recipe.train.steps or recipe.train.tokens
    tokens = round(job.length.rows * rows.mean_length) if has_length else None
    return {
        "layout": asdict(plan.layout),
        "kernels": plan.kernels.describe(job.stats.moe_layers > 0),
        "steps": job.length.steps if has_length else None,
        **_memory(plan, machine),
        "fits": fits,
        "advice": [] if fits else changes_that_fit(job, plan),
        "ranks": machine.ranks,
        "device": machine.device,
        "precision": machine.precision,
        "parameters": parameter_counts(job),
        "tokens": tokens,
        "passes": rows.epochs(job.length.rows),
        "checkpoint_gib": plan.workload.checkpoint_bytes() / GIB,
        "sent_gib_per_step": plan.workload.bytes_sent(plan.layout, machine) / GIB,
        **(_time(job, plan, card, tokens) if card and machine.precision != "fp32" else {}),
        "notes": [*plan.kernels.notes, *memory_notes(plan)],
    }


def _job_on_the_data(recipe: Recipe, machine: Machine) -> Job:
    try:
        return prepare(recipe, World(torch.device("cpu")), machine=machine, with_weights=False)
    except UserError as error:
        if any(source.path in str(error) for source in recipe.data.train):
            raise UserError(f"{error}\nTo plan without the data, give a mean row length: --row-tokens 500") from error
        raise


def _memory(plan: Plan, machine: Machine) -> dict[str, Any]:
    host_limit = USABLE_MEMORY_FRACTION * machine.host_memory / GIB
    return {
        "estimated_memory_gib": sum(plan.memory.values()) / GIB,
        "memory_by_part_gib": {part: size / GIB for part, size in plan.memory.items()},
        "memory_gib": machine.memory / GIB,
        "memory_limit_gib": USABLE_MEMORY_FRACTION * machine.memory / GIB,
        "largest_micro_batch_tokens": plan.workload.largest_micro_batch(plan.layout),
        "host_memory_gib": plan.host.needed / GIB,
        "host_memory_limit_gib": host_limit if math.isfinite(host_limit) else None,
    }


def _time(job: Job, plan: Plan, card: Gpu, tokens: int | None) -> dict[str, Any]:
    stats, layout = job.stats, plan.layout
    slower = [stats.moe_layers, stats.all.quantized, not plan.kernels.packed, layout.offload != "none"]
    mfu = _MFU * _MFU_ON_A_SLOWER_PATH ** sum(map(bool, slower))
    mfu *= _MFU_WITH_CHECKPOINTING if layout.recompute or layout.tile_tokens else 1
    busy_ranks = min(job.machine.ranks, job.recipe.train.global_batch_size * (layout.context_parallel or 1))
    speed = mfu * card.tflops * 1e12 * busy_ranks / _flops_per_token(job)
    return {"gpu": card.name, "mfu": mfu, "tokens_per_second": speed, "hours": tokens and tokens / speed / 3600}


def _flops_per_token(job: Job) -> float:
    """With a teacher's forward pass, and the reference model's, which sees each pair once."""
    objective, rows = job.recipe.objective, job.corpus.train
    length = round(rows.mean_length / (2 if objective.takes_pairs else 1))
    flops = job.stats.flops(tokens=1, targets=1, squared_lengths=length)
    if objective.has_reference:
        flops += job.stats.forward_flops_per_token(length) * min(1, rows.rows_per_epoch / job.length.rows)
    return flops + (job.teacher.stats.forward_flops_per_token(length) if job.teacher else 0)


def machine_for(
    recipe: Recipe,
    ranks: int | None,
    memory_gib: float | None = None,
    kind: str | None = None,
    card: Gpu | None = None,
    host_memory_gib: float | None = None,
) -> Machine:
    """This machine, unless a card or its memory is given. Of another, the host memory is taken to be enough."""
    if card and kind == "cpu":
        raise UserError("--gpu and --device cpu contradict each other. Leave one out.")
    device, wanted = torch.device("cuda" if card else kind or hardware.default_device()), recipe.train.precision
    memory_gib, on_gpus = memory_gib or (card.memory_gib if card else None), device.type == "cuda"
    if on_gpus and not memory_gib and not torch.cuda.is_available():
        raise UserError("There is no GPU here to take the size from. Add --gpu or --memory, such as --gpu H100.")
    if card and not card.has_bf16 and wanted == "bf16":
        raise UserError(f"The {card.name} has no bf16. Set train.precision to fp16, fp32 or auto.")
    if on_gpus and (card or not torch.cuda.is_available()):
        precision = wanted.replace("auto", "fp16" if card and not card.has_bf16 else "bf16")
    else:
        precision = hardware.choose_precision(wanted, device)
    ranks = ranks or max(1, torch.cuda.device_count())
    per_node = min(ranks, recipe.slurm.gpus_per_node or 1) if on_gpus else ranks
    is_here = not memory_gib and (not on_gpus or ranks <= torch.cuda.device_count())
    host = host_memory_gib * GIB if host_memory_gib else hardware.host_memory() if is_here else math.inf
    memory = memory_gib * GIB if memory_gib else hardware.total_memory(device, 1) if on_gpus else host / per_node
    return Machine(device.type, ranks, per_node, memory, precision, host)
