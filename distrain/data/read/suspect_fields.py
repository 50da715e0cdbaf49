"""Fields that may not go unused. A name only raises the question; the value answers it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_BAD = (*_FALSE, "bad", "rejected", "incorrect", "wrong", "undesirable")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_LISTED_NUMBERS = re.compile(r"\[\s*([-\d.\[{]|true|false).*|[-\d.]+([ ,]+[-\d.]+)+", re.DOTALL)
_IDENTIFIER = re.compile(r"[!-~]*\w[_/:.#-]+\w[!-~]*|[0-9a-f]{12,}|[a-z]{2,3}", re.ASCII)
_POINTER = re.compile(r"([a-z]+_)+\d+|[0-9a-f-]{32,}|[a-z]+://\S+|none|null|nan|n/a", re.IGNORECASE)
_SETTINGS = (*_TRUE, *_FALSE, "on", "off", "none", "null", "n/a", "auto", "low", "medium", "high")
_PROSE_WORDS = 30

PAIRS = (
    "belongs to a preference pair, and this run learns one answer to a row. "
    "Set objective.name to dpo, ipo, simpo or orpo, or save only the good answers"
)
MEDIA_CAUSE = (
    "holds images, audio or video that the row would lack. Audio and video cannot be learned, and images go with a "
    'prompt or chat, in one field that columns may name: {"images": "NAME"}. Correct that'
)
_LABEL = "may mark a bad answer. Keep only the rows to learn"
_VERDICT = "marks a bad answer. Keep only the rows to learn"
_EXCLUDED = "marks something as bad or not to be learned. Remove what it marks"
_MASK = "looks like a mask or weight for the loss, in a form that is not read. Remove what should not be learned"
_WEIGHT = (
    "looks like a mask or weight for the loss, under a name that is not read. A row's weight is its loss_weight, "
    "to which the source's columns can map a field, and data.fields names the numbers for a loss function of your "
    "own. Use one of those"
)


def _spelled(value: Any) -> str:
    """A single value in lower case, as a CSV cell would hold it; empty for a list or object."""
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""


def _is_true(value: Any) -> bool:
    return _spelled(value) in _TRUE


def _is_false(value: Any) -> bool:
    return _spelled(value) in _FALSE


def holds_media(value: Any) -> bool:
    """For a field with the name of one: a flag is only metadata."""
    return _spelled(value[:16] if isinstance(value, str) else value) not in (*_TRUE, *_FALSE)


def _is_numeric(value: Any) -> bool:
    """A flag, a number, or a list or object of other things than text."""
    if text := _spelled(value):
        return text in (*_TRUE, *_FALSE) or bool(_NUMBER.fullmatch(text) or _LISTED_NUMBERS.fullmatch(text))
    return not (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _is_a_weight(value: Any) -> bool:
    return _is_numeric(value) and not _is_true(value)


def _is_a_bad_label(value: Any) -> bool:
    """Any other text, or a whole number above 1, is a class."""
    text = _spelled(value)
    return text in _BAD or (bool(_NUMBER.fullmatch(text)) and float(text) < 1)


class SuspectField(NamedTuple):
    """Why a record cannot be learned without a field, and for which of its values."""

    names: str  # a regular expression
    cause: str
    applies: Callable[[Any], bool]


_ANSWER = r"(response|answer|output|completion|text|messages?|conversations?)"
_SWITCH = r"(should|do|use|used|compute|calc|calculate|include|included|keep|apply|enable|count|allow|can|to)(_\w+)?"
# The first whose names match decides.
_SUSPECT_FIELDS = (
    SuspectField(
        rf"({_ANSWER}_)?(chosen|rejected)(_{_ANSWER})?|(non_)?preferred_output",
        PAIRS,
        lambda value: not _NUMBER.fullmatch(_spelled(value)),
    ),
    SuspectField(r"label|kto_tag", _LABEL, _is_a_bad_label),
    # These may also hold a class, or the letter of the right choice.
    SuspectField(r"\w+_label", _VERDICT, lambda value: _spelled(value) in ("false", "no")),
    SuspectField(r"(is_)?(correct(ness)?|valid|desirable|good|preferred|accepted|passed)", _VERDICT, _is_false),
    SuspectField(
        r"(is_)?(bad|wrong|incorrect|undesirable)|ignored?|skip|excluded?(_from_\w+)?"
        r"|(no|skip|ignore|exclude|disable|mask)_(loss|train(ing)?)",
        _EXCLUDED,
        _is_true,
    ),
    SuspectField(r"(\w+_)?masked(_\w+)?", _MASK, lambda value: _is_numeric(value) and not _is_false(value)),
    SuspectField(r"mask", _MASK, _is_numeric),  # true means "learn" to some trainers, and "leave out" to others
    SuspectField(
        r"(\w+_)?train(ing)?_(details?|on_\w+)|roles_to_train|loss_scale", _MASK, lambda value: not _is_true(value)
    ),
    SuspectField(r"((sample|example|row|token|loss)_?)?weights?|rewards?|advantages?", _WEIGHT, _is_a_weight),
    SuspectField(
        r"loss(_\w+)?|labels|train(ing|able)?|learn|(?!special_tokens_)(\w+_)?masks?(_\w+)?", _MASK, _is_a_weight
    ),
    SuspectField(
        rf"({_SWITCH}|is|in|for|has|with)_(loss|train(ing|able)?|learn(ed)?)|(is_)?supervised?|is_target",
        _EXCLUDED,
        _is_false,
    ),
    SuspectField(
        r"(image|img|audio|video)s?(_(url|path|file|bytes|base64)s?)?|pixel_values\w*|input_features",
        MEDIA_CAUSE,
        holds_media,
    ),
)

# These depend on the rest of the record, so its reader refuses them.
PACKED_ROW = re.compile(r"seq_lengths|cu_seqlens|position_ids")
ANSWER_POSITIONS = re.compile(  # beside input_ids that have no labels
    r"\w+_labels|(label|target)_ids|targets"
    r"|(\w+_)?(prompt|context|response|answer|completion)_(len(gth)?|start|end|ids|tokens)(_\w+)?"
)
ANSWER_TO_CHAT = re.compile(r"completion|output|response|(\w+_)?answer|solution|ideal|target|ground_truth")
SAID_IN_MESSAGE = re.compile(r"refusal|(tool|function)_?(call|use)s?|channel|tool_plan")  # unless it is rendered
# These are refused if they hold text that the row lacks.
CONTEXT_FIELD = re.compile(
    r"((retrieved|input|source|reference|supporting)_)?(contexts?|passages?|documents?|docs|articles?|paragraphs?)"
    r"(_text)?|background|evidence|excerpt|choices|options|attachments?|(chat_)?history|system|preamble|tools|functions"
)
QUESTION_FIELD = re.compile(r"input|instructions?|question|query|table|schema|(source|input)_text")
REASONING_FIELD = re.compile(
    r"reasoning(_content|_trace)?|think(ing)?|thoughts?|(\w+_)?cot|chain_of_thought|tool_calls"
)
EXPLANATION_FIELD = re.compile(r"rationale|explanation")  # of the answer; beside a chat or a pair, a judge's
ANSWER_FIELD = re.compile(r"completion|output|response|answer")
# Long text under these names is about the row, and no part of it.
REMARK_FIELD = re.compile(
    r"(\w+_)?(notes?|comments?|meta(data)?|licen[cs]e|citation|source|seed|feedback|critique|review|judge?ment)(_\w+)?"
    r"|(raw|orig|original|old)[-_].+|(\w+_)?(generations?|responses?|answers?|solutions?|outputs?|tests?)"
)
_DEPEND_ON_THE_RECORD = (
    *(PACKED_ROW, ANSWER_POSITIONS, ANSWER_TO_CHAT, SAID_IN_MESSAGE),
    *(CONTEXT_FIELD, QUESTION_FIELD, REASONING_FIELD, EXPLANATION_FIELD),
)


@lru_cache(maxsize=1024)
def suspect_field_named(name: str) -> SuspectField | None:
    """`name` is in lower case. That of a message's field is such as `messages.weight`."""
    return next((field for field in _SUSPECT_FIELDS if re.fullmatch(field.names, last_word(name))), None)


@lru_cache(maxsize=1024)
def last_word(name: str) -> str:
    """A field's own name without its holder's, with underscores between its words."""
    return re.sub(r"[- ]", "_", name.rpartition(".")[2])


@lru_cache(maxsize=1024)
def may_be_refused(name: str) -> bool:
    return bool(suspect_field_named(name)) or any(
        pattern.fullmatch(last_word(name)) for pattern in _DEPEND_ON_THE_RECORD
    )


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def is_setting(text: str) -> bool:
    return text.strip().lower() in _SETTINGS


def is_content(text: str) -> bool:
    """Whether a text could be meant for the model: it is no number, flag, code, file name or address."""
    text = text.strip()
    if len(text) > 200:
        return True
    return bool(text) and not (is_setting(text) or _NUMBER.fullmatch(text) or _IDENTIFIER.fullmatch(text))


def is_input(text: str) -> bool:
    """Whether an instruction's context is for the model, as even a number or a formula is. An id or address is not."""
    return bool(text.strip()) and not _POINTER.fullmatch(text.strip())


def is_prose(value: Any) -> bool:
    """Whether a value is as long as a paragraph. A script without spaces has about two characters to a word."""
    if not isinstance(value, str) or len(value) < 2 * _PROSE_WORDS or value.startswith(("{", "[")):
        return False
    return value.count(" ") >= _PROSE_WORDS or len(value.encode(errors="replace")) > 2 * len(value)
