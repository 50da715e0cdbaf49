"""From a recipe to a `Job`: the model without its weights, and the tokenized data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from distrain.checkpoint import MANIFEST, MODEL_FOLDER, store
from distrain.checkpoint.format import Checkpoint, Progress
from distrain.data import Corpus, ModelLimits, prepare_corpus, prepare_eval
from distrain.data.encode.tokenizer import added_tokens
from distrain.data.images.processing import ImageProcessing
from distrain.engines.layout import candidates, fitted_to_ranks
from distrain.errors import UserError
from distrain.models import loading
from distrain.models.hub import Hub
from distrain.models.lazy_model import LazyModel
from distrain.models.new_adapter import attach_lora
from distrain.models.same_tokens import require_same_processor, require_same_tokens
from distrain.models.spec import ModelSpec, is_native, may_have_mtp_layers
from distrain.models.stats import ModelStats
from distrain.modules.vision import TRAINED_PARTS, part_of
from distrain.objectives.moe_balance import Balancing, choose_balancing
from distrain.optim.build import Group, assign_groups
from distrain.optim.schedule import RunLength, Schedule, run_length
from distrain.planner.peak_memory import Machine
from distrain.recipe import DataConfig, ModelConfig, MoeConfig, ObjectiveConfig, OptimConfig, Recipe, TrainedTokenizer
from distrain.runtime import hardware
from distrain.runtime.world import World

# Among a checkpoint's fingerprints; the rest are the data's.
BASE_MODEL, MODEL_CONFIG, TEACHER, REFERENCE_MODEL = "base model", "model config", "teacher", "reference model"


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
    teacher: "Job | None" = None  # the objective's `live_model`, a teacher or a reference
    start: "Job | None" = None  # in its place, the job as it started, where only the adapter is needed of that
    takes_any_rows: bool = False  # from the user's own loop, beside any in the corpus

    @property
    def last_step(self) -> int | None:
        """None where only the user's loop knows."""
        return self.length.steps if self.recipe.data.train or self.recipe.train.steps else None

    @property
    def is_evaluated(self) -> bool:
        return bool(self.corpus.eval or self.recipe.train.eval_tasks)

    @property
    def trains(self) -> bool:
        return self.stats.all.trainable > 0

    @property
    def images(self) -> ImageProcessing | None:
        return self.corpus.images

    @property
    def runs_own_code(self) -> bool:
        return self.balancing.method == "model" or not is_native(self.lazy_model.model_class)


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
    takes_any_rows: bool = False,
    hub: Hub | None = None,
) -> Job:
    """`machine` and `corpus` are for a plan. Without weights, not even their files are looked at.

    A `frozen` job is the run's model as it would start, to be evaluated only. `hub` has the commits that it is read at.
    """
    machine = machine or machine_of(recipe, world)
    fitted = fitted_to_ranks(recipe, machine.ranks) if checkpoint or frozen else recipe  # a run's ranks may change
    candidates(fitted, machine.ranks)  # refuses a layout that cannot work, before any time goes into the data
    to_read = recipe.model_copy(update={"data": DataConfig.model_construct(train=())}) if corpus else recipe
    if checkpoint and recipe.model.adapter:  # the adapter has gone on since, and the first one may be gone
        model = recipe.model.model_copy(update={"adapter": str(checkpoint.path)})
        to_read = to_read.model_copy(update={"model": model})
    if checkpoint and recipe.model.path:
        model = to_read.model.model_copy(update={"path": store.named_for_a_resume(recipe.model.path)})
        to_read = to_read.model_copy(update={"model": model})
    spec, pinned = _model_spec(to_read, world, hub or Hub.of(checkpoint, is_branch=is_branch))
    if not (checkpoint or frozen):  # a run that has begun is not refused
        spec.require_as_named(has_mtp=may_have_mtp_layers(recipe))
    limits = limits_after(checkpoint, spec.limits(), recipe, is_branch=is_branch)
    positions = checkpoint.progress.data if checkpoint else None
    corpus = corpus or prepare_corpus(
        pinned, limits, rank=world.rank, ranks=world.size, positions=positions, needs_rows=not takes_any_rows
    )
    spec.fit_to(corpus.tokenizer, has_images=bool(corpus.images), has_mtp=_has_mtp_layers(recipe, checkpoint))
    lazy_model = loading.starting_model(spec, recipe.seed, world if with_weights else None, checkpoint)
    trained_tokens = attach_lora(lazy_model, spec, corpus, added_tokens(recipe))
    _choose_what_trains_of_vision(lazy_model, recipe.model, has_images=bool(corpus.images))
    if not recipe.objective.mtp_weight:
        lazy_model.freeze_mtp_layers()
    lazy_model.freeze(recipe.model.freeze)
    if frozen:
        return _frozen_job(fitted, machine, spec, corpus, lazy_model, checkpoint)
    if not lazy_model.trainable:
        fix = "Narrow model.freeze" if recipe.model.freeze else "Set model.lora"
        fix += ", or set model.train_vision" if corpus.images and recipe.model.train_vision is not True else ""
        raise UserError(f"Every weight of this model is frozen, so there is nothing to train. {fix}.")
    job = replace(
        _job(recipe, machine, spec, corpus, lazy_model, checkpoint),
        trained_tokens=trained_tokens,
        takes_any_rows=takes_any_rows,
    )
    return _with_live_model(job, recipe, world, with_weights)


def _choose_what_trains_of_vision(lazy_model: LazyModel, model: ModelConfig, *, has_images: bool) -> None:
    """All of a new model trains. A new adapter has only what was asked for, which `also_train` may add to."""
    if model.adapter or (model.path and not (model.lora and has_images)):
        lazy_model.freeze_vision(model.train_vision if has_images else False)
    if has_images:
        _require_vision_to_train(lazy_model, model)


def _has_mtp_layers(recipe: Recipe, checkpoint: Checkpoint | None) -> bool:
    """A branch that stops training them keeps them. One cannot begin to, as they would have no optimizer state."""
    if checkpoint is None:
        return bool(recipe.objective.mtp_weight)
    if recipe.objective.mtp_weight and not checkpoint.recipe["objective"].get("mtp_weight"):
        raise UserError(
            f"{checkpoint.path} was trained without objective.mtp_weight, so a run from there cannot set it. "
            "To take only its weights, name it as model.path."
        )
    return bool(recipe.objective.mtp_weight) or any(".mtp_block." in name for name in checkpoint.tensors)


def _require_vision_to_train(lazy_model: LazyModel, model: ModelConfig) -> None:
    """The outermost part that `model.train_vision` names must have something to train. Some models have no tower."""
    parts = {part_of(lazy_model.model, name) for name in lazy_model.tensors}
    wanted = [part for part in TRAINED_PARTS[model.train_vision] if part in parts][-1:]
    trained = {part_of(lazy_model.model, name) for name in lazy_model.trainable}
    if model.train_vision and not trained.intersection(wanted):
        cause = "model.adapter has no adapter there" if model.adapter else "this model has none that can be told apart"
        part = "projector" if model.train_vision == "projector" else "tower"
        raise UserError(f"model.train_vision asks for the {part} to train, but {cause}. Choose another value.")


def limits_after(checkpoint: Checkpoint | None, limits: ModelLimits, recipe: Recipe, *, is_branch: bool) -> ModelLimits:
    """With what the data inherits from the checkpoint that a run goes on from."""
    if checkpoint is None:
        return limits
    # Other data, or another reading of it, would train another tokenizer.
    is_kept = checkpoint.progress.keeps_tokenizer or isinstance(recipe.model.tokenizer, TrainedTokenizer)
    tokenizer_file = str(checkpoint.path / MODEL_FOLDER / "tokenizer.json") if is_kept else None
    return replace(limits, notes=checkpoint.model_notes, is_same_run=not is_branch, tokenizer_file=tokenizer_file)


def prepare_evaluation(
    recipe: Recipe, world: World, moved_base: str | None = None, *, is_same_run: bool = False
) -> Job:
    """`prepare` for `distrain eval`: only the evaluation rows, no new adapter, and nothing that trains.

    `is_same_run` says that the recipe is the one that trained `model.path`.
    """
    path = Path(recipe.model.path or "")
    hub = Hub.of(Checkpoint(path) if (path / MANIFEST).is_file() else None, is_branch=False)
    machine, (spec, pinned) = machine_of(recipe, world), _model_spec(recipe, world, hub, moved_base)
    if is_same_run:
        recipe = fitted_to_ranks(recipe, machine.ranks)
    else:
        spec.require_as_named(has_mtp=may_have_mtp_layers(recipe))
    corpus = prepare_eval(pinned, replace(spec.limits(), is_same_run=is_same_run), rank=world.rank, ranks=world.size)
    stored_vocabulary = spec.config.get_text_config().vocab_size
    spec.fit_to(corpus.tokenizer, has_images=bool(corpus.images))
    assert spec.source
    spec.source = spec.source.fetched(world)
    is_changed = any(getattr(recipe.model, key) for key in ("quantize", "config_overrides", "adapter", "upcycle"))
    if is_changed or spec.config.get_text_config().vocab_size != stored_vocabulary or not spec.source.base:
        lazy_model = loading.starting_model(spec, recipe.seed, world)
    else:  # as it was trained, so a quantized base takes no more memory than it did then
        lazy_model = loading.reopen(spec.source, spec, with_vision=spec.architecture.has_vision)
    return _with_live_model(_frozen_job(recipe, machine, spec, corpus, lazy_model), recipe, world, with_weights=True)


def prepare_other_model(job: Job, world: World, role: str, *, with_weights: bool = True) -> Job:
    """The `teacher` or `reference` of a job, frozen, on its data. A reference is quantized as the job's model is."""
    recipe, objective, is_teacher = job.recipe, job.recipe.objective, role == "teacher"
    keys = {"quantize": objective.teacher_quantize} if is_teacher else _quantization_of(recipe.model)
    path = store.named_for_a_resume(getattr(objective, role)) if job.checkpoint else getattr(objective, role)
    model = ModelConfig(path=path, trust_remote_code=recipe.model.trust_remote_code, **keys)
    key = f"objective.{role}"
    spec = job.spec.hub.in_turn(world, lambda: ModelSpec(model, hub=job.spec.hub, key=key))
    if job.checkpoint:
        recipe = fitted_to_ranks(recipe, job.machine.ranks)
    else:
        spec.require_as_named()
    require_same_tokens(spec, job.spec, job.corpus, set() if is_teacher else added_tokens(recipe), key)
    if job.corpus.images:
        spec.add_vision()
        require_same_processor(spec, job.spec, key)
    if not is_teacher:  # a teacher must not grow a made-up row
        spec.fit_to(job.corpus.tokenizer)
    if not is_teacher and with_weights and _keeps_its_adapter(spec, job):
        lazy_model = _as_trained(spec, world)
    else:
        lazy_model = loading.starting_model(spec, recipe.seed, world if with_weights else None)
    return replace(_frozen_job(recipe, job.machine, spec, job.corpus, lazy_model), takes_any_rows=job.takes_any_rows)


def _quantization_of(model: ModelConfig) -> dict[str, Any]:
    return {"quantize": model.quantize, "quantize_skip": model.quantize_skip}


def _keeps_its_adapter(reference: ModelSpec, job: Job) -> bool:
    """Whether a reference runs unmerged. Merging and then rounding or quantizing it would make it another model."""
    source, start = reference.source, job.spec.source
    assert source
    if not source.is_adapter or (start and start.path == source.path):  # the job's own model is merged too
        return False
    if source.notes.get("quantize") and not job.recipe.model.quantize:  # the job's engine may take no quantized weights
        return False
    return reference.architecture.vocabulary == reference.architecture_at(source).vocabulary


def _as_trained(spec: ModelSpec, world: World) -> LazyModel:
    """An adapter on its base, which is quantized as it was in training, or else as `spec` says."""
    assert spec.source
    source = spec.source = spec.source.fetched(world)
    if spec.recipe.quantize and not source.notes.get("quantize"):
        source = replace(source, notes=source.notes | _quantization_of(spec.recipe))
    return loading.reopen(source, spec, with_vision=spec.architecture.has_vision)


def _with_live_model(job: Job, recipe: Recipe, world: World, with_weights: bool) -> Job:
    """With the frozen model that runs beside the job's, unless the job's own base can serve as that."""
    role = recipe.objective.traits.live_model
    if not role or (role == "reference" and not job.trains):  # an evaluation of rewards needs none
        return job
    start = _reference_checkpoint(job) if role == "reference" and not recipe.objective.reference else None
    if getattr(recipe.objective, role):
        other = prepare_other_model(job, world, role, with_weights=with_weights)
    elif job.lazy_model.adapter and not (recipe.model.adapter or start):
        return job
    else:
        model = recipe.model.model_copy(update={"path": recipe.model.path and job.spec.recipe.path})
        other = prepare(
            recipe.model_copy(update={"model": model}),
            world,
            checkpoint=start,
            machine=job.machine,
            with_weights=with_weights,
            corpus=job.corpus,
            frozen=True,
            hub=job.spec.hub,
        )
        if job.lazy_model.adapter and _can_swap_its_adapter(job.lazy_model):
            return replace(job, start=other)
    return replace(job, teacher=replace(other, recipe=other.recipe.model_copy(update={"objective": ObjectiveConfig()})))


def _can_swap_its_adapter(lazy_model: LazyModel) -> bool:
    from distrain.models.own_reference import StartingAdapterPass  # PEFT is slow to import

    return StartingAdapterPass.suits(lazy_model.model)


def _reference_checkpoint(job: Job) -> Checkpoint | None:
    """For a branch of a run without a reference: the checkpoint that it began at."""
    path = job.checkpoint.progress.reference_checkpoint if job.checkpoint else None
    if path and not Path(path, MANIFEST).is_file():
        raise UserError(
            f"The run's reference model is {path}, where it started, and that is gone. Restore it, or branch off and "
            "set objective.reference."
        )
    return Checkpoint(Path(path)) if path else None


def data_fingerprints(fingerprints: dict[str, str]) -> dict[str, str]:
    of_models = (BASE_MODEL, MODEL_CONFIG, TEACHER, REFERENCE_MODEL)
    return {label: value for label, value in fingerprints.items() if label not in of_models}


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
    balancing, schedule = choose_balancing(recipe, stats, lazy_model), Schedule(recipe.optim, length.steps)
    groups = assign_groups(
        recipe.optim, {name: lazy_model.aliases[name] for name in lazy_model.trainable}, lazy_model.shapes
    )
    return Job(recipe, machine, spec, corpus, lazy_model, checkpoint, stats, balancing, length, schedule, groups)
