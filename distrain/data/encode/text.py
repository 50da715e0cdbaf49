"""Text to ids: at the start of a row, or as the continuation of other text."""

import itertools
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from distrain.data.read.plain_text import CONTEXT_CHARACTERS, PASSAGE_CHARACTERS, passages

# Where text has this mark (of code points that Unicode leaves to programs), no token spans it.
_CUT = "\ufdd0\ufdef"
_NEUTRAL_CONTEXTS = ("\n", "0", "a", "\u2603")
_LONGEST_AT_ONCE = 16 * PASSAGE_CHARACTERS


def as_plain_text(text: str, tokens: Iterable[str]) -> str:
    """`text` such that a `TextEncoder` spells these special tokens out, in ordinary ones."""
    for token in tokens:
        if len(token) > 1 and token in text:
            text = text.replace(token, token[0] + _CUT + token[1:])
    return text


def without_final(text: str, tokens: Collection[str]) -> str:
    """`text` without the stop tokens that it ends in."""
    while token := next((token for token in tokens if text.rstrip().endswith(token)), None):
        text = text.rstrip().removesuffix(token)
    return text


class TextEncoder:
    """Tokenizes pieces of text so that, joined, they have the ids that the model sees at inference."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:  # a tokenizer file may have either switched on
            self.backend.no_truncation()
            self.backend.no_padding()

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text: a BOS, as a rule, or nothing."""
        bare, whole = self._ids("a"), self.tokenizer.encode("a")
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start] if bare else [token for token in whole[:1] if token == self.tokenizer.bos_token_id]

    def opened(self, ids: list[int]) -> list[int]:
        """`ids` after the opening, unless the text spelled that out itself."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def encode(self, text: str, before: str = "") -> list[int]:
        """The ids of `text` where it follows `before`, whose own ids stay as they were. No special token is added."""
        if _CUT in text:
            pieces = text.split(_CUT)
            return [token for pair in zip(pieces, [before, *pieces], strict=False) for token in self.encode(*pair)]
        if len(text) <= _LONGEST_AT_ONCE:
            return self._continuation(text, before)
        blocks = (text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), PASSAGE_CHARACTERS))
        return [token for part in passages(blocks) for token in self._continuation(part.text, part.before or before)]

    def encode_in_turn(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text where it follows those before it."""
        is_simple = sum(map(len, texts)) <= _LONGEST_AT_ONCE and not any(_CUT in text for text in texts)
        if is_simple and not self._minds_context:
            return self._each(texts)
        ends = itertools.accumulate(texts, lambda before, text: (before + text)[-CONTEXT_CHARACTERS:], initial="")
        return list(map(self.encode, texts, ends))

    def joins_cleanly(self, before: str, text: str) -> bool:
        """Whether the ids of `before` stay the same when it is tokenized together with `text`."""
        return self._after(before[-CONTEXT_CHARACTERS:], text[:CONTEXT_CHARACTERS]) is not None

    def _continuation(self, text: str, before: str) -> list[int]:
        if before and self._minds_context:
            for context in (before[-CONTEXT_CHARACTERS:], *_NEUTRAL_CONTEXTS):
                if (ids := self._after(context, text)) is not None:
                    return ids
        return self._ids(text)

    def _after(self, context: str, text: str) -> list[int] | None:
        first, both = self._each([context, context + text])
        return both[len(first) :] if both[: len(first)] == first else None

    @cached_property
    def _minds_context(self) -> bool:
        """SentencePiece puts a space before a text that stands alone, and some special tokens swallow one."""
        swallows = any(token.lstrip or token.rstrip for token in self.tokenizer.added_tokens_decoder.values())
        return swallows or any(self._after("\n", text) != self._ids(text) for text in ("the", " the", "7"))

    def _ids(self, text: str) -> list[int]:
        return self._each([text])[0]

    def _each(self, texts: list[str]) -> list[list[int]]:
        if self.backend:  # the batch call is the one that skips the offsets
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
