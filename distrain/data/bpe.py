"""Trains a byte-level BPE on a bounded sample of the training data, once."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from distrain.data.cache import Cache, key_of
from distrain.data.encode.encoder import record_texts
from distrain.data.encode.tokenizer import added_tokens
from distrain.data.parts import Part, PartReader, parts_of
from distrain.data.read.records import RowError
from distrain.data.read.sources import FoundSource
from distrain.data.workers import tokenizer_threads, usable_cores
from distrain.errors import UserError
from distrain.recipe import Recipe

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 64_000_000
_SAMPLE_PARTS = 64  # of each source
_EOS = "<|endoftext|>"
# Qwen2's rule. Beside a qwen2 config, AutoTokenizer splits by it whatever the saved tokenizer says.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def trained_tokenizer(
    recipe: Recipe, vocab_size: int, sources: list[FoundSource], cache: Cache, file: str | None
) -> Any:
    from transformers import PreTrainedTokenizerFast

    eos = recipe.model.special_tokens.eos or _EOS
    if file:
        return PreTrainedTokenizerFast(tokenizer_file=file, eos_token=eos)
    size = vocab_size - len(added_tokens(recipe) - {eos})  # so that the whole has `vocab_size` tokens
    samples = [_sampled(source, recipe) for source in sources if not source.is_flat and source.files]
    # Weights are left out on purpose: changing one must not change the tokens.
    content = [[(cache.digests(part.paths), part.reading, limit) for part in parts] for parts, limit in samples]

    def train_into(folder: Path) -> None:
        with tokenizer_threads(recipe.data.workers or usable_cores()):
            _train(samples, size, eos, recipe.data.bad_rows == "drop").save(str(folder / "tokenizer.json"))

    folder = cache.made_once("tokenizers", key_of(size, eos, _WORDS, content), train_into)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token=eos)
    if len(tokenizer) < size:
        log.warning(f"The data has text for only {len(tokenizer):,} of the {vocab_size:,} tokens that were asked for")
    return tokenizer


def _sampled(source: FoundSource, recipe: Recipe) -> tuple[list[Part], int | None]:
    parts = parts_of(source, recipe.data)
    if source.spec.limit is not None:
        return parts[:_SAMPLE_PARTS], source.spec.limit
    return [parts[at] for at in np.unique(np.linspace(0, len(parts) - 1, _SAMPLE_PARTS).astype(int))], None


def _train(samples: list[tuple[list[Part], int | None]], size: int, eos: str, drops_bad_rows: bool) -> Tokenizer:
    budget = _SAMPLE_CHARACTERS // max(1, len(samples))
    texts = [text for parts, limit in samples for text in _texts(parts, limit, budget, drops_bad_rows)]
    if not any(texts):
        raise UserError(
            "data.train has no text to train a tokenizer on: it is empty, or holds only token ids. "
            "Point it at some text, or set model.tokenizer to the tokenizer that made the ids."
        )
    log.info(f"Training a tokenizer on {sum(map(len, texts)):,} characters")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[eos], initial_alphabet=alphabet, show_progress=False)
    # Merging takes quadratic time in a word's length, so text without spaces is cut up.
    tokenizer.train_from_iterator((text[at : at + 4096] for text in texts for at in range(0, len(text), 4096)), trainer)
    return tokenizer


def _texts(parts: list[Part], limit: int | None, budget: int, drops_bad_rows: bool) -> Iterator[str]:
    for done, part in enumerate(parts):
        floor = budget - budget // (len(parts) - done)  # what a short part leaves goes to the later ones
        reader = PartReader(part, limit)
        for _, file, record in reader:
            try:
                yield from record_texts(record, part.names)
            except RowError as error:
                if not drops_bad_rows:
                    raise file.error(record.number, str(error)) from None
            if (budget := budget - record.size) <= floor:
                break
        limit = None if limit is None else limit - reader.records
