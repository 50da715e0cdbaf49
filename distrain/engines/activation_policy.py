"""Turns activation checkpointing, tiles and offload on or off before each micro-batch, by its largest row."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from distrain.data.micro_batch import MicroBatch, document_lengths
from distrain.engines.layout import Layout
from distrain.kernels.activation_checkpointing import Checkpointing, checkpoint_layers
from distrain.kernels.tiling import tile_modules
from distrain.objectives.base import Objective
from distrain.runtime.world import World


class ActivationPolicy:
    """One model's. Each rank decides alone, since only expert parallelism communicates within a layer."""

    def __init__(
        self, objective: Objective, layout: Layout, tileable: Collection[str], evaluation_tile: int | None, world: World
    ) -> None:
        """Create it before the engine. `evaluation_tile` is for passes without gradients, if any pass has tiles."""
        self.objective, self.layout, self.evaluation_tile, self.world = objective, layout, evaluation_tile, world
        self.model_forward, model = objective.language_model.model_forward, objective.language_model.model
        recomputes = layout.recompute or any(rows.recompute for rows in layout.long_rows)
        self.checkpointing = checkpoint_layers(model) if recomputes else Checkpointing()
        self.tiled = tile_modules(model, tileable, None) if evaluation_tile else []
        self._in_use: Layout | None = None

    def attach(self) -> None:
        self._use(self.layout)
        if self.layout.long_rows or self.evaluation_tile != self.layout.tile_tokens:
            self.objective.register_forward_pre_hook(self._before_forward)

    def _before_forward(self, _: Objective, args: tuple[Any, ...]) -> None:
        """The choice holds until the next forward pass, and so for this one's backward."""
        if callable(args[0]):  # from `Engine.run`
            self._use(replace(self.layout, tile_tokens=self.evaluation_tile))
        else:
            self._use(self.layout.for_row(self._largest_row(args[0])))

    def _largest_row(self, batch: MicroBatch) -> int:
        if self.model_forward.packed:
            size = max(map(len, batch.host_rows))
        else:
            size = max(len(lengths) * max(lengths) for lengths in map(document_lengths, batch.host_rows))
        if self.layout.expert_parallel and self.layout.long_rows:
            return int(self.world.exchange([size]).max())
        return size

    def _use(self, keys: Layout) -> None:
        if keys == self._in_use:
            return
        self._in_use = keys
        self.checkpointing.recompute, self.checkpointing.offloads = keys.recompute, keys.offload_activations
        for module in self.tiled:
            vars(module)["tile_tokens"] = keys.tile_tokens
        self.model_forward.pause_working_weights(not keys.suits_working_weights)
        self.model_forward.pause_compilation(keys.compile != self.layout.compile)
