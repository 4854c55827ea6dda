"""Keeps passwords, keys and tokens out of all that qiln stores, sends or prints.

A secret is known by its name, as `api_key` is, by its place in a URL, or by its issuer's prefix.
"""

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<secret>"

_SHORTEST_SOUGHT = 6  # A shorter secret could occur in a message by chance.
# Names are matched by their last words, so `password_file` and `key_size` are ordinary.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization)$"
    r"|(^|_)(pass|pwd|auth|cookie|token)$"
    r"|(^|_)(api|app|access|account|auth|secret|private|license|licence|subscription)_?keys?$"
    r"|(^|_)(api|access|auth|bearer|refresh|session)_?tokens?$"
)
# `pad_token` and `goal_key` are ordinary too, so under these names the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|(^|_)sig|signature)s?$")
_ORDINARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|eos|bos|sos|unk|unknown|sep|cls|mask|start|end|stop|player|agent|opponent"
    r"|empty|blank|goal|wall)_token$"
)
_RANDOM_WORD = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{12}|-[0-9a-f]{12}\b"
)
# In each pattern, the group `secret` is replaced.
_SECRETS_IN_TEXT = (
    # A URL's password. A path's normalization leaves one of the two slashes.
    re.compile(r"""(?<=\w:/)/?[^\s/:@"']*:(?!\d+/)(?P<secret>(?:(?!://)[^\s"]){1,512})@"""),
    re.compile(r"(?<=\w://)(?P<secret>[\w-]{20,})@"),  # A token in place of a URL's user.
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w-])(?P<secret>(?:sk-|gh[pousr]_|hf_|xox[abp]-|AKIA)[\w-]{16,})"),
)
# `name=value`, as in a query or a connection string, and `"name": "value"`, as in JSON or a repr.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]*?(?:key|token|secret|pass(?:word|wd|phrase)?|pwd|auth|sig"""
    r"""|signature|authorization|cookie|credential)s?)(?:["']?\s*[:=]\s*(?P<quote>["'])|=)"""
    r"""(?P<secret>(?(quote)(?:(?!(?P=quote)).)+|[^\s&;,"']+))""",
    re.IGNORECASE,
)

_seen: set[str] = set()  # An environment's own error may quote a secret without its name.


def redact(value: Any, name: str = "") -> Any:
    """Returns the value of a flag or keyword `name`, with `<secret>` in place of each secret."""
    if isinstance(value, Mapping):
        # Everything within `credentials` or `auth` is secret, whatever its own name.
        outer = name if _SECRET_NAME.search(_snake_case(name)) else ""
        return {key: _redact_item(item, outer or str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact(item, name) for item in value)
    if not isinstance(value, str):
        return value
    if _is_secret(name, value):
        return _hide(value)
    for pattern in _SECRETS_IN_TEXT:
        value = pattern.sub(_without_secret, value)
    return _ASSIGNMENT.sub(
        lambda x: _without_secret(x) if _is_secret(x["name"], x["secret"]) else x[0], value
    )


def redact_message(text: str) -> str:
    """Also finds each secret that this process has been given, wherever it stands."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return str(redact(text))


def has_redaction(value: object) -> bool:
    """Whether a value that a run has stored lacks a secret."""
    return isinstance(value, str | dict | tuple) and REDACTED in str(value)


def _redact_item(value: Any, name: str) -> Any:
    """JSON may hold a password of digits as a number."""
    is_password = type(value) is int and _snake_case(name).endswith("password")
    return _hide(str(value)) if is_password else redact(value, name)


def _is_secret(name: str, value: str) -> bool:
    name = _snake_case(name)
    is_symbol = name.endswith("token") and len(value) < 4  # Such as a game's piece.
    if value in ("", "true", "false", "none", "auto") or is_symbol or _ORDINARY_TOKEN.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    return bool(_DOUBTFUL_NAME.search(name) and _RANDOM_WORD.search(value))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name).lower()


def _without_secret(match: re.Match[str]) -> str:
    start, end = (index - match.start() for index in match.span("secret"))
    return match[0][:start] + _hide(match["secret"]) + match[0][end:]


def _hide(secret: str) -> str:
    if len(secret) >= _SHORTEST_SOUGHT and REDACTED not in secret:
        _seen.add(secret)
    return REDACTED
