"""Generation from the model while it trains, for `log.samples` and callbacks. It changes nothing in the run."""

import functools
from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

from distrain.data.prompt_rows import Prompt, PromptEncoder
from distrain.engines.base import Engine
from distrain.errors import UserError
from distrain.results.metadata import ModelMetadata
from distrain.rollouts.generation import check_prompts, generate
from distrain.training.setup import Job


class LiveGenerator:
    """Answers prompts as `generate` would with an export of this step. The samples are read and checked at once."""

    def __init__(self, job: Job, metadata: ModelMetadata) -> None:
        self.job, self.metadata = job, metadata
        self.positions = job.spec.limits().max_positions
        self.samples = self._checked(self._read_samples()) if job.recipe.log.samples else []

    @functools.cached_property
    def _encoder(self) -> PromptEncoder:
        if self.job.corpus.tokenizer is None:
            raise UserError("log.samples and step.generate need a tokenizer. Set model.tokenizer.")
        return PromptEncoder(self.job.corpus.tokenizer, self.job.corpus.prompt_style)

    def _read_samples(self) -> list[Prompt]:
        samples = self.job.recipe.log.samples
        if file := self.job.recipe.log.samples_file:
            return self._encoder.read(file, self.job.recipe.data)
        return list(map(self._encoder.encode, [samples] if isinstance(samples, str) else samples))

    def _checked(self, prompts: list[Prompt]) -> list[Prompt]:
        check_prompts(self.job.lazy_model.model_class, [prompt.ids for prompt in prompts], self.positions)
        return prompts

    def answer(self, engine: Engine, prompts: Sequence[Any], new_tokens: int) -> list[str]:
        """All ranks call it alike, within `LanguageModel.as_stock`."""
        prompts = self._checked([each if isinstance(each, Prompt) else self._encoder.encode(each) for each in prompts])
        language_model, ids = engine.objective.language_model, [prompt.ids for prompt in prompts]
        language_model.model.generation_config = GenerationConfig.from_dict(self.metadata.generation_keys)
        model, tokenizer = language_model.model, self._encoder.tokenizer
        with language_model.autocast(engine.world.device):
            results = engine.run(lambda: generate(model, ids, new_tokens, self.positions, engine.world, tokenizer))
        return [tokenizer.decode(result.ids) for result in results]
