"""From a job to a `Plan`: the kernels that pass their checks, and the fastest layout that fits."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import transformers

from distrain.data.micro_batch import document_lengths
from distrain.engines import auto_layout, planner
from distrain.engines.activations import ActivationMeter
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.host_memory import HostMemory, host_memory
from distrain.engines.layout import Layout
from distrain.engines.planner import Workload
from distrain.errors import UserError
from distrain.kernels import context_parallel
from distrain.kernels.base import KernelConfig
from distrain.kernels.registry import COMPILATION, add_kernels, select_kernels
from distrain.kernels.trial import KernelTrial
from distrain.models.dummy import build_dummy_model, copy_with_one_layer
from distrain.objectives.causal_lm import has_loss_of_its_own
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.setup.preparing import Job

_ROWS_SEARCHED_FOR_PADDING = 4096


@dataclass(frozen=True)
class Plan:
    """How a job runs on its machine."""

    kernels: KernelConfig
    layout: Layout
    workload: Workload
    memory: dict[str, float]  # one rank's estimated peak in bytes, by part
    fits: bool
    host: HostMemory
    teacher_kernels: KernelConfig = field(default_factory=KernelConfig)
    ignores_own_loss: bool = False  # that of the user's model class


def plan(job: Job, world: World) -> Plan:
    """Checks the kernels on this rank's device. All ranks get the same plan.

    Its exchanges have no short timeout, so ranks that have waited for a download catch up here.
    """
    with torch.random.fork_rng(devices=[]):
        trial = kernel_trial(job, world.device)
        kernels = select_kernels(trial).common_to_all(world.gather)
        planned = _with_the_layouts_kernels(job, trial, kernels, world)
        if failure := planned.kernels.refused.get(COMPILATION.name):  # uncompiled layers need more memory
            planned = _with_the_layouts_kernels(job, trial, kernels.without(COMPILATION.name, failure), world)
        if job.runs_own_code and job.balancing.method != "model":
            planned = replace(planned, ignores_own_loss=has_loss_of_its_own(trial.model, world.device))
        if job.teacher:
            planned = replace(planned, teacher_kernels=_teachers_kernels(job.teacher, planned.layout, world))
    return planned


def _teachers_kernels(teacher: Job, layout: Layout, world: World) -> KernelConfig:
    kernels = select_kernels(kernel_trial(teacher, world.device)).common_to_all(world.gather)
    if layout.context_parallel and (obstacle := context_parallel.obstacle(kernels, layout.context_parallel)):
        raise UserError(
            f"layout.context_parallel={layout.context_parallel} cannot serve objective.teacher: {obstacle}. "
            "Choose another number, or 1."
        )
    return kernels


def _with_the_layouts_kernels(job: Job, trial: KernelTrial, kernels: KernelConfig, world: World) -> Plan:
    planned = plan_with(job, kernels)
    layout = world.gather(planned.layout)[0]
    trial.wants_compilation = layout.compile
    trial.wants_working_weights = job.trains and layout.suits_working_weights
    return replace(planned, layout=layout, kernels=add_kernels(trial, kernels).common_to_all(world.gather))


def kernel_trial(job: Job, device: torch.device, config: transformers.PreTrainedConfig | None = None) -> KernelTrial:
    lazy_model, dtype, rows = job.lazy_model, hardware.DTYPES[job.machine.precision], job.corpus.train
    return KernelTrial(
        build_dummy_model(lazy_model.model_class, config or lazy_model.config, device),
        lazy_model.model,
        partial(copy_with_one_layer, lazy_model, device, dtype),
        device,
        dtype,
        job.corpus.max_length,
        row_length=rows.longest if rows.mean_length >= 0.9 * rows.longest else None,
        is_own_code=job.runs_own_code,
        turned_off=job.recipe.layout.kernels_turned_off,
    )


def plan_with(job: Job, kernels: KernelConfig) -> Plan:
    """The plan for given kernels, which needs neither the other ranks nor the hardware."""
    work, machine = workload_of(job, kernels), job.machine
    layout = (auto_layout.choose_layout if job.trains else auto_layout.choose_evaluation_layout)(work, machine)
    _refuse_what_cannot_work(job, kernels, layout)
    memory, host = planner.estimate(work, layout, machine), host_memory(work, layout, machine)
    host = host if _saves_before_the_end(job) else replace(host, checkpoint_copy=0)
    if machine.device == "cpu" and host.checkpoint_copy and host.has_room_for_copy:
        memory["checkpoint copy"] = host.checkpoint_copy / machine.ranks_per_node
    return Plan(kernels, layout, work, memory, planner.fits(work, layout, machine), host)


def workload_of(job: Job, kernels: KernelConfig) -> Workload:
    rows, dtype = job.corpus.train, hardware.DTYPES[job.machine.precision]
    meter = ActivationMeter(job.lazy_model, job.stats, kernels, dtype, job.machine.device, rows.longest)
    largest_row = rows.longest if kernels.packed else _largest_padded_row(job)
    return Workload(
        job.recipe,
        job.stats,
        kernels,
        meter,
        job.length.steps,
        rows.mean_length,
        largest_row,
        job.teacher.stats if job.teacher else None,
    )


def _largest_padded_row(job: Job) -> int:
    """Each document of a window of text is padded to the window's longest. Only the run's first rows are searched."""
    rows = job.corpus.train
    ids = rows.pick(0, min(job.length.rows, rows.rows_per_epoch, _ROWS_SEARCHED_FOR_PADDING))
    documents = (document_lengths(rows.row(int(id))) for id in ids)
    return max(rows.longest, *(len(lengths) * max(lengths) for lengths in documents))


def _saves_before_the_end(job: Job) -> bool:
    saving = job.recipe.checkpoint
    steps_per_epoch = math.ceil(job.corpus.train.rows_per_epoch / job.recipe.train.global_batch_size)
    periods = [saving.every, saving.keep_every, saving.every_epoch and steps_per_epoch]
    return bool(saving.every_minutes) or any(period and period < job.length.steps for period in periods)


def _refuse_what_cannot_work(job: Job, kernels: KernelConfig, layout: Layout) -> None:
    machine, stats = job.machine, job.stats
    if layout.deepspeed:
        path, steps = Path(layout.deepspeed), job.length.steps
        deepspeed_config.check(path, job.recipe, machine.ranks, machine.precision, steps, job.schedule.warmup)
    if stats.routed.quantized and stats.routed.trainable and stats.fused_experts and not kernels.has("experts"):
        raise UserError("This model's experts cannot be both quantized and adapted. Remove model.lora.experts.")
    if layout.expert_parallel and not kernels.has("experts"):
        raise UserError(
            "layout.expert_parallel needs a model with fused experts that run as grouped matmuls, which "
            "layout.kernels may have turned off. Remove it."
        )
    if layout.expert_parallel and stats.experts % layout.expert_parallel:
        raise UserError(
            f"layout.expert_parallel={layout.expert_parallel} must divide the model's {stats.experts} experts."
        )
