"""Adds the LoRA adapter that `model.lora` asks for, with the rows of any tokens that have to train beside it."""

from pathlib import Path
from typing import Any

from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec
from distrain.modules.vision import TRAINED_PARTS
from distrain.runtime.files import json_object_in


def attach_lora(lazy_model: LazyModel, spec: ModelSpec, corpus: Corpus, added_tokens: set[str]) -> list[int]:
    """Adds the recipe's adapters. Returns the tokens that they cannot teach, whose rows train by default."""
    lora = spec.recipe.lora
    if lora is None or spec.source is None or spec.adapter:
        return []
    stored = spec.architecture_at(spec.source).config
    tokens = set(range(stored.get_text_config().vocab_size, lazy_model.config.get_text_config().vocab_size))
    if corpus.tokenizer is not None:
        tokens |= set(corpus.tokenizer.convert_tokens_to_ids(list(spec.recipe.new_tokens)))
        added = corpus.tokenizer.convert_tokens_to_ids(list(added_tokens))
        if not lora.train_tokens and (tokens or max(added, default=0) >= lazy_model.architecture.vocabulary):
            raise UserError(
                "The recipe or its chat template adds tokens, and a plain adapter has no place for them. "
                "Remove them, or model.lora.train_tokens."
            )
    head, saved = lazy_model.model.get_output_embeddings(), lazy_model.trained.names if lazy_model.trained else ()
    if lazy_model.base and head is not None:
        name = lazy_model.name_of(head.weight)
        own = _own_stops(stored, spec.source.folder, has_token_rows=any("trainable_tokens" in each for each in saved))
        tokens |= set(lora_targets.unlearnable_stops(corpus.answer_stop_ids, own, lambda: lazy_model.value(name)))
    token_ids = sorted(tokens) if lora.train_tokens else []
    vision = TRAINED_PARTS[spec.recipe.train_vision]
    lazy_model.add_adapter(lora_targets.peft_settings(lazy_model.model, lora, token_ids, saved, vision))
    return sorted(tokens)


def _own_stops(config: Any, folder: str, *, has_token_rows: bool) -> list[Any]:
    """The tokens that the model was trained to end with. A checkpoint that trains one's row goes on training it.

    A vision-language model's text config is often that of the base model that it was made from.
    """
    stops = [getattr(config.get_text_config(), "eos_token_id", None)]
    if config.get_text_config() is not config and not has_token_rows:
        stops.append(json_object_in(Path(folder, "generation_config.json")).get("eos_token_id"))
    return [token for each in stops for token in (each if isinstance(each, list) else [each])]
