"""Answers prompts with a saved model, in the prompt format that it was trained on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
import transformers

from distrain.checkpoint.store import saved_recipe
from distrain.commands.saved_runs import open_result
from distrain.data.encode.tokenizer import load_tokenizer
from distrain.data.images.processing import ImageProcessing
from distrain.data.prompt_rows import Prompt, PromptEncoder
from distrain.errors import UserError
from distrain.models import loading
from distrain.models.lazy_model import LazyModel
from distrain.models.source import ModelSource
from distrain.models.spec import ModelSpec, is_native
from distrain.models.stats import ModelStats
from distrain.planner.peak_memory import Machine
from distrain.planner.sampling import beside_weights
from distrain.recipe import DataConfig, Recipe
from distrain.results.export import round_as_exported
from distrain.results.result_form import stop_tokens
from distrain.rollouts.check import Decoding, choose_decoding
from distrain.rollouts.decoder import Decoder
from distrain.rollouts.media import with_images
from distrain.rollouts.prompting import check_prompts, requests_for, require_generation, samples_of
from distrain.rollouts.requests import Completion, Request, Sampling
from distrain.rollouts.sample import Sample
from distrain.runtime import hardware
from distrain.runtime.world import World

log = logging.getLogger(__name__)


def generate(
    run: str | PathLike[str],
    prompts: Any,
    max_new_tokens: int = 256,
    n: int = 1,
    temperature: float = 0,
    top_p: float | None = None,
    seed: int = 0,
    world: World | None = None,
) -> list[Sample]:
    """`n` samples for each prompt, which is text, messages or a row. The ranks of `world` share them."""
    model = SavedModel(fspath(run), world=world)
    return model.generate(model.encoder.encode_all(prompts, model.data), max_new_tokens, n, temperature, top_p, seed)


class SavedModel:
    """A run, a checkpoint or a model folder. Its weights are loaded only once the prompts have proved good."""

    def __init__(
        self, path: str, *, base: str | None = None, system: str | None = None, world: World | None = None
    ) -> None:
        transformers.logging.set_verbosity_error()
        self.source, self.spec = open_result(path, base)
        self.world = world or World(hardware.default_device())
        self.tokenizer, self.positions = _tokenizer(self.spec), self.spec.limits().max_positions
        style = self.source.notes.get("prompt_style") or {"kind": "chat" if self.tokenizer.chat_template else "plain"}
        self.images = ImageProcessing.of(self.spec.limits(), self.tokenizer)
        self.encoder = PromptEncoder(self.tokenizer, style, system, images=self.images)
        self._recipe = saved_recipe(Path(path))

    @property
    def data(self) -> DataConfig | None:
        """That of the model's run."""
        return DataConfig(**self._recipe["data"]) if self._recipe else None

    def generate(
        self, prompts: Sequence[Prompt], max_new_tokens: int, n: int, temperature: float, top_p: float | None, seed: int
    ) -> list[Sample]:
        if not isinstance(seed, Integral):
            raise UserError(f"seed must be a whole number, not {seed!r}.")
        sampling = Sampling(temperature, top_p, obeys_generation_config=True)
        requests = requests_for(prompts, max_new_tokens, n, key=[int(seed)])
        require_generation(self.spec.model_class)
        check_prompts(prompts, self.spec.limits(), self.tokenizer)
        lazy_model = loading.reopen(self.source, self.spec, with_vision=any(prompt.images for prompt in prompts))
        requests = with_images(requests, prompts, lazy_model.model, self.images)
        keys = self._generation_keys(lazy_model)
        return samples_of(
            prompts, self._sample(lazy_model, keys, requests, sampling), self.tokenizer, stop_tokens(keys)
        )

    def _generation_keys(self, lazy_model: LazyModel) -> dict[str, Any]:
        with suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(self.source.folder).to_dict()
        return lazy_model.model.generation_config.to_dict()

    @torch.no_grad()
    def _sample(
        self, lazy_model: LazyModel, keys: dict[str, Any], requests: list[Request], sampling: Sampling
    ) -> list[list[Completion]]:
        world, device = self.world, self.world.device
        precision = hardware.choose_precision("auto", device) if device.type == "cuda" else "fp32"
        machine = Machine(device.type, 1, 1, hardware.total_memory(device, world.local_size), precision)
        has_several = sum(len(request.samples) for request in requests) > 1
        decoding = choose_decoding(lazy_model.model_class, lazy_model.config, device) if has_several else Decoding()
        for note in decoding.notes:
            log.info(note)
        memory = beside_weights(ModelStats(lazy_model), decoding.cache, machine)
        decoder = Decoder(world, decoding, memory, self.positions, keys, self.tokenizer)
        drafts, dtype = decoder.own_drafts(requests), hardware.DTYPES[precision]
        model = load_weights(lazy_model, self.source, device, dtype)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), hardware.reusing_freed_memory(device):
            decoder.finish(
                decoder.view(model, dtype, {}, drafts) if is_native(type(model)) else model, drafts, sampling
            )
        return decoder.completions(requests, drafts)


def load_weights(lazy_model: LazyModel, source: ModelSource, device: torch.device, dtype: torch.dtype) -> Any:
    """The model for inference, rounded as an export in `dtype` would be."""
    round_as_exported(lazy_model, source, dtype)
    model = lazy_model.model.requires_grad_(False).eval()
    lazy_model.fill_buffers(device)
    lazy_model.fill(model.parameters(), device, dtype)
    return model


def _tokenizer(spec: ModelSpec) -> Any:
    limits = spec.limits()
    recipe = Recipe.model_construct(model=spec.recipe, data=DataConfig.model_construct(train=()))
    tokenizer = load_tokenizer(recipe, limits)
    if tokenizer is None:
        raise UserError(
            f"{limits.tokenizer_source} has no tokenizer: it was trained on ready-made ids. Save one into that folder."
        )
    return tokenizer
