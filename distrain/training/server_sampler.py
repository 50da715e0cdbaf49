"""The sampler of `rollout.server`: it hands the server each step's weights, and checks that the samples are theirs."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from distrain.checkpoint.identity import Identity
from distrain.data.row import IGNORE_INDEX, Row
from distrain.errors import RunError, UserError
from distrain.results.result_form import Form
from distrain.rollouts.requests import Completion, Request, Sampling
from distrain.rollouts.server.apis import Draw, connect
from distrain.rollouts.server.client import Client
from distrain.rollouts.server.connection import Connection, ServerError
from distrain.rollouts.server.weights import Published, WeightsFolder
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.seeds import derive
from distrain.training.live_generation import LiveGenerator
from distrain.training.train_module import TrainModule

_CHECKED_SAMPLES = 8  # of a step, before its update; at least one for each rank
_NO_IMAGES = "rollout.server takes only prompts of text, and some have images. Set it to null."
_SEEDS = 2**31


class ServerSampler:
    """A `Sampler`. All ranks call it alike, and rank 0 alone has the client."""

    def __init__(
        self, module: TrainModule, generator: LiveGenerator, identity: Identity, steps_done: Callable[[], int]
    ) -> None:
        self._module, self._generator, self._steps_done = module, generator, steps_done
        self._world, recipe = module.world, generator.job.recipe
        self._settings, self._timeout_minutes = recipe.rollout, recipe.layout.timeout_minutes
        parent = Path(self._settings.weights_dir or recipe.output_dir).expanduser().resolve()
        path = RunFolder(parent).server_weights(identity.run_id)
        self._folder = WeightsFolder(path, module.engine, generator.metadata, identity)
        self._published: Published | None = None
        self._published_step: int | None = None
        self._checked_step: int | None = None
        self._client: Client | None = None
        self._is_closed = False
        self.description = self._world.on_rank0(self._connect)

    def _connect(self) -> str:
        """Returns a line for the start-up summary."""
        job, settings = self._generator.job, self._settings
        if job.corpus.images:
            raise UserError(_NO_IMAGES)
        try:
            api = connect(Connection(settings.server or "", self._timeout_minutes))
        except ServerError as error:
            raise UserError(str(error)) from None
        if api.positions and api.positions < job.corpus.longest_sequence:
            raise UserError(
                f"rollout.server takes {api.positions:,} tokens, and the longest prompt with rollout.max_new_tokens "
                f"has {job.corpus.longest_sequence:,}. Start it with a longer context, or lower that key."
            )
        self._client = Client(api, settings.concurrency, job.lazy_model.architecture.vocabulary)
        self._client.unload_leftovers(self._folder.prefix)
        self._folder.clear()
        form, reason = self._folder.form, self._folder.reason
        sent = {
            Form.ADAPTER: "each step's adapter",
            Form.ADAPTER_WITH_BASE: f"the base once, as {reason}, and each step's adapter",
            Form.MODEL: f"each step's merged weights, as {reason}" if reason else "each step's weights",
        }
        return f"{api.name} at {api.server.label} samples; it gets {sent[form]}, through {self._folder.path}"

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._is_closed:  # a `Trainer` may evaluate after its run has ended
            return self._generator.sampler(self._module.engine).sample(requests, sampling)
        if any(request.media for request in requests):
            raise UserError(_NO_IMAGES)
        step, draws = self._steps_done(), self._draws(requests, sampling)
        if self._published_step != step:
            self._publish(step)
        completions = self._world.on_rank0(lambda: self._own_client.complete(draws))
        if sampling.temperature and self._checked_step != step:
            self._check_samples([pair for pair in zip(draws, completions, strict=True) if pair[1].ids])
            self._checked_step = step
        in_order = iter(completions)
        return [list(itertools.islice(in_order, len(request.samples))) for request in requests]

    @property
    def _own_client(self) -> Client:
        assert self._client
        return self._client

    def _draws(self, requests: Sequence[Request], sampling: Sampling) -> list[Draw]:
        positions, stops = self._generator.positions or math.inf, self._generator.stop_tokens
        return [
            Draw(
                [int(token) for token in request.ids],
                int(min(request.max_new_tokens, positions - len(request.ids))),
                derive(request.key, number, request.position) % _SEEDS,
                sampling,
                stops,
            )
            for request in requests
            for number in request.samples
        ]

    def _publish(self, step: int) -> None:
        before, self._published = self._published, self._folder.publish(step)
        published = self._published

        def replace_the_last() -> None:
            try:
                self._own_client.load(published)
            except ServerError as error:  # at the first load, it is how the server was started
                raise (UserError(str(error)) if error.status and not before else error) from None
            if before:
                self._folder.remove(before)

        self._world.on_rank0(replace_the_last)
        self._published_step = step

    def _check_samples(self, samples: list[tuple[Draw, Completion]]) -> None:
        """Before the update, and also if every group ties, as those of a wrong model may: no gap is logged then."""
        temperature, bound = self._settings.temperature, self._settings.max_sampler_gap
        some = samples[:: max(1, len(samples) // max(_CHECKED_SAMPLES, self._world.size))]
        gap = self._gap(some, temperature)
        if self._checked_step is None and temperature != 1 and self._gap(some, 1.0) < gap / 2 - 1e-4:
            raise UserError(
                f"rollout.server gives log-probabilities at temperature 1, and rollout.temperature is {temperature:g}. "
                "Start vLLM with --logprobs-mode processed_logprobs, or SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB."
            )
        if gap > bound / 2:
            self.check_gap(gap if len(some) == len(samples) else self._gap(samples, temperature))

    def _gap(self, samples: list[tuple[Draw, Completion]], temperature: float) -> float:
        if not samples:
            return 0.0
        rows = [_row(draw.prompt, completion.ids) for draw, completion in samples]
        own = np.concatenate(self._module.logprobs(rows, temperature))
        return float(np.abs(own - np.concatenate([completion.logprobs for _, completion in samples])).mean())

    def check_gap(self, gap: float) -> None:
        if gap > self._settings.max_sampler_gap:
            raise RunError(
                f"sampler_gap is {gap:.3g}, above rollout.max_sampler_gap={self._settings.max_sampler_gap:g}: the "
                "server is not sampling from the model in training. Check that it was started on this run's base "
                "model, that no other run uses it, and its log for weights that it did not load. If it is quantized "
                "on purpose, raise that key. The same command goes on from the last step."
            )

    def close(self) -> None:
        """No collective, as a failing run calls it too."""
        self._is_closed = True
        if self._client:
            self._client.api.server.give_up_soon()
            with suppress(ServerError):
                self._client.unload()
            with suppress(OSError):
                self._folder.clear()


def _row(prompt: Sequence[int], ids: Sequence[int]) -> Row:
    return Row(np.array([*prompt, *ids]), np.array([*[IGNORE_INDEX] * len(prompt), *ids]))
