"""Finds a recipe's sources and its tokenizer, and loads the tokenized rows of each source."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.data.bpe import trained_tokenizer
from distrain.data.cache import Cache, key_of
from distrain.data.encode.prompt_maker import with_style_of_prompts
from distrain.data.encode.prompts import with_inherited_style
from distrain.data.encode.tokenizer import (
    adapt_tokenizer,
    added_tokens,
    load_tokenizer,
    match_the_served_tokenizer,
    template_with_bos,
)
from distrain.data.fingerprints import source_fingerprints
from distrain.data.history import DataHistory
from distrain.data.images.processing import ImageProcessing
from distrain.data.limits import ModelLimits
from distrain.data.read.folders import FolderRules, listed
from distrain.data.read.sources import FoundSource, find_sources, rules_with_eval
from distrain.data.row import LOSS_WEIGHT
from distrain.data.row_encoder import number_fields
from distrain.data.source_rows import RowRules, SourceRows
from distrain.data.tokenizing import Tokenizing
from distrain.data.tool_prompts import offering
from distrain.errors import UserError
from distrain.recipe import DataConfig, Recipe, TrainedTokenizer
from distrain.runtime.files import read_json

log = logging.getLogger(__name__)


class SourceSetup:
    """The sources, tokenizer and cache of a recipe. The checks that need no tokenizing come first."""

    def __init__(self, recipe: Recipe, limits: ModelLimits, roles: list[str]) -> None:
        notes = limits.notes.get("data") or {}
        self.history = DataHistory.from_json(notes)
        self.earlier_style = (
            notes.get("earlier_prompt_style") if limits.is_same_run else limits.notes.get("prompt_style")
        )
        self.data = data = with_inherited_style(recipe.data, self.earlier_style)
        drops_bad_rows, takes_prompts = data.bad_rows == "drop", recipe.objective.takes_prompts
        window, limit = limits.row_length(data.max_length), limits.example_limit(data.max_length)
        self.max_positions = limits.max_positions
        self.cache = Cache(data.cache_dir)
        rules = FolderRules(recipe.output_dir, drops_bad_files=drops_bad_rows)
        found = {"eval": find_sources(data.eval or (), "eval", self.cache, rules)}
        if "train" in roles or isinstance(recipe.model.tokenizer, TrainedTokenizer):
            found["train"] = find_sources(data.train, "train", self.cache, rules_with_eval(rules, found["eval"]))
        if recipe.objective.takes_pairs:
            found = {role: [_as_pairs(source, recipe) for source in sources] for role, sources in found.items()}
        if takes_prompts:
            found = {role: [_as_prompts(source, recipe) for source in sources] for role, sources in found.items()}
        self.sources = [_with_numbers(source, recipe) for role in roles for source in found[role]]
        for source in self.sources:
            _report_files(source)
        self.tokenizer = _tokenizer(recipe, limits, found.get("train", []), self.cache)
        if takes_prompts:
            data = offering(recipe.rollout.tools, data) if recipe.rollout.tools else data
            self.data = data = _for_prompts(data, self.earlier_style, self.tokenizer)
            limit = limits.prompt_limit(data.max_length)
        self.given_template = getattr(self.tokenizer, "chat_template", None)
        if self.given_template:
            self.tokenizer.chat_template = template_with_bos(self.tokenizer, data.chat_template_kwargs)
        eos = self.tokenizer.eos_token_id if self.tokenizer is not None else _configured_eos(limits)
        vocabulary = limits.vocabulary(self.tokenizer)
        self.rules = RowRules(data.max_length, window, limit, data.overlong, data.pack, vocabulary, eos, drops_bad_rows)
        self.images = ImageProcessing.of(limits, self.tokenizer, data)
        self.tokenizing = Tokenizing(self.sources, data, self.tokenizer, self.cache, limit.tokens, self.images)

    def load(self, rank: int, ranks: int) -> tuple[list[SourceRows], dict[str, str]]:
        stored = self.tokenizing.run(rank, ranks)
        loaded = [SourceRows(*pair, self.rules, self.cache) for pair in zip(self.sources, stored, strict=True)]
        self.loaded = loaded
        self._settle_template(used=not self.data.train or any(source.styles["chat"] for source in loaded))
        files = source_fingerprints((found, rows.digests) for found, rows in zip(self.sources, loaded, strict=True))
        for rows in loaded:  # `ignore` may change at a resume, unless that changes the rows
            if checksum := rows.counts["changed by ignore"]:
                files[f"{rows.source.key}.ignore"] = str(checksum)
            if rows.image_files and self.images:
                files[f"{rows.source.key}.images"] = key_of(rows.image_files)
                files["image processor"] = self.images.fingerprint
        if any(source.has_pairs or source.has_prompts for source in self.sources):
            files["rows"] = "pairs" if self.sources[0].has_pairs else "prompts"
        return loaded, self.tokenizing.fingerprints | files

    def _settle_template(self, used: bool) -> None:
        if not self.given_template or self.given_template == self.tokenizer.chat_template:
            return
        if used:
            log.info(f"The tokenizer begins a text with {self.tokenizer.bos_token}, so the chat template now does too")
        else:
            self.tokenizer.chat_template = self.given_template


def _as_pairs(source: FoundSource, recipe: Recipe) -> FoundSource:
    objective = f"objective.name={recipe.objective.name}"
    if recipe.data.learn == "all":
        raise UserError(f"data.learn=all would learn the prompts, but {objective} compares only answers. Remove it.")
    for file in (file for file in source.files if file.format in ("text", "flat")):
        raise UserError(f"{file.path} is running text, but {objective} needs rows with chosen and rejected. Remove it.")
    return replace(source, has_pairs=True)


def _as_prompts(source: FoundSource, recipe: Recipe) -> FoundSource:
    objective = f"objective.name={recipe.objective.name}"
    if recipe.data.learn != "answers":
        raise UserError(f"data.learn={recipe.data.learn} cannot apply: {objective} learns its own samples. Remove it.")
    for file in (file for file in source.files if file.format == "flat"):
        raise UserError(f"{file.path} is running text, but {objective} needs rows with a prompt. Remove it.")
    return replace(source, has_prompts=True, has_rewards=bool(recipe.objective.rewards))


def _for_prompts(data: DataConfig, earlier_style: dict[str, Any] | None, tokenizer: Any) -> DataConfig:
    """A prompt is never truncated: without its end it would ask something else."""
    if tokenizer is None:
        raise UserError(
            "The model has no tokenizer, which sampling needs. Set model.tokenizer to a folder or hub name."
        )
    overlong = "drop" if data.overlong == "truncate" else data.overlong
    return with_style_of_prompts(data, earlier_style, tokenizer).model_copy(update={"overlong": overlong})


def _with_numbers(source: FoundSource, recipe: Recipe) -> FoundSource:
    numbers = number_fields(recipe, are_needed=source.role == "train" or recipe.objective.traits.reads_data_fields)
    required = [name for name in numbers.required if name != LOSS_WEIGHT]
    for file in (file for file in source.files if required and file.format in ("text", "flat")):
        raise UserError(
            f"{file.path} has no fields, but the loss needs {required[0]!r} on every row. Save it as rows with that."
        )
    return replace(source, numbers=numbers)


def _report_files(source: FoundSource) -> None:
    paths, labels = [file.path for file in source.files], [file.label for file in source.files]
    if labels not in ([], [str(Path(source.spec.path))], [source.spec.path]) and not source.is_in_the_cache:
        suffixes = ", ".join(f"{n:,} {suffix}" for suffix, n in Counter(path.suffix for path in paths).most_common())
        log.info(f"{source.title}: reading {listed(labels)} ({suffixes})")
    for note in source.notes:
        log.info(f"{source.title}: {note}")
    for warning in source.warnings:
        log.warning(f"{source.title}: {warning}")


def _tokenizer(recipe: Recipe, limits: ModelLimits, train: list[FoundSource], cache: Cache) -> Any:
    if isinstance(recipe.model.tokenizer, TrainedTokenizer):
        tokenizer = trained_tokenizer(recipe, recipe.model.tokenizer.vocab_size, train, cache, limits.tokenizer_file)
    else:
        tokenizer = load_tokenizer(recipe, limits)
    if tokenizer is not None:
        match_the_served_tokenizer(tokenizer, recipe, limits)
        adapt_tokenizer(tokenizer, recipe)
    elif added_tokens(recipe) or recipe.data.chat_template:
        raise UserError("The model has no tokenizer to give tokens or a chat template to. Set model.tokenizer.")
    return tokenizer


def _configured_eos(limits: ModelLimits) -> int | None:
    config = Path(limits.tokenizer_source or "") / "config.json"
    eos = read_json(config).get("eos_token_id") if limits.tokenizer_source and config.is_file() else None
    return eos[0] if isinstance(eos, list) and eos else eos if isinstance(eos, int) else None
