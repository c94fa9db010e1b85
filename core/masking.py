"""Takes secrets out of text. It imports nothing of groupwise, so that errors and logs can use it."""

import re
from collections.abc import Callable, Iterable
from typing import Any

HIDDEN = "***"
SHORTEST_SECRET = 6  # a shorter value is too likely to be an ordinary word in a message
URL = re.compile(r"(://[^\s'\"]+)")  # without its scheme
_USER = re.compile(r"^://([^/?]+|[^/:@]+:(?!\d+[/?])[^@]+)(?=@)")  # a password may have a slash
_PARAMETER = re.compile(r"(?<=[?&#])([\w.%-]+)=([^&]+)|(?<=[?&])([^=&?*/.]{8,})(?=&|$)")  # not a glob's `?`

_known: tuple[str, ...] = ()


def remember(secrets: Iterable[str]) -> None:
    """From now on, this process masks these values."""
    global _known
    _known = tuple(sorted({*_known, *secrets}, key=len, reverse=True))


def known() -> tuple[str, ...]:
    """The longest first, since one may contain another."""
    return _known


def masked(value: Any, secrets: Iterable[str] | None = None) -> Any:
    """Text, or rows of plain values, without the remembered secrets or the given ones."""
    secrets = _known if secrets is None else tuple(secrets)
    if not secrets:
        return value
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, HIDDEN)
    elif isinstance(value, dict):
        return {key: masked(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, bool}:  # tokens are many
        return [masked(item, secrets) for item in value]
    return value


def in_urls(text: str, change: Callable[[str, str | None], str]) -> str:
    """With `change(value, name)` for each value of a URL's query, and `change(user, None)` for its user."""

    def parameter(match: re.Match[str]) -> str:
        return f"{match[1]}={change(match[2], match[1])}" if match[1] else change(match[3], "key")

    def url(match: re.Match[str]) -> str:
        return _PARAMETER.sub(parameter, _USER.sub(lambda user: f"://{change(user[1], None)}", match[0]))

    return URL.sub(url, text)


def without_user(url: str) -> str:
    return URL.sub(lambda match: _USER.sub("://", match[0]).replace("://@", "://"), url)
