"""Keeps keys and passwords out of logs, saved recipes and trackers."""

import re
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = r"[\w-]*(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(?:_[A-Z0-9_]*)?"
_VALUE = r"""(?:"[^"$]*"|'[^']*'|[^\s,;"'$][^\s,;]*)"""  # a $VARIABLE names a secret without giving it away
_PATTERNS = [
    re.compile(rf"(\b{_SECRET_NAME}=){_VALUE}"),
    re.compile(rf"(\b(?:api_key|(?:hf|hub|access|auth)_token|password|secret)=){_VALUE}"),
    re.compile(rf"(--(?:token|password|api-key)[= ]|\bwandb login (?:--\S+ )*){_VALUE}"),
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(r"([?&](?:token|key|sig|[\w-]*signature)=)[^\s&]+", re.IGNORECASE),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|wandb_v1_\w{20,})"),
]


def redact(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def redact_all(value: Any) -> Any:
    """`redact` on every string in a JSON value."""
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value
