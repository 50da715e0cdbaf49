"""What a run would be on a machine that need not be this one. No weight is loaded or downloaded."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch

from distrain.commands.plan.advice import changes_that_fit
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.commands.plan.sampling import SamplingForecast
from distrain.data.assumed_rows import AssumedRows
from distrain.data.limits import DEFAULT_MAX_LENGTH
from distrain.errors import UserError
from distrain.planner.peak_memory import BYTES_PER_GIGABIT, USABLE_MEMORY_FRACTION, Machine
from distrain.planner.step_time import flops_per_token, step_time
from distrain.planner.traffic import traffic
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.gpus import USUAL_GPU, USUAL_LINK_GBIT, Gpu, find_gpu, known_gpu
from distrain.runtime.hardware import GIB
from distrain.runtime.world import World
from distrain.training.preview import WouldStart, as_it_would_start
from distrain.training.setup import Job, Plan, plan_with, prepare
from distrain.training.setup.plan_notes import plan_notes
from distrain.training.setup.planning import refusal_of_long_rows
from distrain.training.summary import parameter_counts


def forecast(
    recipe: Recipe,
    *,
    ranks: int | None = None,
    memory_gib: float | None = None,
    device: str | None = None,
    gpu: str | None = None,
    host_memory_gib: float | None = None,
    row_tokens: int | None = None,
    link_gbit: float = USUAL_LINK_GBIT,
) -> dict[str, Any]:
    card = known_gpu(gpu) if gpu else None
    machine = machine_for(recipe, ranks, memory_gib, device, card, host_memory_gib)
    if machine.device == "cuda" and not (card or memory_gib):
        card = find_gpu(hardware.device_name(torch.device("cuda")))
    machine = replace(machine, link=link_gbit * BYTES_PER_GIGABIT, peak_flops=(card or USUAL_GPU).tflops * 1e12)
    start = as_it_would_start(recipe)
    recipe = start.recipe
    job = assumed_job(recipe, machine, row_tokens) if row_tokens else _job_on_the_data(start, machine)
    plan = plan_with(job, expected_kernels(job))
    if sampling := SamplingForecast.of(job, plan):
        plan = replace(plan, memory=plan.memory | sampling.parts())
    fits, rows = plan.fits and plan.host.fits, job.corpus.train
    has_length = not isinstance(rows, AssumedRows) or recipe.train.steps or recipe.train.tokens
    tokens = round(job.length.rows * plan.workload.rows_per_record * plan.workload.mean_row) if has_length else None
    network = _network(plan, machine)
    time = _time(job, plan, card, tokens, sampling) if card and machine.precision != "fp32" else {}
    return {
        "layout": {key: value for key, value in asdict(plan.layout).items() if key != "long_rows"},
        **_rows(job, plan),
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
        "tokens_by_source": rows.tokens(job.length.rows),
        "checkpoint_gib": plan.workload.checkpoint_bytes() / GIB,
        **(sampling.facts() if sampling else {}),
        **network,
        **time,
        "notes": [
            *plan.kernels.notes,
            *plan_notes(job, plan),
            *_network_notes(time, network["network_seconds"]),
            *_assumed_rows_notes(job),
            *(sampling.notes() if sampling else ()),
            *(["rollout.server samples, so its memory and its time are not counted"] if recipe.rollout.server else ()),
        ],
    }


def _job_on_the_data(start: WouldStart, machine: Machine) -> Job:
    """A branch's sources go on where its origin left them."""
    recipe = start.recipe
    try:
        corpus = start.corpus() if start.progress.origin and recipe.data.train else None
        options: dict[str, Any] = {"with_weights": False, "takes_any_rows": not recipe.data.train}
        job = prepare(recipe, World(torch.device("cpu")), machine=machine, corpus=corpus, **options)
        return replace(job, length=start.length(corpus.train)) if corpus else job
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


def _rows(job: Job, plan: Plan) -> dict[str, Any]:
    work = plan.workload
    return {
        "mean_row_tokens": round(work.mean_row),
        "largest_row_tokens": max(work.largest_row, work.largest_eval_row),
        "long_rows": [asdict(rows) for rows in plan.layout.long_rows],
        "refusal": refusal_of_long_rows(job, plan),
    }


def _network(plan: Plan, machine: Machine) -> dict[str, Any]:
    sent = traffic(plan.workload, plan.layout, machine)
    return {
        "sent_gib_per_step": sent.sent / GIB,
        "between_nodes_gib_per_step": sent.between_nodes / GIB,
        "link_gbit": machine.link / BYTES_PER_GIGABIT,
        "network_seconds": step_time(plan.workload, plan.layout, machine).network,
    }


def _time(job: Job, plan: Plan, card: Gpu, tokens: int | None, sampling: SamplingForecast | None) -> dict[str, Any]:
    work, rows = plan.workload, job.corpus.train
    step = step_time(work, plan.layout, job.machine)
    of_sampling = {"sampling_seconds": sampling.seconds(card)} if sampling else {}
    seconds = step.seconds + sum(of_sampling.values())
    if job.recipe.objective.has_reference:  # the reference model sees each pair once, before the first step
        flops = job.stats.forward_flops_per_token(work.mean_document) * min(1, rows.rows_per_epoch / job.length.rows)
        seconds += step.compute * flops / flops_per_token(work)
    speed = work.mean_batch * work.mean_row / seconds
    return {
        "gpu": card.name,
        "mfu": step.mfu * step.compute / step.seconds,
        "compute_seconds": step.compute,
        **of_sampling,
        "network_bound": step.is_network_bound,
        "tokens_per_second": speed,
        "hours": tokens and tokens / speed / 3600,
    }


def _network_notes(time: dict[str, Any], seconds: float) -> list[str]:
    if not time.get("network_bound"):
        return []
    return [
        f"the network bounds this layout: a step's traffic between nodes takes {seconds:,.1f} s, "
        f"and its compute {time['compute_seconds']:,.1f} s"
    ]


def _assumed_rows_notes(job: Job) -> list[str]:
    if not isinstance(job.corpus.train, AssumedRows):
        return []
    length, notes = job.corpus.max_length, []
    if not job.recipe.data.max_length and length > DEFAULT_MAX_LENGTH:
        notes.append(f"this plan is for examples; running text needs data.max_length={length} to make such rows")
    if job.spec.limits().processor_source:
        notes.append("this plan is for text, without the tower; for images, plan on the data")
    return notes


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
