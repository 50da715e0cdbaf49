"""The short runs whose results `promises` judges."""

import gc
import json
import math
import re
import signal
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import WEIGHTS, Checkpoint, Progress
from distrain.data.row import Row
from distrain.engines.base import Engine
from distrain.errors import UserError
from distrain.models.config_keys import refuse_idle_keys
from distrain.models.spec import ModelSpec
from distrain.recipe import Recipe, load_recipe
from distrain.recipe.stages import at_step
from distrain.results.metadata import ModelMetadata
from distrain.runtime import console
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World
from distrain.training import trainer
from distrain.training.live_generation import LiveGenerator
from distrain.training.rollout_source import source_of
from distrain.training.setup import Job, build, plan, prepare
from distrain.training.sources import BatchSource
from distrain.training.train_module import TrainModule

STEPS = 3
_MOST_SAMPLES, _MOST_NEW_TOKENS = 4, 32


@dataclass(frozen=True)
class Outcome:
    """What one of the short runs left."""

    folder: RunFolder
    status: dict[str, Any]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.folder.metrics_file.read_text().splitlines()]

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder.checkpoint(step))


@dataclass(frozen=True)
class Samples:
    """The rows of a step of rollouts, and the mean cross-entropy that the trainer gives their sampled tokens."""

    rows: list[Row]
    cross_entropy: float


class Trials:
    """A few short runs of the user's recipe: unbroken, in other micro-batches, and stopped and resumed."""

    def __init__(self, recipe: Recipe, world: World, scratch: Path) -> None:
        self.world, self.scratch = world, scratch
        self._log()
        self.recipe = _shortened(recipe, world.size)
        self.job = prepare(self.recipe, world)
        self.plan = plan(self.job, world)
        self._log(silent=True)
        self.whole = self._run("whole", "checkpoint.every=2")
        self.split = self._run("split", "layout.micro_tokens=1", "train.stop_at_step=2")
        self._run("resumed", "train.stop_at_step=1")  # or the signal would stop a reference model's pass, before step 1
        with StopRequest(world.size) as stop:
            if world.rank == world.size - 1:
                signal.raise_signal(signal.SIGUSR1)
        self.stopped = self._run("resumed", stop=stop)
        self.resumed = self._run("resumed")
        self._probe_the_update()
        self.samples = self._sample_step_3() if self.recipe.objective.takes_prompts else None
        self._log()

    def _log(self, *, silent: bool = False) -> None:
        console.log_to(sys.stderr, silent=silent or self.world.rank > 0)

    def _run(self, name: str, *overrides: str, stop: StopRequest | None = None) -> Outcome:
        folder = self.scratch / name
        recipe = load_recipe(self.recipe, [f"output_dir={folder}", *overrides])
        status = trainer.train_on(self.world, recipe, stop=stop)
        gc.collect()  # an engine's hooks form cycles, which would keep its weights beside the next one's
        return Outcome(RunFolder(folder), status)

    def _probe_the_update(self) -> None:
        """Takes a step whose gradient is NaN on the last rank alone and, with SGD, a sound one."""
        module = build(self.job, self.plan, self.world)
        engine = module.engine
        is_last = self.world.rank == self.world.size - 1
        before = _nonzero_sums(engine)
        grad_norm = self._step_at_lr_1(module, math.nan if is_last else 1)
        self.nan_step_was_applied = any(self.world.gather(math.isfinite(grad_norm) or _nonzero_sums(engine) != before))
        shows_gradient = self.recipe.optim.name == "sgd" and all(group.lr_scale for group in self.job.groups)
        self.sgd_step_ratio = self._sgd_step_ratio(module) if shows_gradient else None

    def _step_at_lr_1(self, module: TrainModule, divisor: float = 1) -> float:
        whole = _source(self.job, module).batch(1, 0)
        batch = module.loader.load(whole.rows, whole.ids)
        counts: dict[str, Any] = {name: count * divisor for name, count in {**batch.counts, **whole.counts}.items()}
        return module.step(replace(batch, counts=counts), 1.0, Progress(loss_scale=1.0)).grad_norm

    def _sample_step_3(self) -> Samples:
        """As the unbroken run did, from its checkpoint of step 2."""
        gc.collect()
        checkpoint = self.whole.checkpoint(2)
        job = prepare(self.recipe, self.world, checkpoint=checkpoint)
        module = build(job, plan(job, self.world), self.world)
        whole = _source(job, module).batch(STEPS, checkpoint.progress.cursor)
        rows = [whole.rows.row(id) for id in whole.ids.tolist()]
        return Samples(rows, -torch.cat(module.logprobs(rows)).mean().item())

    def _sgd_step_ratio(self, module: TrainModule) -> float:
        """SGD keeps no state that shows a gradient, but at lr=1 the weights move by the clipped gradient's norm."""
        engine = module.engine
        optim, groups = self.recipe.optim, {WEIGHTS + name: each for each in self.job.groups for name in each.names}
        before = {shard.key: shard.values.to("cpu", copy=True) for shard in engine.trained_shards(saving=True)}
        expected, squares = min(self._step_at_lr_1(module), optim.max_grad_norm or math.inf), 0.0
        for shard in engine.trained_shards(saving=True):
            group = groups[shard.key]
            decayed = before[shard.key].double() * (1 - group.lr_scale * group.weight_decay)
            squares += ((shard.values.cpu().double() - decayed) / group.lr_scale).square().sum().item()
        return math.sqrt(sum(self.world.gather(squares))) / expected


def _source(job: Job, module: TrainModule) -> BatchSource:
    metadata = ModelMetadata(job.spec, job.lazy_model, job.corpus, job.machine.precision, job.checkpoint)
    return source_of(job, module, LiveGenerator(job, metadata))


def _nonzero_sums(engine: Engine) -> dict[tuple[str, int], float]:
    """The sum of each shard of weights and optimizer state. Zeros are left out: a skipped step may create them."""
    shards = engine.trained_shards(saving=True)
    sums = {(shard.key, shard.start): shard.values.sum(dtype=torch.float64).item() for shard in shards}
    return {place: total for place, total in sums.items() if total != 0}


def _dropout_keys(spec: ModelSpec) -> list[str]:
    """Those that are on, and that the model reads. An override of a leftover in config.json would be refused."""
    keys = []
    for key, value in spec.config.get_text_config().to_dict().items():
        if isinstance(value, float) and value and re.search("dropout|pdrop|jitter", key):
            with suppress(UserError):
                refuse_idle_keys({key: value}, "config", spec.config, spec.model_class)
                keys.append(key)
    return keys


def _shortened(recipe: Recipe, ranks: int) -> Recipe:
    """A few small steps at the full learning rate. Dropout is off, since its masks rightly differ with the split."""
    rows = min(at_step(recipe.train.global_batch_size, 1), 2 * ranks + 1)
    overrides = [
        *(f"model.config_overrides.{key}=0.0" for key in _dropout_keys(ModelSpec(recipe.model))),
        *(["model.lora.dropout=0"] if recipe.model.lora and not recipe.model.adapter else []),
        *("callbacks=[]", "rollout.server=null", "train.best=null", "train.eval_at_start=false"),
        *("train.eval_tasks=[]", "data.eval_rows=0", f"train.global_batch_size={rows}"),
        *(f"train.steps={STEPS}", "train.stop_at_step=null", "optim.warmup_steps=0", "optim.decay_steps=null"),
        "train.skip_steps=[]",
        "optim.weight_decay=0",  # it would move a weight that gets no update
        *(f"optim.groups.{index}.weight_decay=0" for index in range(len(recipe.optim.groups))),
        *("optim.schedule=constant", 'checkpoint={"every_epoch": false}', 'log={"to": []}'),
    ]
    if recipe.layout.deepspeed:  # its values are tied to the recipe's
        overrides = [word for word in overrides if not word.startswith(("train.global_batch_size", "optim."))]
    shortened = load_recipe(recipe, overrides)
    return _with_short_rollouts(shortened) if recipe.objective.takes_prompts else shortened


def _with_short_rollouts(recipe: Recipe) -> Recipe:
    """The user's rewards are called, but weigh nothing: they may all tie, or differ from one call to the next."""
    objective, rollout = recipe.objective, recipe.rollout
    if objective.rewards:
        weights = (0.0,) * len(objective.rewards)
        objective = objective.model_copy(
            update={"rewards": (*objective.rewards, checksum), "reward_weights": (*weights, 1.0)}
        )
    short = {
        "samples": min(rollout.samples, _MOST_SAMPLES),
        "max_new_tokens": min(rollout.max_new_tokens, _MOST_NEW_TOKENS),
    }
    return recipe.model_copy(update={"objective": objective, "rollout": rollout.model_copy(update=short)})


def checksum(completion_ids: list[list[int]]) -> list[float]:
    """A reward that tells any two different samples apart."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
