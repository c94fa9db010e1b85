"""Keeps what may be a secret out of what is shown of a config.

Any value under a free-form key may be one, whatever its name, and so may a URL's user and query.
"""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"
FREE_FORM = ("args", "vllm_args", "chat_template_kwargs")

_URL_SECRET = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.%-]+=[^\s&'\"]+")
_SHORTEST = 6  # a shorter value is too likely to be an ordinary word in a message


def redacted(tree: Any, *, free_form: bool = False) -> Any:
    if isinstance(tree, dict):
        return {key: redacted(value, free_form=free_form or key in FREE_FORM) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redacted(value, free_form=free_form) for value in tree]
    if free_form and tree is not None:
        return HIDDEN
    return _URL_SECRET.sub(HIDDEN, tree) if isinstance(tree, str) else tree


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
