"""The short runs whose results `promises` judges."""

import gc
import json
import math
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import Checkpoint
from distrain.models.spec import ModelSpec
from distrain.recipe import Recipe, load_recipe
from distrain.runtime import console
from distrain.runtime.signals import StopRequest
from distrain.runtime.world import World
from distrain.training import trainer
from distrain.training.setup import build, plan, prepare

STEPS = 3


@dataclass(frozen=True)
class Outcome:
    folder: Path
    status: dict[str, Any]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / "checkpoints" / f"step-{step}")


class Trials:
    def __init__(self, recipe: Recipe, world: World, scratch: Path) -> None:
        self.world, self.scratch = world, scratch
        self._speak()
        self.recipe = _shortened(recipe, world.size)
        self.job = prepare(self.recipe, world)
        self.plan = plan(self.job, world)
        self._speak(silent=True)
        self.whole = self._run("whole", "checkpoint.every=2")
        self.split = self._run("split", "layout.micro_tokens=1", "train.stop_at_step=2")
        with StopRequest(world.size) as stop:
            if world.rank == world.size - 1:
                signal.raise_signal(signal.SIGUSR1)
        self.stopped = self._run("resumed", stop=stop)
        self.resumed = self._run("resumed")
        self.poison_landed = any(world.gather(self._poison_lands()))
        self._speak()

    def _speak(self, *, silent: bool = False) -> None:
        console.log_to(sys.stderr, silent=silent or self.world.rank > 0)

    def _run(self, name: str, *overrides: str, stop: StopRequest | None = None) -> Outcome:
        folder = self.scratch / name
        recipe = load_recipe(self.recipe, [f"output_dir={folder}", *overrides])
        status = trainer.train_on(self.world, recipe, stop=stop)
        gc.collect()  # an engine's hooks form cycles, which would keep its weights beside the next one's
        return Outcome(folder, status)

    def _poison_lands(self) -> bool:
        """Takes a step whose gradient is NaN on the last rank alone."""
        engine, loader = build(self.job, self.plan, self.world)
        rows = self.job.corpus.train
        batch = loader.load(rows, rows.pick(0, self.recipe.train.global_batch_size))

        def weights() -> list[float]:
            return [shard.values.sum(dtype=torch.float64).item() for shard in engine.trained_shards(saving=True)]

        before, poison = weights(), math.nan if self.world.rank == self.world.size - 1 else 1
        counts = {name: count * poison for name, count in batch.counts.items()}
        for index, micro_batch in enumerate(loader.micro_batches(batch)):
            engine.accumulate(micro_batch, counts, 1.0, last=index == len(batch.groups) - 1)
        return math.isfinite(engine.update(1.0, 1.0)) or weights() != before


def _shortened(recipe: Recipe, ranks: int) -> Recipe:
    """A few small steps at the full learning rate. Dropout is off, since its masks rightly differ with the split."""
    config = ModelSpec(recipe.model).config.to_dict()
    rates = [key for key, value in config.items() if isinstance(value, float) and value]
    dropouts = [key for key in rates if re.search("dropout|pdrop|jitter", key)]
    overrides = [
        *(f"model.config_overrides.{key}=0.0" for key in dropouts),
        *(["model.lora.dropout=0"] if recipe.model.lora else []),
        *("data.eval_rows=0", f"train.global_batch_size={min(recipe.train.global_batch_size, 2 * ranks + 1)}"),
        *(f"train.steps={STEPS}", "train.stop_at_step=null", "optim.warmup_steps=0", "optim.decay_steps=null"),
        *("optim.schedule=constant", 'checkpoint={"every_epoch": false}', 'log={"to": []}'),
    ]
    if recipe.layout.deepspeed:  # its values are tied to the recipe's
        overrides = [word for word in overrides if not word.startswith(("train.global_batch_size", "optim."))]
    return load_recipe(recipe, overrides)
