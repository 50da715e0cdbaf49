"""Generation from the model while it trains: for `log.samples`, callbacks, rollouts and the API."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.data.encode.images import NO_PROCESSOR, NO_TOWER
from distrain.data.prompt_rows import Prompt, PromptEncoder
from distrain.engines.base import Engine
from distrain.errors import UserError
from distrain.planner.sampling import beside_training
from distrain.results.metadata import ModelMetadata
from distrain.results.result_form import stop_tokens
from distrain.rollouts.check import Decoding, choose_decoding
from distrain.rollouts.decoder import Decoder
from distrain.rollouts.live_sampler import LiveSampler
from distrain.rollouts.media import with_images
from distrain.rollouts.prompting import check_prompts, requests_for, require_generation, samples_of
from distrain.rollouts.requests import Request, Sampling
from distrain.rollouts.sample import Sample
from distrain.runtime.world import World
from distrain.training.setup import Job


class LiveGenerator:
    """Answers prompts with the live weights, and changes nothing in the run. `log.samples` is read and checked at once.

    All ranks call its methods alike.
    """

    def __init__(self, job: Job, metadata: ModelMetadata) -> None:
        self.job, self.metadata = job, metadata
        self._limits = job.spec.limits()
        self.positions = self._limits.max_positions
        self._style = job.corpus.prompt_style
        self.samples = self._read_samples()
        self._decoding: Decoding | None = None

    @functools.cached_property
    def encoder(self) -> PromptEncoder:
        if self.job.corpus.tokenizer is None:
            raise UserError("log.samples and generate need a tokenizer. Set model.tokenizer.")
        corpus, refusal = self.job.corpus, NO_TOWER if self._limits.processor_source else NO_PROCESSOR
        return PromptEncoder(corpus.tokenizer, self._style, images=corpus.images, image_refusal=refusal)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        return stop_tokens(self.metadata.generation_keys)

    def use_style(self, style: dict[str, Any]) -> None:
        """From now on, prompts are put in this way."""
        if style != self._style:
            self._style = style
            vars(self).pop("encoder", None)
            self.samples = self._read_samples()

    def _read_samples(self) -> list[Prompt]:
        return self._checked(self.encoder.samples(self.job.recipe)) if self.job.recipe.log.samples else []

    def read(self, prompts: Any) -> list[Prompt]:
        """Text, messages or rows, as checked prompts."""
        return self._checked(self.encoder.encode_all(prompts, self.job.recipe.data))

    def _checked(self, prompts: list[Prompt]) -> list[Prompt]:
        require_generation(self.job.lazy_model.model_class)
        check_prompts(prompts, self._limits, self.encoder.tokenizer)
        return prompts

    def decoding(self, world: World) -> Decoding:
        """The first call checks the sampler. If that fails on one rank, all do without what failed."""
        if self._decoding is None and "sampler" in self.job.recipe.layout.kernels_turned_off:
            self._decoding = Decoding(reason="layout.kernels turns it off")
        elif self._decoding is None:
            lazy_model = self.job.lazy_model
            by_rank = world.gather(choose_decoding(lazy_model.model_class, lazy_model.config, world.device))
            self._decoding = next((each for each in by_rank if each.reason), by_rank[0])
        return self._decoding

    def sampler(self, engine: Engine, generation_keys: Mapping[str, Any] | None = None) -> LiveSampler:
        """`generation_keys` take the place of those in the model's generation_config.json."""
        job, decoding = self.job, self.decoding(engine.world)
        teacher = job.teacher.stats if job.teacher else None
        layout, optimizer = engine.context.layout, job.recipe.optim.name
        memory = beside_training(job.stats, decoding.cache, layout, job.machine, optimizer, teacher)
        keys = self.metadata.generation_keys | dict(generation_keys or {})
        return LiveSampler(engine, Decoder(engine.world, decoding, memory, self.positions, keys, job.corpus.tokenizer))

    def requests(self, prompts: Sequence[Prompt], max_new_tokens: int, n: int, key: Sequence[Any]) -> list[Request]:
        requests = requests_for(prompts, max_new_tokens, n, key)
        return with_images(requests, prompts, self.job.lazy_model.model, self.job.images)

    def generate(
        self, engine: Engine, prompts: Any, *, max_new_tokens: int, n: int, sampling: Sampling, key: Sequence[Any]
    ) -> list[Sample]:
        """`n` samples for each prompt. `key` is the seed, then whatever tells this call from others."""
        encoded = self.read(prompts)
        completions = self.sampler(engine).sample(self.requests(encoded, max_new_tokens, n, key), sampling)
        return samples_of(encoded, completions, self.encoder.tokenizer, self.stop_tokens)

    def answer(self, engine: Engine, prompts: Sequence[Any], new_tokens: int) -> list[str]:
        """What `distrain generate` would answer with an export of this step."""
        encoded = [each if isinstance(each, Prompt) else self.encoder.encode(each) for each in prompts]
        greedy = Sampling(obeys_generation_config=True)
        samples = self.generate(engine, encoded, max_new_tokens=new_tokens, n=1, sampling=greedy, key=[0])
        return [sample.text for sample in samples]
