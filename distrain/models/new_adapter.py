"""Adds the LoRA adapter that `model.lora` asks for, with the rows of any tokens that have to train beside it."""

from distrain.data import Corpus
from distrain.errors import UserError
from distrain.models import lora_targets
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec
from distrain.modules.vision import TRAINED_PARTS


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
    head = lazy_model.model.get_output_embeddings()
    if lazy_model.base and head is not None:
        name = lazy_model.name_of(head.weight)
        tokens |= set(lora_targets.unlearnable_stops(corpus.answer_stop_ids, stored, lambda: lazy_model.value(name)))
    token_ids = sorted(tokens) if lora.train_tokens else []
    saved = lazy_model.trained.names if lazy_model.trained else ()
    vision = TRAINED_PARTS[spec.recipe.train_vision]
    lazy_model.add_adapter(lora_targets.peft_settings(lazy_model.model, lora, token_ids, saved, vision))
    return sorted(tokens)
