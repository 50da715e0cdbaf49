"""Start-up, in three steps that every command shares.

prepare   the recipe  ->  a `Job`: the model without its weights, and the tokenized data
plan      the job     ->  a `Plan`: the kernels that pass their checks, and the fastest layout that fits
build     both        ->  an engine with the weights loaded, and a batch loader
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import transformers

from distrain.checkpoint.format import MANIFEST, MODEL_FOLDER, Checkpoint, Progress
from distrain.data import Corpus, prepare_corpus, prepare_eval
from distrain.data.encode.tokenizer import added_tokens
from distrain.data.micro_batch import MicroBatch, document_lengths
from distrain.engines import auto_layout, planner
from distrain.engines.activations import ActivationMeter
from distrain.engines.base import Engine, EngineContext
from distrain.engines.create import create_engine
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.host_memory import HostMemory, host_memory
from distrain.engines.layout import Layout, candidates
from distrain.engines.planner import Machine, Workload
from distrain.errors import UserError
from distrain.kernels import context_parallel
from distrain.kernels.activation_checkpointing import checkpoint_layers
from distrain.kernels.base import KernelConfig
from distrain.kernels.registry import COMPILATION, add_kernels, select_kernels
from distrain.kernels.tiling import tile_modules
from distrain.kernels.trial import KernelTrial
from distrain.models import loading
from distrain.models.dummy import build_dummy_model, copy_with_one_layer
from distrain.models.hub import Hub
from distrain.models.language_model import LanguageModel
from distrain.models.lazy_model import LazyModel
from distrain.models.same_tokens import require_same_tokens
from distrain.models.spec import ModelSpec, is_native
from distrain.models.stats import ModelStats
from distrain.objectives.causal_lm import has_loss_of_its_own
from distrain.objectives.create import create_objective
from distrain.objectives.distillation import Teacher
from distrain.objectives.moe_balance import Balancing, choose_balancing
from distrain.optim.build import Group, assign_groups
from distrain.optim.schedule import RunLength, Schedule, run_length
from distrain.recipe import DataConfig, ModelConfig, MoeConfig, ObjectiveConfig, OptimConfig, Recipe
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader

# Among a checkpoint's fingerprints; the rest are the data's.
_MODELS = BASE_MODEL, MODEL_CONFIG, TEACHER, REFERENCE_MODEL = (
    "base model",
    "model config",
    "teacher",
    "reference model",
)
_ROWS_SEARCHED_FOR_PADDING = 4096
_QUANTIZATION_KEYS = {"quantize", "quantize_skip"}


@dataclass(frozen=True)
class Job:
    """All that follows from a recipe before any weight is loaded."""

    recipe: Recipe  # with the `model` keys that `model.adapter` implies
    machine: Machine
    spec: ModelSpec
    corpus: Corpus
    lazy_model: LazyModel
    checkpoint: Checkpoint | None  # the one that it resumes or branches from
    stats: ModelStats
    balancing: Balancing
    length: RunLength
    schedule: Schedule
    groups: list[Group]
    trained_tokens: Sequence[int] = ()  # those whose embedding rows train beside LoRA adapters
    teacher: "Job | None" = None

    @property
    def trains(self) -> bool:
        return self.stats.all.trainable > 0

    @property
    def runs_own_code(self) -> bool:
        return self.balancing.method == "model" or not is_native(self.lazy_model.model_class)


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


def prepare(
    recipe: Recipe,
    world: World,
    *,
    checkpoint: Checkpoint | None = None,
    is_branch: bool = False,
    machine: Machine | None = None,
    with_weights: bool = True,
    corpus: Corpus | None = None,
    frozen: bool = False,
) -> Job:
    """`machine` and `corpus` are for a plan. Without weights, not even their files are looked at.

    A `frozen` job is the run's model as it would start, to be evaluated only.
    """
    machine = machine or machine_of(recipe, world)
    candidates(recipe, machine.ranks)  # refuses a layout that cannot work, before any time goes into the data
    resumed = data_fingerprints(checkpoint) if checkpoint and not is_branch else None
    to_read = recipe.model_copy(update={"data": DataConfig.model_construct(train=())}) if corpus else recipe
    if checkpoint and recipe.model.adapter:  # the adapter has gone on since, and the first one may be gone
        model = recipe.model.model_copy(update={"adapter": str(checkpoint.path)})
        to_read = to_read.model_copy(update={"model": model})
    spec, pinned = _model_spec(to_read, world, Hub.of(checkpoint, is_branch=is_branch))
    limits = spec.limits()
    if checkpoint and checkpoint.progress.is_branch:  # other data would train another tokenizer
        limits = replace(limits, tokenizer_file=str(checkpoint.path / MODEL_FOLDER / "tokenizer.json"))
    corpus = corpus or prepare_corpus(pinned, limits, rank=world.rank, ranks=world.size, resumed=resumed)
    spec.fit_to(corpus.tokenizer)
    lazy_model = loading.starting_model(spec, recipe.seed, world if with_weights else None, checkpoint)
    trained_tokens = loading.attach_lora(lazy_model, spec, corpus, added_tokens(recipe))
    lazy_model.freeze(recipe.model.freeze)
    if frozen:
        return _frozen_job(recipe, machine, spec, corpus, lazy_model, checkpoint)
    if not lazy_model.trainable:
        fix = "Narrow model.freeze" if recipe.model.freeze else "Set model.lora"
        raise UserError(f"Every weight of this model is frozen, so there is nothing to train. {fix}.")
    job = replace(_job(recipe, machine, spec, corpus, lazy_model, checkpoint), trained_tokens=trained_tokens)
    return _with_teacher(job, world, with_weights)


def prepare_evaluation(recipe: Recipe, world: World, moved_base: str | None = None) -> Job:
    """`prepare` for `distrain eval`: only the evaluation rows, no new adapter, and nothing that trains."""
    path = Path(recipe.model.path or "")
    hub = Hub.of(Checkpoint(path) if (path / MANIFEST).is_file() else None, is_branch=False)
    machine, (spec, pinned) = machine_of(recipe, world), _model_spec(recipe, world, hub, moved_base)
    corpus = prepare_eval(pinned, spec.limits(), rank=world.rank, ranks=world.size)
    stored_vocabulary = spec.config.get_text_config().vocab_size
    spec.fit_to(corpus.tokenizer)
    assert spec.source
    spec.source = spec.source.fetched(world)
    is_changed = any(getattr(recipe.model, key) for key in ("quantize", "config_overrides", "adapter", "upcycle"))
    if is_changed or spec.config.get_text_config().vocab_size != stored_vocabulary or not spec.source.base:
        lazy_model = loading.starting_model(spec, recipe.seed, world)
    else:  # as it was trained, so a quantized base takes no more memory than it did then
        lazy_model = loading.reopen(spec.source, spec)
    return _with_teacher(_frozen_job(recipe, machine, spec, corpus, lazy_model), world, with_weights=True)


def prepare_other_model(job: Job, world: World, role: str, *, with_weights: bool = True) -> Job:
    """The `teacher` or `reference` of a job, frozen, on its data. A reference is quantized as the job's model is."""
    recipe, objective, is_teacher = job.recipe, job.recipe.objective, role == "teacher"
    keys = (
        {"quantize": objective.teacher_quantize} if is_teacher else recipe.model.model_dump(include=_QUANTIZATION_KEYS)
    )
    model = ModelConfig(path=getattr(objective, role), trust_remote_code=recipe.model.trust_remote_code, **keys)
    key = f"objective.{role}"
    spec = job.spec.hub.in_turn(world, lambda: ModelSpec(model, hub=job.spec.hub, key=key))
    require_same_tokens(spec, job.spec, job.corpus, set() if is_teacher else added_tokens(recipe), key)
    spec.fit_to(job.corpus.tokenizer)
    lazy_model = loading.starting_model(spec, recipe.seed, world if with_weights else None)
    recipe = recipe.model_copy(update={"objective": ObjectiveConfig()}) if is_teacher else recipe
    return _frozen_job(recipe, job.machine, spec, job.corpus, lazy_model)


def _with_teacher(job: Job, world: World, with_weights: bool) -> Job:
    if not job.recipe.objective.teacher:
        return job
    return replace(job, teacher=prepare_other_model(job, world, "teacher", with_weights=with_weights))


def data_fingerprints(checkpoint: Checkpoint) -> dict[str, str]:
    return {label: value for label, value in checkpoint.fingerprints.items() if label not in _MODELS}


def machine_of(recipe: Recipe, world: World) -> Machine:
    """The same on all ranks, so that they choose alike also where nodes differ."""
    precision = hardware.choose_precision(recipe.train.precision, world.device)
    own = (hardware.total_memory(world.device, world.local_size), hardware.host_memory(), world.local_size, precision)
    memories, host_memories, node_sizes, precisions = zip(*world.gather(own), strict=True)
    precision = max(precisions)  # "bf16" sorts first, so it is taken only if all ranks have it
    return Machine(world.device.type, world.size, math.gcd(*node_sizes), min(memories), precision, min(host_memories))


def _model_spec(recipe: Recipe, world: World, hub: Hub, moved_base: str | None = None) -> tuple[ModelSpec, Recipe]:
    """Also returns the recipe with its hub names pinned, for reading the data."""
    transformers.logging.set_verbosity_error()  # it would say everything once a rank, and about the dummy model too
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it misses a kernel that is never used
    return hub.in_turn(world, lambda: (ModelSpec(recipe.model, moved_base, hub), hub.pinned(recipe)))


def _frozen_job(
    recipe: Recipe,
    machine: Machine,
    spec: ModelSpec,
    corpus: Corpus,
    lazy_model: LazyModel,
    checkpoint: Checkpoint | None = None,
) -> Job:
    lazy_model.model.requires_grad_(False)
    recipe = recipe.model_copy(update={"optim": OptimConfig(), "moe": MoeConfig(balance="none")})
    return _job(recipe, machine, spec, corpus, lazy_model, checkpoint)


def _job(
    recipe: Recipe,
    machine: Machine,
    spec: ModelSpec,
    corpus: Corpus,
    lazy_model: LazyModel,
    checkpoint: Checkpoint | None,
) -> Job:
    recipe = recipe.model_copy(update={"model": spec.recipe})
    stats, rows, start = ModelStats(lazy_model), corpus.train, checkpoint.progress if checkpoint else Progress()
    length = run_length(recipe.train, rows.rows_per_epoch, rows.mean_length, start.step, start.cursor)
    balancing, schedule = choose_balancing(recipe, stats), Schedule(recipe.optim, length.steps)
    groups = assign_groups(
        recipe.optim, {name: lazy_model.aliases[name] for name in lazy_model.trainable}, lazy_model.shapes
    )
    return Job(recipe, machine, spec, corpus, lazy_model, checkpoint, stats, balancing, length, schedule, groups)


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


def build(job: Job, plan: Plan, world: World) -> tuple[Engine, BatchLoader]:
    """Loads the weights and any optimizer state, and gets the engine ready for its next step."""
    lazy_model, layout, precision = job.lazy_model, plan.layout, job.machine.precision
    hardware.forget_peak(world.device)
    if world.device.type == "cpu":
        hardware.keep_freed_memory()
    model = LanguageModel(lazy_model.model, plan.kernels, hardware.DTYPES[precision], job.corpus.max_length)
    if layout.recompute:
        checkpoint_layers(
            lazy_model.model, selective=layout.recompute == "selective", offload=layout.offload_activations
        )
    if layout.tile_tokens:
        tile_modules(lazy_model.model, plan.kernels.tileable, layout.tile_tokens)
    teacher = _build_teacher(job.teacher, plan, world) if job.teacher else None
    objective = create_objective(job.recipe.objective, model, job.balancing, teacher).train(job.trains)
    dims = layout.parallel_dims(world.size, world.rank)
    engine = create_engine(
        EngineContext(job.recipe, layout, dims, precision, lazy_model, job.stats, objective, world, job.groups)
    )
    micro_tokens = 1 if plan.teacher_kernels.one_row_per_micro_batch else layout.micro_tokens
    context = dims.context_group(engine.timeout)
    loader = BatchLoader(world, dims, plan.kernels, micro_tokens, job.stats, objective.count, context)
    if job.trains:
        engine.start(job.checkpoint, _dummy_step_batch(job, layout, loader))
    return engine, loader


def _build_teacher(teacher: Job, plan: Plan, world: World) -> Teacher:
    """It has an engine of its own, and collates the rows again, since it may pack them where the student cannot."""
    plan = replace(plan, kernels=plan.teacher_kernels, layout=plan.layout.for_a_teacher())
    engine, loader = build(teacher, plan, world)
    predict = engine.objective.language_model.predict
    return lambda batch: engine.run(lambda: predict(loader.collate(batch.host_rows)))


def _dummy_step_batch(job: Job, layout: Layout, loader: BatchLoader) -> MicroBatch:
    """With compilation it has the run's first rows, because kernels are tuned to the first size that they see."""
    if not layout.compile:
        return loader.collate([])
    rows = job.corpus.train
    return next(loader.micro_batches(loader.load(rows, rows.pick(0, job.recipe.train.global_batch_size))))
