"""Names a rank that is steadily slower than the others at equal work.

Every rank takes equally long over a step, since they wait for each other. So each times only what has no collective in
it: the layers and the loss of the step's first forward pass, and its work on the host.
"""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from distrain.data.micro_batch import MicroBatch
from distrain.engines.base import Engine
from distrain.modules.layers import decoder_layers

log = logging.getLogger(__name__)

_STEPS = 16  # between comparisons
_STEADY = 0.9  # the share of those in which a rank must be slow
_SLOWER = 1.2
_NOISE_SECONDS = 0.01
_SHARE_OF_A_STEP = 0.2  # that a rank may spend on the host beyond the others
_LISTED_RANKS = 8


def slowness(samples_RS4: np.ndarray) -> dict[int, str]:
    """For each slow rank, how it is slow.

    A rank's sample of a step has its seconds in forward, the work done in them, its seconds of reading less those that
    it waited on the host, and the step's seconds.
    """
    ranks, found = len(samples_RS4), {}
    for rank in range(ranks):
        others = np.delete(samples_RS4, rank, 0) if ranks < _STEPS else samples_RS4  # among many, one changes little
        (forward, work, host, step), usual = samples_RS4[rank].T, np.median(others, 0).T
        # Both the time and the time for its work, since neither alone is fair to a rank with more or less to do.
        ratios = forward / np.maximum(usual[0] * np.maximum(1, work / np.maximum(usual[1], 1)), 1e-9)
        late = host - usual[2]
        if np.mean((ratios > _SLOWER) & (forward - usual[0] > _NOISE_SECONDS)) >= _STEADY:
            found[rank] = f"its forward pass takes {np.median(ratios):.1f} times as long, at equal work"
        elif np.mean(late > np.maximum(_SHARE_OF_A_STEP * step, _NOISE_SECONDS)) >= _STEADY:
            found[rank] = f"it spends {np.median(late):.2f} s more of each step on reading data, callbacks or logging"
    return found


class SlowRankWatch:
    """Times a rank's own work in each step, and compares the ranks now and then. A lone rank does nothing."""

    def __init__(self, engine: Engine) -> None:
        self.world, self._engine, self._stats = engine.world, engine, engine.context.stats
        self._layers_wait = engine.dims.expert > 1 or engine.dims.context > 1  # they then have collectives in them
        self._spans: list[tuple[Any, Any]] = []
        self._began: Any = None
        self._is_timing, self._work, self._reading = False, 0.0, 0.0
        self._samples: list[list[float]] = []
        self._named: set[int] = set()
        self._has_started, self._last = False, (0.0, 0.0)

    def _start(self) -> None:
        """At the first step. The hooks lie inside the engine's own, which gather and free a layer's weights."""
        self._has_started, self._last = True, (time.perf_counter(), self.world.waits.seconds)
        for layer in decoder_layers(self._engine.lazy_model.model).values():
            layer.register_forward_pre_hook(self._layer_begins)
            layer.register_forward_hook(self._layer_ends, prepend=True)
        self._engine.objective.register_forward_hook(self._loss_ends, prepend=True)

    def _now(self) -> Any:
        if self.world.device.type != "cuda":
            return time.perf_counter()
        event = torch.Event(self.world.device, enable_timing=True)
        event.record()
        return event

    def _layer_begins(self, *_: Any) -> None:
        if self._is_timing:
            self._began = None if self._layers_wait else self._now()

    def _layer_ends(self, *_: Any) -> None:
        if self._is_timing:
            self._close_span()

    def _loss_ends(self, *_: Any) -> None:
        self._layer_ends()
        self._is_timing = False  # backward may run the layers again

    def _close_span(self) -> None:
        began, self._began = self._began, self._now()
        if began is not None:
            self._spans.append((began, self._began))

    def time_forward_of(self, batch: MicroBatch) -> None:
        if self.world.size > 1:
            if not self._has_started:
                self._start()
            lengths = () if self._layers_wait else batch.document_lengths
            self._work = self._stats.flops(sum(lengths), len(batch.target_N), sum(each**2 for each in lengths))
            self._is_timing, self._spans, self._began = True, [], None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps host work that the other ranks wait for on their devices, where their waits are not timed."""
        began = time.perf_counter()
        yield
        self._reading += time.perf_counter() - began

    def end_step(self) -> None:
        """A collective. The step's host sync has passed, so the GPU has reached every event."""
        if self.world.size == 1:
            return
        forward = sum(b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in self._spans)
        (began, waited), self._last = self._last, (time.perf_counter(), self.world.waits.seconds)
        self._samples.append([forward, self._work, self._reading - (self._last[1] - waited), self._last[0] - began])
        self._reading = 0.0
        if len(self._samples) == _STEPS:
            self._compare()

    def _compare(self) -> None:
        hosts, samples = zip(
            *self.world.gather((socket.gethostname(), self._samples), self.world.host_group), strict=True
        )
        self._samples = []
        found = slowness(np.array(samples)) if self.world.rank == 0 else {}
        for rank in sorted(found.keys() - self._named)[:_LISTED_RANKS]:
            log.warning(
                "Rank %d on %s is slower than the others: %s. They all wait for it.", rank, hosts[rank], found[rank]
            )
            self._named.add(rank)
