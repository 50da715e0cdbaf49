"""Everything about a run that is settled before a weight is loaded. Training, `plan`, `eval` and `inspect` share it."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from distrain.checkpoint.format import Checkpoint, Progress
from distrain.data import Corpus, prepare_corpus
from distrain.data.micro_batch import Batch, collate
from distrain.engines.base import Engine, Workpiece
from distrain.engines.create import create_engine
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.layout import candidates
from distrain.engines.planner import Machine, Workload, choose_layout, estimate, fits
from distrain.errors import UserError
from distrain.kernels.base import Paths
from distrain.kernels.compilation import wrap_layers
from distrain.kernels.device_checks import choose_kernels
from distrain.kernels.experts import LOOPED
from distrain.kernels.linear_cross_entropy import LogitShaping
from distrain.kernels.trial import Probe
from distrain.models import loading
from distrain.models.dummy import build_stand_in
from distrain.models.lazy_model import Blueprint
from distrain.models.spec import Architecture, is_native
from distrain.models.stats import Census
from distrain.models.weights import CheckpointWeights
from distrain.objectives.causal_lm import Objective
from distrain.objectives.moe_balance import choose_balancing
from distrain.optim.schedule import Schedule, run_length
from distrain.recipe import Recipe
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.batch_loader import Feeder


def machine_of(world: World) -> Machine:
    """The same on all ranks, so that they choose alike also where nodes differ."""
    memories = world.gather(hardware.total_memory(world.device, world.local_size))
    node_sizes = world.gather(world.local_size)
    return Machine(world.device.type, world.size, math.gcd(*node_sizes), min(memories))


def precision_of(recipe: Recipe, world: World) -> str:
    own = hardware.choose_precision(recipe.train.precision, world.device)
    return max(world.gather(own))  # "bf16" sorts first, so it is taken only if all have it


def read_architecture(recipe: Recipe, ranks: int) -> Architecture:
    """Also refuses a layout that cannot work, before any time goes into the data."""
    candidates(recipe, ranks)
    transformers.logging.set_verbosity_error()  # it would say everything once a rank, and about the stand-in too
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it misses a kernel that is never used
    return Architecture(recipe.model)


class Job:
    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        corpus: Corpus,
        machine: Machine,
        precision: str,
        *,
        with_weights: bool = True,
        start: Progress | None = None,
    ) -> None:
        """Without weights, not even their files are looked at. `start` is where a resumed or branched run goes on."""
        self.recipe, self.architecture, self.corpus = recipe, architecture, corpus
        self.machine, self.precision = machine, precision
        architecture.fit_to(corpus.tokenizer)
        self.blueprint = loading.draft(architecture, recipe.seed)
        if with_weights:
            loading.attach_base(self.blueprint, architecture)
        self.trained_tokens = loading.attach_lora(self.blueprint, architecture, corpus)
        self.census = Census(self.blueprint)
        self.balancing = choose_balancing(recipe, self.census)
        rows, start = corpus.train, start or Progress()
        self.length = run_length(recipe.train, rows.rows_per_epoch, rows.mean_length, start.step, start.cursor)
        self.schedule = Schedule(recipe.optim, self.length.steps)
        self.notes = list(architecture.notes)

    def _plan(self, paths: Paths) -> None:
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
            self.census,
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
        routed = self.census.routed
        if routed.quantized and routed.trainable and self.census.fused_experts and not self.paths.experts:
            raise UserError("This model's experts cannot be both quantized and adapted. Remove model.lora.experts.")
        holders = self.layout.expert_parallel
        if holders and not self.paths.experts:
            raise UserError(
                "layout.expert_parallel needs a model whose experts are fused and run as grouped products. Remove it."
            )
        if holders and self.census.experts % holders:
            raise UserError(f"layout.expert_parallel={holders} must divide the model's {self.census.experts} experts.")

    def find_paths(self, device: torch.device) -> Probe:
        """Tries the fast paths, and plans for those that this architecture can take."""
        probe = try_paths(self.blueprint, self.corpus.max_length, device, own_loss=self.balancing.method == "model")
        self._plan(probe.paths)
        return probe

    def assume_paths(self) -> None:
        """Plans for the paths that most architectures take."""
        is_stock = is_native(self.blueprint.model_class)
        experts = LOOPED if self.census.fused_experts else None
        self._plan(Paths(flat=is_stock, experts=experts, head=LogitShaping() if is_stock else None))

    def start_engine(self, world: World, checkpoint: Checkpoint | None = None) -> tuple[Engine, Feeder]:
        """Checks the fast paths, and loads the weights."""
        dtype = hardware.DTYPES[self.precision]
        if world.device.type == "cpu":
            hardware.keep_freed_memory()
        choose_kernels(self.find_paths(world.device), dtype, self.layout.compile)
        hardware.forget_peak(world.device)
        self.paths = agreed(self.paths, world)
        self.layout = replace(world.gather(self.layout)[0], compile=self.paths.compile)
        if checkpoint:
            self.blueprint.trained = CheckpointWeights(checkpoint)
        model = self.blueprint.model
        objective = Objective(model, self.paths, self.balancing, dtype, self.corpus.max_length).train()
        wrap_layers(model, recompute=self.layout.recompute, compile=self.layout.compile)
        engine = create_engine(
            Workpiece(self.recipe, self.layout, self.precision, self.blueprint, self.census, objective, world)
        )
        feeder = Feeder(world, self.paths, self.layout.micro_tokens, self.census)
        engine.start(checkpoint, self._rehearsal(feeder))
        return engine, feeder

    def _rehearsal(self, feeder: Feeder) -> Batch:
        """For the engine's first, weightless pass. The compiler tunes its kernels to the first size that it sees."""
        if not self.layout.compile:
            return collate([], flat=self.paths.flat, device=feeder.world.device)
        rows = self.corpus.train
        return next(feeder.batches(feeder.share(rows, rows.pick(0, self.recipe.train.global_batch_size))))


def prepare_job(recipe: Recipe, world: World, *, with_weights: bool = True, start: Progress | None = None) -> Job:
    precision, machine = precision_of(recipe, world), machine_of(world)
    architecture = read_architecture(recipe, world.size)
    corpus = prepare_corpus(recipe, architecture.limits(), rank=world.rank, ranks=world.size)
    if with_weights and recipe.model.path and architecture.origin:
        architecture.origin = architecture.origin.verified(world)
    return Job(recipe, architecture, corpus, machine, precision, with_weights=with_weights, start=start)


def try_paths(blueprint: Blueprint, max_length: int, device: torch.device, *, own_loss: bool = False) -> Probe:
    with torch.random.fork_rng(devices=[]):
        probe = Probe(build_stand_in(blueprint.model_class, blueprint.config, device), max_length, device)
        probe.find_paths(own_code=own_loss or not is_native(blueprint.model_class))
    head = blueprint.model.get_output_embeddings()
    if probe.paths.head and blueprint.adapter and hasattr(head, "lora_A"):
        probe.paths.head = None
        probe.paths.notes.append("running without the chunked head: the head has an adapter")
    return probe


def agreed(paths: Paths, world: World) -> Paths:
    """If a check failed on some rank only, all take the paths of the rank with most to report."""
    return max(world.gather(paths), key=lambda found: len(found.notes))
