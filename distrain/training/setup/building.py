"""From a job and its plan to an engine with the weights loaded, and a batch loader."""

from dataclasses import replace

from distrain.data.micro_batch import MicroBatch
from distrain.engines.base import Engine, EngineContext
from distrain.engines.create import create_engine
from distrain.engines.layout import Layout
from distrain.kernels.activation_checkpointing import checkpoint_layers
from distrain.kernels.tiling import tile_modules
from distrain.models.language_model import LanguageModel
from distrain.objectives.create import create_objective
from distrain.objectives.distillation import Teacher
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader
from distrain.training.setup.planning import Plan
from distrain.training.setup.preparing import Job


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
