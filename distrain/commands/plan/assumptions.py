"""Stand-ins for what a plan may have to do without: the data, and a device that can check a large model's kernels."""

import copy
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from distrain.data import Corpus
from distrain.data.assumed_rows import AssumedRows
from distrain.data.corpus import new_tokens_of
from distrain.data.encode.tokenizer import adapt_tokenizer, load_tokenizer
from distrain.data.limits import padded_vocabulary
from distrain.errors import UserError
from distrain.kernels.base import KernelConfig
from distrain.kernels.registry import GROUPED_QUERY_ATTENTION, ONEDNN, VARLEN_ATTENTION, select_kernels
from distrain.models.spec import may_have_mtp_layers, model_limits
from distrain.modules.distinct_layers import copy_with_distinct_layers
from distrain.planner.peak_memory import Machine
from distrain.recipe import Recipe, TrainedTokenizer
from distrain.runtime.world import World
from distrain.training.setup import Job, prepare
from distrain.training.setup.planning import kernel_trial

_LARGEST_CHECKED_WHOLE = 5e7  # parameters
_NARROW = 256  # no kernel depends on the width of the vocabulary or the MLP
_SHORT_SCAN = 16  # Mamba's portable scan pads each row to a whole chunk, and takes gigabytes for one of 256


def assumed_job(recipe: Recipe, machine: Machine, row_tokens: int | None = None) -> Job:
    """No data is read. Rows have `row_tokens` tokens on average, and some are as long as `data.max_length` allows.

    Without that key the longest is a window of running text, or an example of `row_tokens` if that is longer.
    """
    limits, tokenizer = model_limits(recipe.model, has_mtp=may_have_mtp_layers(recipe)), None
    bound = recipe.data.max_length or limits.max_positions
    if row_tokens and bound and row_tokens > bound:
        fix = "raise data.max_length" if recipe.data.max_length else "give the model more positions"
        raise UserError(f"--row-tokens is {row_tokens:,}, but rows are cut to {bound:,} tokens. Lower it, or {fix}.")
    longest = max(limits.row_length(recipe.data.max_length), row_tokens or 0)
    if not isinstance(recipe.model.tokenizer, TrainedTokenizer):
        if (tokenizer := load_tokenizer(recipe, limits)) is not None:
            adapt_tokenizer(tokenizer, recipe)
    elif limits.vocab_size is None:
        size = padded_vocabulary(recipe.model.tokenizer.vocab_size)
        recipe = changed(recipe, "model", config_overrides=recipe.model.config_overrides | {"vocab_size": size})
    documents = 2 if recipe.objective.takes_pairs else 1  # each is the prompt and one answer
    rows: Any = AssumedRows(documents * (row_tokens or longest), documents * longest)
    corpus = Corpus(tokenizer, longest, [], rows, [], [], {}, {}, {}, new_tokens=new_tokens_of(recipe))
    return prepare(recipe, World(torch.device("cpu")), machine=machine, with_weights=False, corpus=corpus)


def changed(recipe: Recipe, section: str, **keys: Any) -> Recipe:
    return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update=keys)})


def expected_kernels(job: Job) -> KernelConfig:
    """Those that pass their checks on this CPU, and the GPU's own, which are taken to pass.

    A large model is checked with one layer of each kind and a narrow vocabulary and MLP, which takes seconds.
    """
    cpu, trial = torch.device("cpu"), None
    if job.stats.all.count > _LARGEST_CHECKED_WHOLE:
        with suppress(UserError):  # the architecture ties these widths to others
            trial = kernel_trial(job, cpu, _narrowed(copy.deepcopy(job.lazy_model.config)))
            trial.model, _ = copy_with_distinct_layers(trial.model)
    kernels = select_kernels(trial or kernel_trial(job, cpu))
    if job.machine.device != "cpu":
        kernels = replace(
            kernels, enabled={each: value for each, value in kernels.enabled.items() if each is not ONEDNN}
        )
    if job.machine.device == "cuda" and job.machine.precision != "fp32" and kernels.packed:
        for kernel in (VARLEN_ATTENTION, GROUPED_QUERY_ATTENTION):
            if not kernel.is_among(job.recipe.layout.kernels_turned_off):
                kernels = kernels.with_kernel(kernel)
    return kernels


def _narrowed(config: PreTrainedConfig) -> PreTrainedConfig:
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            _narrowed(value)
        elif type(value) is int and re.search("vocab_size|intermediate_size", key):
            setattr(config, key, min(value, _NARROW))
        elif type(value) is int and key in ("chunk_size", "mamba_chunk_size"):
            setattr(config, key, min(value, _SHORT_SCAN))
        elif key == "pad_token_id" and value:
            setattr(config, key, 0)
    return config
