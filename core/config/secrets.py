"""Keeps what may be a secret out of what is shown of a config.

Any value under a free-form key may be one, whatever its name, and so may a URL's user and query.
"""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"
FREE_FORM = ("args", "vllm_args", "chat_template_kwargs")

_URL_SECRET = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.%-]+=[^\s&'\"]+")
_SECRET_NAME = re.compile(
    r"passw|passphrase|secret|authoriz|credential|cookie|header|session|signature|bearer|(?<!answer_)keys?$|token$"
    r"|(?<![a-z])(pass|pwd?|pin|sig|salt|dsn|auth)$",
    re.IGNORECASE,
)
_SECRET_LOOK = re.compile(r"\d{7}|[\w+/=-]{20}|[a-zA-Z]\w{3,}\d|\d\w{3,}[a-zA-Z]")  # long, or letters mixed with digits
_PUBLIC_LOOK = re.compile(r"^\w+://[^/]*|^b?float\d+$")  # a URL's user is hidden in any case
_PUBLIC_NAMES = ("model", "name", "rubric", "pattern", "kv_cache_dtype")
_SHORTEST = 6  # a shorter value is too likely to be an ordinary word in a message


def redacted(tree: Any, *, free_form: bool = False) -> Any:
    if isinstance(tree, dict):
        return {key: redacted(value, free_form=free_form or key in FREE_FORM) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redacted(value, free_form=free_form) for value in tree]
    if free_form and tree is not None:
        return HIDDEN
    return _URL_SECRET.sub(HIDDEN, tree) if isinstance(tree, str) else tree


def shown_value(key: tuple[str, ...], value: Any) -> Any:
    """For comparing runs, where free-form values matter: one is shown unless its name or its look is a secret's."""
    start = next((at for at, name in enumerate(key) if name in FREE_FORM), None)
    if start is None or value is None or isinstance(value, bool):
        return redacted(value)
    if any(_SECRET_NAME.search(name) for name in key[start + 1 :]):
        return HIDDEN
    if key[-1] in _PUBLIC_NAMES:
        return redacted(value)
    looks_secret = not isinstance(value, float) and _SECRET_LOOK.search(_PUBLIC_LOOK.sub("", str(value)))
    return HIDDEN if looks_secret else redacted(value)


def _secrets(tree: Any, *, free_form: bool = False) -> Iterator[str]:
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _secrets(value, free_form=free_form or key in FREE_FORM)
    elif free_form and tree is not None:
        yield from (str(tree), *str(tree).split()[-1:])  # the last word of "Bearer abc" may be quoted alone


def scrubbed(text: str, config: Any) -> str:
    """A message without the config's secrets, which a reward's traceback may quote."""
    for secret in sorted(set(_secrets(config)), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _URL_SECRET.sub(HIDDEN, text)
