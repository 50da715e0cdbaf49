"""From a job and its plan to a train module with the weights loaded."""

from dataclasses import replace
from functools import partial

import numpy as np

from distrain.data.assumed_rows import AssumedRows
from distrain.data.images.decoding import ImageDecoder
from distrain.data.micro_batch import MicroBatch
from distrain.data.row import IGNORE_INDEX, Row
from distrain.data.workers import usable_cores
from distrain.engines.activation_policy import ActivationPolicy
from distrain.engines.base import EngineContext
from distrain.engines.create import create_engine
from distrain.models.language_model import LanguageModel
from distrain.objectives.base import Teacher
from distrain.objectives.create import create_objective
from distrain.planner.auto_layout import ordinary_row
from distrain.planner.peak_memory import evaluation_tile
from distrain.recipe.stages import at_step
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader, RowList
from distrain.training.setup.planning import Plan, length_bound
from distrain.training.setup.preparing import Job
from distrain.training.slow_ranks import SlowRankWatch
from distrain.training.train_module import TrainModule


def build(job: Job, plan: Plan, world: World) -> TrainModule:
    """Loads the weights and any optimizer state, and gets the engine ready for its next step."""
    lazy_model, layout, precision = job.lazy_model, plan.layout, job.machine.precision
    hardware.forget_peak(world.device)
    ordinary_length = length_bound(job, ordinary_row(plan.workload, job.machine))
    model = LanguageModel(lazy_model.model, plan.kernels, hardware.DTYPES[precision], ordinary_length)
    teacher = _live_model(job, model, plan, world)
    objective = create_objective(job.recipe, model, job.balancing, teacher).train(job.trains)
    objective.source_names = [source.name for source in job.recipe.data.train if source.name]
    ActivationPolicy(objective, layout, plan.kernels.tileable, evaluation_tile(plan.workload, layout), world).attach()
    dims = layout.parallel_dims(world.size, world.rank)
    engine = create_engine(
        EngineContext(job.recipe, layout, dims, precision, lazy_model, job.stats, objective, world, job.groups)
    )
    of_teacher = plan.teacher_kernels.several_rows_up_to if plan.teacher_kernels.one_row_per_micro_batch else None
    micro_tokens = min(layout.micro_tokens, of_teacher or layout.micro_tokens)
    context = dims.context_group(engine.timeout)
    loader = BatchLoader(
        world, dims, plan.kernels, micro_tokens, job.stats, objective.all_counts, context, images=_decoder(job, world)
    )
    if job.trains:
        engine.start(job.checkpoint, _dummy_step_batch(job, plan, loader))
    return TrainModule(engine, loader, SlowRankWatch(engine))


def _decoder(job: Job, world: World) -> ImageDecoder | None:
    threads = job.recipe.data.workers or usable_cores(world.local_size)
    return ImageDecoder(job.corpus.images, threads) if job.corpus.images else None


def _live_model(job: Job, model: LanguageModel, plan: Plan, world: World) -> Teacher | None:
    if job.teacher:
        return _build_teacher(job.teacher, plan, world)
    if not (job.trains and job.recipe.objective.traits.live_model):
        return None
    from distrain.models.own_reference import BaseModelPass, StartingAdapterPass  # PEFT is slow to import

    return StartingAdapterPass(model, job.start.lazy_model, world.device) if job.start else BaseModelPass(model)


def _build_teacher(teacher: Job, plan: Plan, world: World) -> Teacher:
    """It has an engine of its own, and collates the rows again, since it may pack them where the student cannot."""
    plan = replace(plan, kernels=plan.teacher_kernels, layout=plan.layout.for_a_teacher())
    module = build(teacher, plan, world)
    predict = module.objective.language_model.predict
    known = partial(_with_ids_below, teacher.lazy_model.architecture.vocabulary)
    return lambda batch: module.engine.run(lambda: predict(module.loader.collate(list(map(known, batch.host_rows)))))


def _with_ids_below(vocabulary: int, row: Row) -> Row:
    """A student may sample an id that only pads its own vocabulary. A teacher that lacks it sees its last one."""
    ids, labels = np.minimum(row.input_ids, vocabulary - 1), np.minimum(row.labels, vocabulary - 1)
    return replace(row, input_ids=ids, labels=labels)


def _dummy_step_batch(job: Job, plan: Plan, loader: BatchLoader) -> MicroBatch:
    """With compilation it has the run's first ordinary rows, as kernels are tuned to the first size that they see."""
    if not plan.layout.compile:
        return loader.collate([])
    rows = job.corpus.train
    if isinstance(rows, AssumedRows):
        blank = np.zeros(round(rows.mean_length), np.int64)
        return loader.collate(
            [Row(blank, np.append(IGNORE_INDEX, blank[1:]))] * max(1, loader.micro_tokens // len(blank))
        )
    ids = rows.pick(0, at_step(job.recipe.train.global_batch_size, 1))
    if job.recipe.objective.takes_prompts:
        settings = job.recipe.rollout
        answered = RowList([_answered(rows.row(id), settings.max_new_tokens // 2, job) for id in ids.tolist()])
        return next(loader.micro_batches(loader.load(answered, np.arange(len(ids)).repeat(settings.samples))))
    is_ordinary = rows.lengths(ids) <= ordinary_row(plan.workload, job.machine)
    return next(loader.micro_batches(loader.load(rows, ids[is_ordinary] if is_ordinary.any() else ids)))


def _answered(prompt: Row, tokens: int, job: Job) -> Row:
    """With made-up tokens in place of a sample."""
    answer = np.zeros(max(1, min(tokens, job.corpus.max_length - len(prompt))), np.int64)
    return replace(prompt, input_ids=np.append(prompt.input_ids, answer), labels=np.append(prompt.labels, answer))
