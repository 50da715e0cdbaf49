"""What the data has to know about the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distrain.errors import UserError

DEFAULT_MAX_LENGTH = 2048  # for running text
_UNLIMITED = 2**31 - 1
_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(tokens: int) -> int:
    """The rows of a new model's embedding, for a tokenizer of that size."""
    return math.ceil(tokens / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE


class LengthLimit(NamedTuple):
    """The most tokens that an example may have, with the words for it in a message."""

    tokens: int
    name: str
    fix: str

    def refusal(self, place: str, length: str) -> UserError:
        return UserError(
            f"{place}: the example has {length} tokens, more than {self.name}. {self.fix}, "
            "or set data.overlong to truncate or drop."
        )


@dataclass(frozen=True)
class ModelLimits:
    """The model's tokenizer, vocabulary size and context length, and what the run that made it noted."""

    tokenizer_source: str | None  # the folder or hub name that has the tokenizer when `model.tokenizer` is null
    vocab_size: int | None  # the embedding's rows; None when they follow the tokenizer
    max_positions: int | None  # None: unlimited
    growable: bool  # whether the embedding grows to take in added tokens
    tokenizer_file: str | None = None  # a checkpoint's tokenizer, in place of training a new one
    model_type: str | None = None  # of the result's config, which AutoTokenizer goes by
    notes: Mapping[str, Any] = field(default_factory=dict)  # the distrain.json of the run that this one starts from
    is_same_run: bool = False  # whether those notes are this run's own: at a resume, and when it is evaluated
    processor_source: str | None = None  # the folder that has the image processor; None if the model takes no images
    image_token_id: int | None = None  # the id that the model replaces with an image's features
    trust_remote_code: bool = False

    def row_length(self, asked: int | None) -> int:
        """The tokens in a window of running text."""
        if asked is None:
            return min(DEFAULT_MAX_LENGTH, self.max_positions or DEFAULT_MAX_LENGTH)
        if self.max_positions is not None and asked > self.max_positions:
            raise UserError(
                f"data.max_length is {asked}, but the model has {self.max_positions} positions. "
                f"Set data.max_length={self.max_positions} or less."
            )
        return asked

    def example_limit(self, asked: int | None) -> LengthLimit:
        if asked is not None:
            return LengthLimit(self.row_length(asked), f"data.max_length={asked}", "Raise data.max_length")
        positions = min(self.max_positions or _UNLIMITED, _UNLIMITED)
        return LengthLimit(positions, f"the model's {positions:,} positions", "Use a model with more positions")

    def prompt_limit(self, asked: int | None) -> LengthLimit:
        """A prompt must leave room for an answer."""
        limit = self.example_limit(asked)
        if limit.tokens != self.max_positions:
            return limit
        return LengthLimit(limit.tokens - 1, f"the model's {limit.tokens:,} positions less one", "Shorten the prompts")

    def vocabulary(self, tokenizer: Any) -> int | None:
        """The number of ids that the model will know."""
        if tokenizer is None:
            return self.vocab_size
        if self.vocab_size is None:
            return padded_vocabulary(len(tokenizer))
        return max(self.vocab_size, len(tokenizer)) if self.growable else self.vocab_size


def past_the_vocabulary(place: str, token_id: int, vocabulary: int) -> UserError:
    return UserError(
        f"{place}: token id {token_id} is past the model's vocabulary of {vocabulary}. "
        "Use the tokenizer that belongs to this model, or give the model a larger vocab_size."
    )
