"""Keeps passwords, keys and tokens out of all that qiln stores, sends or prints.

A secret is known by its name, as `api_key` is, by its place in a URL, or by its issuer's prefix.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

REDACTED = "<secret>"

_SHORTEST_SOUGHT = 6  # A shorter secret could occur in a message by chance.
# These words make a secret wherever they stand in a name, as in `api_key_prod` or `password2`.
_CLEAR_WORD = (
    r"(pass(word|wd|phrase|code)s?|authorization"
    r"|(^|_)(api|app|access|account|auth|secret|private|license|licence|subscription)_?keys?"
    r"|(^|_)(api|access|auth|bearer|refresh|session)_?tokens?|(api|app|client)_?secret)(?![a-z])"
)
# These have other meanings, as in `secret_word`. Only a number or a deployment may follow them.
_LAST_WORD = (
    r"(secret|credentials?|(^|_)(pass|pwd?|auth|cookie|token))"
    r"(_?\d+|_(prod|production|dev|test|staging|live|old|new|backup))*$"
)
_SECRET_NAME = re.compile(f"{_CLEAR_WORD}|{_LAST_WORD}")
# `pad_token` and `goal_key` are ordinary too, so under these names the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|secret|(^|_)(sig|app_?id)|signature)s?(?![a-z])")
# Such a name says something about a secret, and does not hold it.
_ABOUT_A_SECRET = re.compile(
    r"_(file|filename|path|dir|env|var|name|size|length|type|mode|policy|prompt|required|error)s?$"
)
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
    # Digits and a slash are a port in a web address, whose path may well hold an @.
    re.compile(r"""\b(?!https?:|wss?:)\w+://[^\s/:@"']*:(?P<secret>\d+/[^\s"@]{0,512})@"""),
    # An address with no scheme, as in `ann:PASSWORD@tcp(db)/x` or `ann:PASSWORD@db:3306`.
    re.compile(
        r"""(?<![^\s"'=])[\w.-]+:(?!/)(?P<secret>[^\s"]{1,512})"""
        r"@(?:tcp\(|unix\(|[\w.-]+(?::\d|/))"
    ),
    re.compile(r"(?<=\w://)(?P<secret>[\w-]{20,})@"),  # A token in place of a URL's user.
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w-])(?P<secret>(?:sk-|gh[pousr]_|hf_|xox[abp]-|AKIA)[\w-]{16,})"),
)
_NAME = (
    r"(?P<name>(?=[\w-]*?(?:key|token|secret|pass|pw|auth|sig|cookie|credential|app.?id))[\w-]++)"
)
_QUOTED = r"""(?P<secret>(?(quote)(?:(?!(?P=quote)).)+|(?:{})))"""
# `name=value`, as in a query or a connection string, and `"name": "value"`, as in JSON or a repr.
_ASSIGNMENT = re.compile(
    rf"""(?<![\w-]){_NAME}(?:["']?\s*[:=]\s*(?P<quote>["'])| *= *)"""
    + _QUOTED.format(r"""\{[^}]*\}(?=;|$)|[^=&;,"'\n]+(?=;)|[^\s&;,"']+"""),
    re.IGNORECASE,
)
# In these forms only its place ties a value to a name: a pair, a header and a command's option.
_PAIR = re.compile(rf"""(?<=["']){_NAME}["'], ?(?P<quote>["']){_QUOTED.format("")}""", re.I)
_HEADER = re.compile(rf"""(?<![^\n"']){_NAME}: *(?P<secret>[^\s"'][^\r\n"']*)""", re.I)
_OPTION = re.compile(
    rf"""(?<![^\s"'])(?=-){_NAME} +(?!--)(?P<quote>["'])?""" + _QUOTED.format(r"""[^\s"']+"""),
    re.IGNORECASE,
)

_seen: set[str] = set()  # An environment's own error may quote a secret without its name.


def redact(value: Any, name: str = "") -> Any:
    """Returns the value of a flag or keyword `name`, with `<secret>` in place of each secret."""
    if isinstance(value, Mapping):
        return {
            key: _redact_item(item, _name_within(name, str(key))) for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(
            _hide(str(item)) if _follows_its_name(value, index) else redact(item, name)
            for index, item in enumerate(value)
        )
    if not isinstance(value, str):
        return value
    if _is_secret(name, value):
        return _hide(value)
    for pattern in (_HEADER, _OPTION):
        value = pattern.sub(_without_placed_secret, value)
    return redact_prose(value)


def redact_prose(text: str) -> str:
    """Leaves what looks like a header or an option, as "--api_key needs a value" does."""
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(_without_secret, text)
    text, start = _PAIR.sub(_without_placed_secret, text), 0
    # The search goes on within an ordinary value, for `key_server=https://a?token=b`.
    while match := _ASSIGNMENT.search(text, start):
        start, end = match.span("secret")
        if _is_secret(match["name"], match["secret"]):
            text = text[:start] + _hide(match["secret"]) + text[end:]
    return text


def redact_message(text: str) -> str:
    """Also finds each secret that this process has been given, wherever it stands."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return redact_prose(text)


def has_redaction(value: object) -> bool:
    """Whether a value that a run has stored lacks a secret."""
    return isinstance(value, str | dict | tuple) and REDACTED in str(value)


def _name_within(outer: str, key: str) -> str:
    """All within `credentials` is secret, and so is all within `tokens` that looks random."""
    outer, key = _snake_case(outer), _snake_case(key)
    if _ABOUT_A_SECRET.search(outer):
        return key
    is_doubtful = _DOUBTFUL_NAME.search(outer) and not _SECRET_NAME.search(key)
    return outer if is_doubtful or _SECRET_NAME.search(outer) else key


def _follows_its_name(items: Sequence[Any], index: int) -> bool:
    """Whether an item is the secret of a pair, or of an option in a list of arguments."""
    name, value = items[index - 1], items[index]
    if not (index and isinstance(name, str) and type(value) in (str, int)):
        return False
    is_named = re.fullmatch(r"[\w-]+", name) and (len(items) == 2 or name.startswith("-"))
    return bool(is_named) and _is_placed_secret(name, str(value))


def _is_placed_secret(name: str, value: str) -> bool:
    """`["pass", "bet"]` is a list of words, and `--no-auth` is a switch that takes no value."""
    if value.startswith("--") or re.match(r"-+(no|use|with|without|skip|ask)[-_]", name):
        return False
    is_plain_word = re.fullmatch(r"[a-z]+", name) and not re.search(_CLEAR_WORD, name)
    return _is_secret(name, value) and bool(not is_plain_word or _RANDOM_WORD.search(value))


def _redact_item(value: Any, name: str) -> Any:
    """JSON may hold a password of digits as a number."""
    is_password = type(value) is int and re.search(r"pass(word|code)\d*$", _snake_case(name))
    return _hide(str(value)) if is_password else redact(value, name)


def _is_secret(name: str, value: str) -> bool:
    name = _snake_case(name)
    is_symbol = name.endswith("token") and len(value) < 4  # Such as a game's piece.
    if value in ("", "true", "false", "none", "auto") or is_symbol or _ORDINARY_TOKEN.search(name):
        return False
    if _ABOUT_A_SECRET.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    return bool(_DOUBTFUL_NAME.search(name) and _RANDOM_WORD.search(value))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name).lower()


def _without_placed_secret(match: re.Match[str]) -> str:
    return _without_secret(match) if _is_placed_secret(*match.group("name", "secret")) else match[0]


def _without_secret(match: re.Match[str]) -> str:
    start, end = (index - match.start() for index in match.span("secret"))
    return match[0][:start] + _hide(match["secret"]) + match[0][end:]


def _hide(secret: str) -> str:
    if len(secret) >= _SHORTEST_SOUGHT and REDACTED not in secret:
        _seen.add(secret)
    return REDACTED
