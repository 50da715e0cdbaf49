"""Fields that may not go unused, as other trainers change what is learned by them."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")

PAIRS = (
    "belongs to a preference pair, and this run learns one answer to a row. "
    "Set objective.name to dpo, ipo, simpo or orpo, or save only the good answers"
)
_LABEL = "may mark a bad answer. Keep only the rows to learn"
_VERDICT = "marks a bad answer. Keep only the rows to learn"
_EXCLUDED = "marks something as bad or not to be learned. Remove what it marks"
_MASK = "looks like a mask or weight for the loss, in a form that is not read. Remove what should not be learned"
_MEDIA = "holds images, audio or video, and only text can be learned. Remove such rows"


class Objection(NamedTuple):
    """Why a record cannot be learned without a field, and for which of its values."""

    names: str  # a regular expression
    cause: str
    applies: Callable[[str], bool] = lambda value: True  # gets it in lower case; a list or object as ""


# The first whose names match decides.
_OBJECTIONS = (
    Objection(r"(\w+_)?(chosen|rejected)(_\w+)?|(non_)?preferred_output", PAIRS),
    Objection(r"label|kto_tag", _LABEL, lambda value: value not in _TRUE),
    # These may also hold a class, or the letter of the right choice.
    Objection(r"\w+_label", _VERDICT, lambda value: value in ("false", "no")),
    Objection(r"(is_)?(correct(ness)?|valid|desirable|good|preferred|accepted|passed)", _VERDICT, _FALSE.__contains__),
    Objection(
        r"(is_)?(bad|wrong|incorrect|undesirable)|ignored?|skip|excluded?(_from_\w+)?"
        r"|(no|skip|ignore|exclude|disable|mask)_(loss|train(ing)?)",
        _EXCLUDED,
        _TRUE.__contains__,
    ),
    Objection(r"(\w+_)?masked(_\w+)?", _MASK, lambda value: value not in _FALSE),
    Objection(r"mask", _MASK),  # true means "learn" to some trainers, and "leave out" to others
    Objection(
        r"((sample|example|row|token|loss)_?)?weights?|loss(_\w+)?|rewards?|advantages?|labels|train(ing|able)?|learn"
        r"|(\w+_)?train(ing)?_(details?|on_\w+)|roles_to_train|(?!special_tokens_)(\w+_)?masks?(_\w+)?",
        _MASK,
        lambda value: value not in _TRUE,
    ),
    Objection(r"\w+_(loss|train(ing|able)?|learn(ed)?)|(is_)?supervised?|is_target", _EXCLUDED, _FALSE.__contains__),
    Objection(
        r"(image|img|audio|video)s?(_(url|path|file|bytes|base64)s?)?|pixel_values\w*|input_features",
        _MEDIA,
        lambda value: value not in (*_TRUE, *_FALSE),
    ),
)

# These depend on the rest of the record, so its reader refuses them.
PACKED_ROW = re.compile(r"seq_lengths|cu_seqlens|position_ids")
ANSWER_POSITIONS = re.compile(  # beside input_ids that have no labels
    r"\w+_labels|(label|target)_ids|targets"
    r"|(\w+_)?(prompt|context|response|answer|completion)_(len(gth)?|start|end|ids|tokens)(_\w+)?"
)
ANSWER_TO_CHAT = re.compile(r"completion|output|response|(\w+_)?answer|solution|ideal|target|ground_truth")
SAID_IN_MESSAGE = re.compile(r"refusal|(tool|function)_?(call|use)s?|channel")  # unless the template renders it


@lru_cache(maxsize=1024)
def objection_to(name: str) -> Objection | None:
    """`name` is in lower case. That of a message's field is such as `messages.weight`."""
    key = re.sub(r"[- ]", "_", name.rpartition(".")[2])
    return next((objection for objection in _OBJECTIONS if re.fullmatch(objection.names, key)), None)


def may_be_refused(name: str) -> bool:
    patterns = (PACKED_ROW, ANSWER_POSITIONS, ANSWER_TO_CHAT, SAID_IN_MESSAGE)
    return bool(objection_to(name)) or any(pattern.fullmatch(name) for pattern in patterns)
