"""Keeps a config's secrets out of all that is written or shown. The fields' marks say where they may be."""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from groupwise.config.child_environment import is_secret_variable, token_variables
from groupwise.config.marks import Key, Mark, walk
from groupwise.config.schema import Config
from groupwise.config.secret_values import PLACEHOLDER, Hide, in_address, in_arguments
from groupwise.errors import InputError
from groupwise.masking import HIDDEN, SHORTEST_SECRET, in_urls, masked, remember

_ADDRESSES = Mark.PATH | Mark.MODEL | Mark.DATA
_FREE_FORM = Mark.SECRETS | Mark.NAMED_SECRETS


def _hidden(tree: Any, hide: Hide, key: Key = ()) -> Any:
    def setting(value: Any, marks: Mark, _: Key) -> Any:
        if marks & _FREE_FORM:
            return in_arguments(value, (), hide, by_look=Mark.SECRETS in marks)
        return in_address(value, hide) if marks & _ADDRESSES and isinstance(value, str) else value

    return walk(Config, tree, setting, key)


def _placeholder(text: str, is_certain: bool) -> str:
    if PLACEHOLDER.fullmatch(text):
        return text
    checksum = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"<hidden-{'secret' if is_certain else checksum}>"


def stored(tree: Any, key: Key = ()) -> Any:
    """A config's plain values, or the part at `key`, as they may be saved.

    Every secret gets the same placeholder, so that another key is no change. A value that may be an ordinary
    setting gets one with its checksum, so that a change still shows.
    """
    return _hidden(tree, _placeholder, key)


def starred(text: str) -> str:
    """With the placeholders of `stored` as a person is shown them."""
    return PLACEHOLDER.sub(HIDDEN, text)


def _with_stars(value: Any, *, for_every_text: bool = False) -> Any:
    if isinstance(value, dict):
        return {name: _with_stars(item, for_every_text=for_every_text) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_stars(item, for_every_text=for_every_text) for item in value]
    return (HIDDEN if for_every_text else starred(value)) if isinstance(value, str) else value


def shown(tree: Any) -> Any:
    """A config's plain values for a page or a tracker, which get no text of a free-form mapping at all."""

    def setting(value: Any, marks: Mark, _: Key) -> Any:
        return _with_stars(value, for_every_text=isinstance(value, dict) and bool(marks & _FREE_FORM))

    return walk(Config, stored(tree), setting)


def quoted(value: Any, names: Key = ()) -> Any:
    """A value that a message is to quote, which is in no valid config yet."""
    return _with_stars(in_arguments(value, names, _placeholder))


def secrets_of(tree: Any) -> list[str]:
    """The texts to mask in messages, the longest first."""
    found: set[str] = set()

    def note(text: str, is_certain: bool) -> str:
        if is_certain:  # the last part of "Bearer abc" or of "user:abc" may be quoted alone
            credential = re.sub(r"(?i)^(bearer|basic|token) ", "", text)
            found.update((text, unquote(text), credential, unquote(text.partition(":")[2])))
        elif re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])\S{8,}|\S*[a-zA-Z]{20}\S*", text):
            found.add(text)
        return _placeholder(text, is_certain)

    public = repr(_hidden(tree, note))  # such as a model's name that is also an argument
    secrets = (text for text in found if len(text) >= SHORTEST_SECRET and text not in public)
    return sorted(secrets, key=len, reverse=True)


def guard_secrets(config: Config) -> None:
    """Has this process mask the config's secrets. Raises `InputError` for a saved config that has lost some."""

    def refuse_placeholder(value: Any, marks: Mark, key: Key) -> None:
        if marks & (_ADDRESSES | _FREE_FORM) and PLACEHOLDER.search(str(value)):
            raise InputError(
                f"{'.'.join(key)} has a placeholder, since a run saves its config without secrets; use the config "
                "that the run was started with, or give the value as an override"
            )

    tree = config.model_dump()
    walk(Config, tree, refuse_placeholder)
    tokens = [os.environ.get(name, "").strip() for name in token_variables(config.rewards, config.teacher)]
    passed = [os.environ.get(name, "").strip() for name in config.episode.pass_env if is_secret_variable(name)]
    keys = (text for text in tokens + passed if len(text) >= SHORTEST_SECRET and not os.path.exists(text))
    remember([*secrets_of(tree), *keys])


def redacted(text: str) -> str:
    """Without any URL's user and query."""
    return in_urls(text, lambda *_: HIDDEN)


def scrubbed(text: str, secrets: Iterable[str] = ()) -> str:
    """A message without URLs' users and queries, this process's secrets, and the given ones."""
    return redacted(masked(masked(text), secrets))
