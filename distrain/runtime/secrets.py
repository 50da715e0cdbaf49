"""Keeps keys and passwords out of logs, saved recipes and trackers.

There are three strengths. A path may hold `DATE_KEY=2024/`, which in a shell line would be taken for a secret.
In each pattern, group 1 is kept and the rest of the match is hidden.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

HIDDEN = "<hidden>"

_TOKEN_FORMATS = (
    r"hf_[A-Za-z0-9]{20,}|wandb_v1_\w{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?:glpat|nvapi|xox[abprs]|sk-(?:proj|ant|or))-[\w-]{16,}|sk-[A-Za-z0-9]{20,}|pypi-Ag[\w-]{20,}|dckr_pat_[\w-]+"
    r"|AIza[\w-]{30,}|eyJ[\w-]{10,}\.[\w.-]+"
)
_SECRET_WORD = r"token|secret|pass(?:word|wd|phrase)|(?:api|access|private|secret)[_-]?key"
_DOUBTFUL_WORD = r"key|pass|credentials?|(?<![a-z])(?:pat|pwd?|auth|creds?|cookie)"
_NAME_START = r"(?<![\w/-])[\w-]{0,60}?"
_NAME_END = r"(?:\d+|_(?!\w*(?:path|file|dir|sock)\b)\w{1,40})?"
_ANY_NAME = rf"{_NAME_START}(?:{_SECRET_WORD}|{_DOUBTFUL_WORD})"
# A $VARIABLE names a secret without giving it away, and a switch is none.
_MAY_BE_SECRET = rf"""(?!"?\$[\w{{(]|`|["']?{HIDDEN}|(?:[01]|true|false)(?![^\s;]))"""
_VALUE = rf"""{_MAY_BE_SECRET}(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|,(?!\w+=)|[^\s,;&|"'\\])+"""
_HEADER_VALUE = rf"""{_MAY_BE_SECRET}(?:"[^"]*"|'[^']*'|[^\s"']+)"""
_SAME_COMMAND = r"[^\n;&|]{0,300}?"
_TAKES_A_SECRET = r"(?:login|pass|auth|kinit|token|key|secret|cred|netrc|base64|sudo)"


def _compile(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


_IN_ADDRESSES = _compile(
    r"(://)(?!(?:[\w.-]+:)?\$[\w{(])[^/\s]+(?=@)",
    # An S3 secret may have slashes, and a port is no secret. A `Path` makes one slash of the scheme's two.
    r"(://?)[^/\s:@]+:(?!\d*/|\$[\w{(])[^\s@]+(?=@)",
    r"([?&][\w-]{0,40}(?:token|key|sig|signature|password|secret|credential)=)(?!\$)[^\s&\"']+",
    r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+",
    rf"()(?<![\w-])(?-i:{_TOKEN_FORMATS})",
)
_IN_TEXT = _IN_ADDRESSES + _compile(
    rf"({_NAME_START}(?<!eos_)(?<!bos_)(?<!pad_)(?:{_SECRET_WORD}|_pat)=){_VALUE}",
    rf"({_NAME_START}(?-i:_KEY|_PASS|_PWD|CREDENTIALS?)=)(?![\d-]+\b|\S*/){_VALUE}",  # unless it is a date or a folder
    rf"(--(?:token|password|api-key) +|\bwandb login (?:--host +\S+ +|--\S+ +)*+){_VALUE}",
    rf"(\bAuthorization[\"']?: *[\"']?(?:(?:Bearer|Basic|token) +)?+|(?-i:\bBearer) +){_HEADER_VALUE}",
)
_IN_SHELL = _IN_TEXT + _compile(
    r"()-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*",
    # echo X | docker login, and docker login <<< X
    rf"(\b(?:echo|printf) +(?:-\w+ +|[\"']?%s\S* +)*+){_MAY_BE_SECRET}(?:\"[^\"]*\"|'[^']*'|[^\n;&|>\"']){{1,200}}?"
    rf"(?= *[|>]{_SAME_COMMAND}{_TAKES_A_SECRET})",
    rf"({_TAKES_A_SECRET}{_SAME_COMMAND}<<< *+){_VALUE}",
    # ${TOKEN:-X}, TOKEN=X unless X is a file, and X-Api-Key: X
    rf"(\$\{{{_ANY_NAME}{_NAME_END}:?[-=])[^}}$]+",
    rf"({_ANY_NAME}{_NAME_END}(?:[\"']\])? ?= ?+)(?![\"']?~?/[\w./-]*\.\w+\b){_VALUE}",
    rf"({_ANY_NAME}\\?[\"']?:(?![-=?+]) *+){_HEADER_VALUE}",
    # setenv TOKEN X, --client-secret X, and secret_access_key X
    rf"((?:--|\b(?:set|setenv|config) +(?:-\S+ +)*\S{{0,80}}?){_ANY_NAME.removeprefix(_NAME_START)} +)(?!-){_VALUE}",
    rf"((?:--[\w-]{{0,40}}(?:{_SECRET_WORD}|{_DOUBTFUL_WORD})|(?<![\w/.-])password|\bvault login) +)(?![-|>]){_VALUE}",
    rf"((?<![\w/$-])(?-i:[a-z]\w{{0,40}}_(?:key|token|secret|password)) +)(?![-|>]){_VALUE}",
    # docker login -p X, login('X'), and curl -u user:X
    rf"(\b(?:login|sshpass|mysql\w*|mongo\w*|twine)\b{_SAME_COMMAND} -(?-i:[pt])[ =]?+|\blogin\(){_VALUE}",
    rf"(\b(?:redis-cli{_SAME_COMMAND} -a|(?:curl|lftp){_SAME_COMMAND} (?:-[a-z]*u|--(?:proxy-)?user))[ =]?+)"
    rf"(?![\"']?[\w.@-]+:\$){_VALUE}",
    # Whatever it is called, a long run of mixed letters and digits outside a path is most likely a key.
    r"((?:^|[\s=:\"']))(?=[a-z+/]{0,40}\d)(?=[\d+/]{0,40}[a-z])(?=[a-z\d+]{16})[a-z\d+/]{20,}={0,2}(?![\w./-])",
)


def _hide(patterns: list[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def redact_address(path_or_url: str) -> str:
    """Hides a URL's password or signature, and tokens of a known format. A path stays as it is."""
    return _hide(_IN_ADDRESSES, path_or_url)


def redact(text: str) -> str:
    """For messages and log lines: also hides what is plainly named as a secret."""
    return _hide(_IN_TEXT, text)


def without_credentials(url: str) -> str:
    """The same for a URL and for its redacted form, and whoever reads it."""
    return redact_address(url).replace(f"://{HIDDEN}@", "://")


def redact_quoted(text: str, url: str) -> str:
    """For a client's or a server's error, which may quote the secrets of `url` in any form."""
    hidden = re.fullmatch("(.+)".join(map(re.escape, redact_address(url).split(HIDDEN))), url, re.DOTALL)
    parts = {part for secret in (hidden.groups() if hidden else ()) for part in secret.split(":", 1)}
    for secret in sorted(parts | set(map(unquote, parts)), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", HIDDEN, text) if secret else text
    return redact(text)


def redact_shell(line: str) -> str:
    """For shell lines: hides whatever may be a secret. No list is complete, so these lines are never shared."""
    return _hide(_IN_SHELL, line)


def redact_all(value: Any, hide: Callable[[str], str] = redact) -> Any:
    """Applies `hide` to every string in a JSON value."""
    if isinstance(value, dict):
        return {key: redact_all(item, hide) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_all(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value


def could_be(redacted: str, text: str) -> bool:
    """Whether hiding parts of `text` can give `redacted`."""
    return re.fullmatch(".+".join(map(re.escape, redacted.split(HIDDEN))), text, re.DOTALL) is not None
