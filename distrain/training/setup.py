"""Everything about a run that is settled before a weight is loaded. Training, `plan`, `eval` and `inspect` share it."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from distrain.checkpoint.format import Checkpoint, Progress
from distrain.data import Corpus, prepare_corpus
from distrain.data.micro_batch import MicroBatch, collate
from distrain.engines.base import Engine, EngineContext
from distrain.engines.create import create_engine
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.layout import candidates
from distrain.engines.planner import Machine, Workload, choose_layout, estimate, fits
from distrain.errors import UserError
from distrain.kernels.base import KernelConfig
from distrain.kernels.compilation import wrap_layers
from distrain.kernels.device_checks import choose_kernels
from distrain.kernels.experts import LOOPED
from distrain.kernels.linear_cross_entropy import LogitTransform
from distrain.kernels.trial import Probe
from distrain.models import loading
from distrain.models.dummy import build_dummy_model
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec, is_native
from distrain.models.stats import ModelStats
from distrain.models.weights import CheckpointWeights
from distrain.objectives.causal_lm import Objective
from distrain.objectives.moe_balance import choose_balancing
from distrain.optim.schedule import Schedule, run_length
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader


def machine_of(world: World) -> Machine:
    """The same on all ranks, so that they choose alike also where nodes differ."""
    memories = world.gather(hardware.total_memory(world.device, world.local_size))
    node_sizes = world.gather(world.local_size)
    return Machine(world.device.type, world.size, math.gcd(*node_sizes), min(memories))


def precision_of(recipe: Recipe, world: World) -> str:
    own = hardware.choose_precision(recipe.train.precision, world.device)
    return max(world.gather(own))  # "bf16" sorts first, so it is taken only if all have it


def read_architecture(recipe: Recipe, ranks: int) -> ModelSpec:
    """Also refuses a layout that cannot work, before any time goes into the data."""
    candidates(recipe, ranks)
    transformers.logging.set_verbosity_error()  # it would say everything once a rank, and about the stand-in too
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it misses a kernel that is never used
    return ModelSpec(recipe.model)


class Job:
    def __init__(
        self,
        recipe: Recipe,
        spec: ModelSpec,
        corpus: Corpus,
        machine: Machine,
        precision: str,
        *,
        with_weights: bool = True,
        start: Progress | None = None,
    ) -> None:
        """Without weights, not even their files are looked at. `start` is where a resumed or branched run goes on."""
        self.recipe, self.spec, self.corpus = recipe, spec, corpus
        self.machine, self.precision = machine, precision
        spec.fit_to(corpus.tokenizer)
        self.lazy_model = loading.draft(spec, recipe.seed)
        if with_weights:
            loading.attach_base(self.lazy_model, spec)
        self.trained_tokens = loading.attach_lora(self.lazy_model, spec, corpus)
        self.stats = ModelStats(self.lazy_model)
        self.balancing = choose_balancing(recipe, self.stats)
        rows, start = corpus.train, start or Progress()
        self.length = run_length(recipe.train, rows.rows_per_epoch, rows.mean_length, start.step, start.cursor)
        self.schedule = Schedule(recipe.optim, self.length.steps)
        self.notes = list(spec.notes)

    def _plan(self, paths: KernelConfig) -> None:
        recipe, rows, saving = self.recipe, self.corpus.train, self.recipe.checkpoint
        periods = [
            saving.every,
            saving.keep_every,
            saving.every_epoch and -(-rows.rows_per_epoch // recipe.train.global_batch_size),
        ]
        saves_meanwhile = bool(saving.every_minutes) or any(period and period < self.length.steps for period in periods)
        self.paths = paths
        self.workload = Workload(
            recipe,
            self.stats,
            paths,
            self.precision,
            self.length.steps,
            rows.mean_length,
            rows.longest,
            saves_meanwhile,
        )
        self.layout = choose_layout(self.workload, self.machine)
        self.memory = estimate(self.workload, self.layout, self.machine)
        self.fits = fits(self.workload, self.layout, self.machine)
        self._refuse_what_cannot_work()

    def _refuse_what_cannot_work(self) -> None:
        if self.layout.deepspeed:
            path, steps = Path(self.layout.deepspeed), self.length.steps
            deepspeed_config.check(path, self.recipe, self.machine.ranks, self.precision, steps, self.schedule.warmup)
        routed = self.stats.routed
        if routed.quantized and routed.trainable and self.stats.fused_experts and not self.paths.experts:
            raise UserError("This model's experts cannot be both quantized and adapted. Remove model.lora.experts.")
        holders = self.layout.expert_parallel
        if holders and not self.paths.experts:
            raise UserError(
                "layout.expert_parallel needs a model whose experts are fused and run as grouped products. Remove it."
            )
        if holders and self.stats.experts % holders:
            raise UserError(f"layout.expert_parallel={holders} must divide the model's {self.stats.experts} experts.")

    def find_paths(self, device: torch.device) -> Probe:
        """Tries the fast paths, and plans for those that this architecture can take."""
        probe = try_paths(self.lazy_model, self.corpus.max_length, device, own_loss=self.balancing.method == "model")
        self._plan(probe.paths)
        return probe

    def assume_paths(self) -> None:
        """Plans for the paths that most architectures take."""
        is_stock = is_native(self.lazy_model.model_class)
        experts = LOOPED if self.stats.fused_experts else None
        self._plan(KernelConfig(flat=is_stock, experts=experts, head=LogitTransform() if is_stock else None))

    def start_engine(self, world: World, checkpoint: Checkpoint | None = None) -> tuple[Engine, BatchLoader]:
        """Checks the fast paths, and loads the weights."""
        dtype = hardware.DTYPES[self.precision]
        if world.device.type == "cpu":
            hardware.keep_freed_memory()
        choose_kernels(self.find_paths(world.device), dtype, self.layout.compile)
        hardware.forget_peak(world.device)
        self.paths = agreed(self.paths, world)
        self.layout = replace(world.gather(self.layout)[0], compile=self.paths.compile)
        if checkpoint:
            self.lazy_model.trained = CheckpointWeights(checkpoint)
        model = self.lazy_model.model
        objective = Objective(model, self.paths, self.balancing, dtype, self.corpus.max_length).train()
        wrap_layers(model, recompute=self.layout.recompute, compile=self.layout.compile)
        engine = create_engine(
            EngineContext(self.recipe, self.layout, self.precision, self.lazy_model, self.stats, objective, world)
        )
        loader = BatchLoader(world, self.paths, self.layout.micro_tokens, self.stats)
        engine.start(checkpoint, self._rehearsal(loader))
        return engine, loader

    def _rehearsal(self, loader: BatchLoader) -> MicroBatch:
        """For the engine's first, weightless pass. The compiler tunes its kernels to the first size that it sees."""
        if not self.layout.compile:
            return collate([], flat=self.paths.flat, device=loader.world.device)
        rows = self.corpus.train
        return next(loader.batches(loader.share(rows, rows.pick(0, self.recipe.train.global_batch_size))))


def prepare_job(recipe: Recipe, world: World, *, with_weights: bool = True, start: Progress | None = None) -> Job:
    precision, machine = precision_of(recipe, world), machine_of(world)
    spec = read_architecture(recipe, world.size)
    corpus = prepare_corpus(recipe, spec.limits(), rank=world.rank, ranks=world.size)
    if with_weights and recipe.model.path and spec.source:
        spec.source = spec.source.verified(world)
    return Job(recipe, spec, corpus, machine, precision, with_weights=with_weights, start=start)


def try_paths(lazy_model: LazyModel, max_length: int, device: torch.device, *, own_loss: bool = False) -> Probe:
    with torch.random.fork_rng(devices=[]):
        probe = Probe(build_dummy_model(lazy_model.model_class, lazy_model.config, device), max_length, device)
        probe.find_paths(own_code=own_loss or not is_native(lazy_model.model_class))
    head = lazy_model.model.get_output_embeddings()
    if probe.paths.head and lazy_model.adapter and hasattr(head, "lora_A"):
        probe.paths.head = None
        probe.paths.notes.append("running without the chunked head: the head has an adapter")
    return probe


def agreed(paths: KernelConfig, world: World) -> KernelConfig:
    """If a check failed on some rank only, all take the paths of the rank with most to report."""
    return max(world.gather(paths), key=lambda found: len(found.notes))
