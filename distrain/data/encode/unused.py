"""Judges the fields that no part of a row took: metadata is only listed, and text for the model is refused."""

import re
from typing import Any

from distrain.data.encode.findings import DOUBT, UNUSED
from distrain.data.encode.values import Values, from_json_text
from distrain.data.read import suspect_fields
from distrain.data.read.fields import fold, is_blank

_NOT_LETTERS = re.compile(r"\\[nrt]|[\W_]")
_IN_A_FORMAT = "Put it in the prompt with a data.prompt_format that has {NAME}"


def account_for_fields(values: Values, *, is_learned: bool = True) -> None:
    """Records each field's role. A prompt to generate from (`is_learned=False`) needs no answer."""
    values.note_roles()
    numbers = [values.theirs[name] for name in values.names.numbers if name in values.theirs]
    for name, value in values.record.items():
        if name in values.taken or name in numbers or is_blank(value):
            continue
        if values.shape != "text" or fold(name) not in ("label", "labels"):  # a document's label is its class
            values.findings.check(name, value)
        values.findings.add(UNUSED, name)
        if values.shape != "ids" and isinstance(value, str | list | dict):
            _check_text(values, name, value, is_learned)


def _check_text(values: Values, name: str, value: Any, is_learned: bool) -> None:
    names, findings = values.names, values.findings
    if fold(name) in names.columns:  # the user put another field in its place
        return
    if suspect_fields.may_be_refused(fold(name)):
        fix = _place_for(values, suspect_fields.last_word(fold(name)), is_learned)
        if fix and not _is_in_the_row(value, values):
            if values.is_formatted and not names.ignores(name):  # the user chose what the prompt holds
                findings.warn(f"have the field {name!r}, which data.prompt_format leaves out. Add or ignore it")
            else:
                findings.refuse(name, f"holds text that the row would lack. {fix.replace('NAME', name)}")
    elif is_learned and values.shape in ("completion", "instruction") and suspect_fields.is_prose(value):
        is_chosen = values.has_messages or names.maps_texts or values.is_formatted or names.takes_pairs
        if not (is_chosen or suspect_fields.REMARK_FIELD.fullmatch(fold(name)) or _is_in_the_row(value, values)):
            fix = f"{_IN_A_FORMAT.replace('NAME', name)}, or add {name!r} to the source's ignore"
            findings.add(DOUBT, name, f"hold a paragraph in the field {name!r}, which the row would lack. {fix}")


def _place_for(values: Values, name: str, is_learned: bool) -> str | None:
    """Where a field of this name belongs, if the model may need it."""
    if values.shape == "text":
        is_answer = is_learned and suspect_fields.ANSWER_FIELD.fullmatch(name)
        return 'Set the source\'s columns to {"prompt": "text", "completion": "NAME"}' if is_answer else None
    if name in ("tools", "functions", "history"):
        return "It needs a chat template: store the row as messages"
    if suspect_fields.CONTEXT_FIELD.fullmatch(name):
        return "Put it in a message" if values.has_messages else _IN_A_FORMAT
    if suspect_fields.QUESTION_FIELD.fullmatch(name) and not values.has_messages:
        return _IN_A_FORMAT
    if not is_learned or values.names.takes_pairs:
        return None
    if values.has_messages:
        return "Put it in the assistant's message" if suspect_fields.REASONING_FIELD.fullmatch(name) else None
    is_explanation = suspect_fields.EXPLANATION_FIELD.fullmatch(name) and not values.names.maps_texts
    if is_explanation or suspect_fields.REASONING_FIELD.fullmatch(name):
        return 'Learn it as reasoning with the columns {"reasoning_content": "NAME"}'
    return None


def _is_in_the_row(value: Any, values: Values) -> bool:
    """Whether all text in `value` is a copy of what the row has, or is built around that, as a filled-in format is."""
    texts = [text for text in suspect_fields.strings_in(from_json_text(value)) if suspect_fields.is_content(text)]
    if not texts:
        return True
    used = [
        text for name in values.taken for text in suspect_fields.strings_in(values.record.get(name)) if text.strip()
    ]
    if isinstance(value, str) and all(text.strip() in value for text in used) and len(used) > 1:
        return True
    whole = "\n".join(used)
    missing = [text for text in texts if text.strip() not in whole]
    letters = _NOT_LETTERS.sub("", whole) if missing else ""
    return all(_NOT_LETTERS.sub("", text) in letters for text in missing)
