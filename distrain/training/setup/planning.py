"""From a job to a `Plan`: the kernels that pass their checks, and the fastest layout that fits."""

import math
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import transformers

from distrain.data.limits import DEFAULT_MAX_LENGTH
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.layout import Layout, fitted_to_ranks
from distrain.errors import UserError
from distrain.kernels import context_parallel
from distrain.kernels.base import KernelConfig
from distrain.kernels.checks.image_trial import ImageTrial
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.registry import COMPILATION, add_kernels, select_kernels
from distrain.models.dummy import build_dummy_model, copy_with_one_layer
from distrain.optim.schedule import mean_over_the_run
from distrain.planner import auto_layout, peak_memory
from distrain.planner.activations import ActivationMeter
from distrain.planner.host_memory import HostMemory, host_memory
from distrain.planner.long_rows import with_unplanned_rows
from distrain.planner.peak_memory import Workload
from distrain.planner.tower import ImageLoad
from distrain.recipe.stages import step_reaching
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import distinct_pixels
from distrain.training.setup.model_checks import check_model
from distrain.training.setup.preparing import Job

_SHORTEST_ADVISED_LENGTH = 128
_SAMPLED_ROWS = 256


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


def plan(job: Job, world: World) -> Plan:
    """Checks the kernels on this rank's device. All ranks get the same plan.

    Its exchanges have no short timeout, so ranks that have waited for a download catch up here.
    """
    peak_flops = hardware.peak_flops(world.device, job.machine.precision) or job.machine.peak_flops
    job = replace(job, machine=replace(job.machine, peak_flops=min(world.gather(peak_flops))))
    with torch.random.fork_rng(devices=[]):
        trial = kernel_trial(job, world.device)
        check_model(job, trial)
        kernels = select_kernels(trial).common_to_all(world.gather)
        planned = _with_the_layouts_kernels(job, trial, kernels, world)
        if failure := planned.kernels.refused.get(COMPILATION.name):  # uncompiled layers need more memory
            planned = _with_the_layouts_kernels(job, trial, kernels.without(COMPILATION.name, failure), world)
        if refusal := refusal_of_long_rows(job, planned):
            raise UserError(refusal)
        if job.teacher:
            planned = replace(planned, teacher_kernels=_teachers_kernels(job.teacher, planned.layout, world))
    return planned


def _teachers_kernels(teacher: Job, layout: Layout, world: World) -> KernelConfig:
    trial = kernel_trial(teacher, world.device)
    check_model(teacher, trial)
    kernels = select_kernels(trial).common_to_all(world.gather)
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
    lazy_model, dtype = job.lazy_model, hardware.DTYPES[job.machine.precision]
    lengths = job.corpus.train.size_counts(padded=False)
    ((usual_length, count),) = lengths.most_common(1)
    dummy = build_dummy_model(lazy_model.model_class, config or lazy_model.config, device, bool(job.images))
    max_length = length_bound(job, _longest_document(job))
    return KernelTrial(
        dummy,
        lazy_model.model,
        partial(copy_with_one_layer, lazy_model, device, dtype),
        device,
        dtype,
        max_length,
        row_length=usual_length if count > lengths.total() / 2 and not job.corpus.new_tokens else None,
        may_get_longer_rows=job.takes_any_rows or bool(job.recipe.train.eval_tasks),
        has_pairs=job.recipe.objective.takes_pairs,
        has_groups=job.recipe.objective.takes_prompts and job.recipe.rollout.samples > 1,
        is_own_code=job.runs_own_code,
        turned_off=job.recipe.layout.kernels_turned_off,
        images=ImageTrial(dummy, job.images, device, max_length) if job.images else None,
    )


def length_bound(job: Job, length: int) -> int:
    """What kernels take as the bound on a document's length, for documents up to `length`. Short ones share one."""
    return min(job.corpus.max_length, max(length, DEFAULT_MAX_LENGTH))


def _longest_document(job: Job) -> int:
    corpus = job.corpus
    longest = max([corpus.train.longest, *(rows.longest for rows in corpus.eval)])
    return min(corpus.max_length, longest + corpus.new_tokens)


def plan_with(job: Job, kernels: KernelConfig) -> Plan:
    """The plan for given kernels, which needs neither the other ranks nor the hardware."""
    work, machine = workload_of(job, kernels), job.machine
    layout = (auto_layout.choose_layout if job.trains else auto_layout.choose_evaluation_layout)(work, machine)
    _refuse_what_cannot_work(job, kernels, layout)
    memory, host = peak_memory.estimate(work, layout, machine), host_memory(work, layout, machine)
    host = host if _saves_before_the_end(job) else replace(host, checkpoint_copy=0)
    if machine.device == "cpu" and host.checkpoint_copy and host.has_room_for_copy:
        memory["checkpoint copy"] = host.checkpoint_copy / machine.ranks_per_node
    fits = peak_memory.fits(work, layout, machine)
    if job.trains and job.takes_any_rows and _may_exceed_the_plan(job):
        layout = with_unplanned_rows(work, layout)
    return Plan(kernels, layout, work, memory, fits, host)


def _may_exceed_the_plan(job: Job) -> bool:
    """Whether a row of the user's loop can be longer than any that the corpus has or assumes."""
    limit = job.spec.limits().example_limit(job.recipe.data.max_length).tokens
    return limit * (2 if job.recipe.objective.takes_pairs else 1) > job.corpus.train.longest


def workload_of(job: Job, kernels: KernelConfig) -> Workload:
    corpus, dtype, is_padded = job.corpus, hardware.DTYPES[job.machine.precision], not kernels.packed
    longest = max(corpus.train.longest, _longest_document(job))
    row_counts = corpus.train.size_counts(is_padded)
    keeps_its_reference = job.trains and job.recipe.objective.has_reference and not job.recipe.data.train
    work = Workload(
        fitted_to_ranks(job.recipe, job.machine.ranks) if job.checkpoint else job.recipe,
        job.stats,
        kernels,
        ActivationMeter(job.lazy_model, job.stats, kernels, dtype, job.machine.device, longest),
        job.last_step or 1,  # an unknown length may not repay a compilation
        mean_over_the_run(job.recipe.train, corpus.train.mean_length, job.length.steps),
        row_counts,
        largest_row=max(row_counts),
        largest_eval_row=max((max(rows.size_counts(is_padded)) for rows in corpus.eval), default=0),
        teacher=job.teacher.stats if job.teacher else job.stats if keeps_its_reference else None,
        images=_image_load(job),
    )
    positions = job.spec.limits().max_positions or sys.maxsize
    return work.with_answers(corpus.new_tokens, positions) if corpus.new_tokens else work


def _image_load(job: Job) -> ImageLoad | None:
    """The mean is that of the first rows in the run's order."""
    rows, totals = job.corpus.train, job.corpus.image_totals
    if not totals.images:
        return None
    ids = rows.pick(0, min(_SAMPLED_ROWS, rows.rows_per_epoch)).tolist() if job.trains else []
    per_row = sum(distinct_pixels(rows.row(id)) for id in ids) / max(len(ids), 1)
    return ImageLoad(per_row, totals.pixels_per_token, totals.most_pixels)


def refusal_of_long_rows(job: Job, plan: Plan) -> str | None:
    """Why a run may not start: its longest row fits no layout, and shorter ones would.

    Whoever sets `data.max_length` has chosen that length, and may know better than the estimate.
    """
    if job.recipe.data.max_length or not (job.trains and job.recipe.data.train) or (plan.fits and plan.host.fits):
        return None
    if not (length := max_length_that_fits(job, plan.workload)):
        return None
    longest, memory = _longest_document(job), job.machine.memory / hardware.GIB
    short_of = "host memory" if plan.fits else f"memory, of which a rank has {memory:,.1f} GiB"
    size = max(plan.workload.largest_row, plan.workload.largest_eval_row)
    padding = "" if plan.kernels.packed or size == longest else " with its padding"
    return (
        f"The largest row, of {size:,} tokens{padding}, fits no layout: it needs too much {short_of}. "
        f"Set data.max_length={length}, which cuts longer examples (data.overlong=drop leaves them out), or "
        f"data.max_length={longest} to try it all the same. `distrain plan` names other changes that make it fit."
    )


def max_length_that_fits(job: Job, work: Workload) -> int | None:
    """The largest power of two for `data.max_length` that cuts rows and with which the run fits."""
    if job.corpus.new_tokens:  # it bounds only the prompts
        return None
    longest, documents = _longest_document(job), 2 if job.recipe.objective.takes_pairs else 1
    size_per_token = max(documents, max(work.largest_row, work.largest_eval_row) / longest)

    def fits(length: int) -> bool:
        return auto_layout.can_fit(work.cut_to(math.ceil(length * size_per_token)), job.machine)

    lengths = [1 << bits for bits in range((longest - 1).bit_length()) if 1 << bits >= _SHORTEST_ADVISED_LENGTH]
    could_help = lengths and fits(lengths[0])  # spares measuring each length
    return next(filter(fits, reversed(lengths))) if could_help else None


def _saves_before_the_end(job: Job) -> bool:
    saving = job.recipe.checkpoint
    steps_per_epoch = step_reaching(job.recipe.train.global_batch_size, job.corpus.train.rows_per_epoch)
    periods = [saving.every, saving.keep_every, saving.every_epoch and steps_per_epoch]
    return bool(saving.every_minutes) or any(period and period < job.length.steps for period in periods)


def _refuse_what_cannot_work(job: Job, kernels: KernelConfig, layout: Layout) -> None:
    machine, stats = job.machine, job.stats
    if layout.deepspeed:
        path, steps, ranks = Path(layout.deepspeed), job.length.steps, None if job.checkpoint else machine.ranks
        deepspeed_config.check(path, job.recipe, ranks, machine.precision, steps, job.schedule.warmup)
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
    if layout.expert_parallel and not stats.can_divide_experts(layout.expert_parallel):
        raise UserError(
            f"layout.expert_parallel={layout.expert_parallel} would cut through a block of 64 quantized weights. "
            "Choose a smaller number, or model.quantize=int8."
        )
