"""DeepSpeed ZeRO, stages 1 and 2."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from distrain.checkpoint.format import WEIGHTS, Checkpoint, TensorShard, optimizer_key
from distrain.data.micro_batch import MicroBatch
from distrain.engines.base import Engine, EngineContext
from distrain.engines.deepspeed import config as deepspeed_config
from distrain.engines.deepspeed.library import cpu_adam, import_deepspeed
from distrain.engines.deepspeed.step_hooks import around_each_step, gradients_hidden
from distrain.engines.layer_norms import LayerNorms, MasterPart
from distrain.engines.memory import working_precision
from distrain.engines.sharded_reading import gather_parts, read_elements, read_own_part
from distrain.engines.unused_parameters import anchor_if_needed
from distrain.errors import UserError
from distrain.objectives.base import Counts
from distrain.optim.build import build_optimizer, parameter_groups, set_lr
from distrain.runtime import hardware


class _Watched(dict[str, Any]):
    """DeepSpeed passes over a top-level key that it does not know, and has no list of those that it does."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.unread = set(config)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class ZeroEngine(Engine):
    """The ZeRO engine. It shards the fp32 master weights and the optimizer state; at stage 2 the gradients too."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.deepspeed = import_deepspeed(self.world)
        layout = context.layout
        self.weights = working_precision(layout, context.precision, self.world.device.type)
        path = Path(layout.deepspeed or deepspeed_config.built_in(layout.engine, layout.offload))
        self.config = deepspeed_config.resolve(
            path, int(layout.engine[-1]), context.recipe, self.weights, context.stats
        )
        self._let_deepspeed_check(path)
        self.notes += deepspeed_config.set_aside(path, int(layout.engine[-1]))
        self.trainable = self.lazy_model.trainable
        self._fill()
        self.optimizer = self._make_optimizer()
        self.engine, self.zero, *_ = self.deepspeed.initialize(
            model=context.objective, optimizer=self.optimizer, config=self.config
        )
        self.module = self.engine
        self.engine.data_parallel_group.set_timeout(self.timeout)
        anchor_if_needed(context)  # after DeepSpeed's own hooks, which gather a layer

    def _let_deepspeed_check(self, path: Path) -> None:
        config = _Watched(self.config)
        try:
            self.deepspeed.DeepSpeedConfig(config)
        except (ValueError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses {path}: {' '.join(str(error).split())[:400]}") from error
        self.notes += [f"{path}: {key} has no effect: DeepSpeed does not read it" for key in sorted(config.unread)]

    def _fill(self) -> None:
        parameters, working = self.lazy_model.model.parameters(), hardware.DTYPES[self.weights]
        self.lazy_model.fill(parameters, self.world.device, self.context.dtype, self._read, trained=working)

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        own = read_own_part(self.lazy_model, name, self.world)
        return gather_parts(own, self.lazy_model.shapes[name], dtype, self.world)

    def _unrounded(self, name: str, shard: TensorShard) -> torch.Tensor:
        return read_elements(self.lazy_model, name, shard.start, shard.stop)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        optim = self.context.recipe.optim
        groups = parameter_groups(self.context.groups, self.trainable)
        offloaded = self.config["zero_optimization"].get("offload_optimizer", {}).get("device") in ("cpu", "nvme")
        # Beside a GPU, DeepSpeed's own Adam overlaps its work with the copies. On CPU ranks it is not worth its build.
        own = offloaded and optim.name == "adamw" and self.world.device.type == "cuda" and cpu_adam(optim, groups)
        return own or build_optimizer(optim, groups)

    def start(self, checkpoint: Checkpoint | None, dummy_batch: MicroBatch) -> None:
        super().start(checkpoint, dummy_batch)
        if self.weights != "fp32":  # DeepSpeed has made its masters from the rounded weights
            for shard in self.trained_shards(saving=False):
                if shard.key.startswith(WEIGHTS):
                    shard.values.copy_(self._unrounded(shard.key.removeprefix(WEIGHTS), shard))

    def accumulate(self, batch: MicroBatch, counts: Counts | None, loss_scale: float, *, last: bool) -> None:
        self.zero.loss_scale = loss_scale
        loss = self.engine(batch, counts, loss_scale * self.dims.data_ranks)
        self.engine.backward(loss * self.dims.data_ranks, scale_wrt_gas=False)  # it takes the mean over the ranks

    def update(
        self, lr: float, loss_scale: float, norm_limit: torch.Tensor | None = None, layers: LayerNorms | None = None
    ) -> float:
        @contextmanager
        def around_a_step(masters: list[torch.Tensor]) -> Iterator[None]:
            is_spike = norm_limit is not None and float(self.zero._global_grad_norm) > norm_limit.item()
            with (
                layers.measuring(part for flat in masters for part in self._parts_of(flat))
                if layers
                else nullcontext(),
                gradients_hidden(masters if is_spike else []),
            ):
                yield

        set_lr(self.optimizer, lr)
        with around_each_step([self.optimizer, getattr(self.zero, "backup_optimizer", None)], around_a_step):
            self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.nan

    def _parts_of(self, flat: Any) -> Iterator[MasterPart]:
        """The trained tensors in one of DeepSpeed's flat partitions of master weights."""
        for name, parameter in self.trainable.items():
            if (place := self._place_of(parameter)) and place[0] is flat:
                yield MasterPart(name, flat[place[1]], flat.grad[place[1]])  # type: ignore[index]

    def _place_of(self, parameter: Any) -> tuple[torch.Tensor, slice] | None:
        """The flat partition that holds this rank's part of a parameter's master weights, and where in it."""
        if (fragment := parameter._hp_mapping) is None:
            return None
        place = fragment.hp_fragment_address
        flat = self.zero.single_partition_of_fp32_groups[fragment.param_group_index]
        return flat, slice(place.start, place.start + place.numel)

    def keys_of(self, name: str) -> Iterator[tuple[str, str | None]]:
        """A parameter's keys in a checkpoint, each with DeepSpeed's name for that state."""
        yield WEIGHTS + name, None
        if any("exp_avg" in state for state in self.optimizer.state.values()):  # not with SGD, nor before any update
            for moment in ("exp_avg", "exp_avg_sq"):
                yield optimizer_key(moment, name), moment

    def trained_shards(self, *, saving: bool) -> Iterator[TensorShard]:
        for name, parameter in self.trainable.items():
            if found := self._place_of(parameter):
                masters, place = found
                shape = tuple(self.lazy_model.shapes[name])
                start = parameter._hp_mapping.lp_fragment_address.start  # type: ignore[attr-defined]
                # Not through the fragment's own view of the moments, which only the first group of parameters gets.
                for key, state in self.keys_of(name):
                    flat = self.optimizer.state[masters][state] if state else masters
                    yield TensorShard(key, shape, start, flat.detach()[place])

    def close(self) -> None:
        self.engine.destroy()

    def describe(self) -> dict[str, str]:
        kind = type(self.optimizer).__name__
        return super().describe() | {
            "deepspeed": f"{self.deepspeed.__version__}, {self.weights} working weights, {kind}"
        }
