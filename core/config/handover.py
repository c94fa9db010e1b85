"""Carries a submitted config's secrets from the service to the job's trainer, so that no file holds them."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from groupwise.config.secrets import stored

VARIABLE = "GROUPWISE_JOB_SECRETS"


def _removed(whole: Any, saved: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(whole, dict | list):
        for slot in whole if isinstance(whole, dict) else range(len(whole)):
            yield from _removed(whole[slot], saved[slot], (*place, slot))
    elif whole != saved:
        yield place, saved, whole


def split_secrets(tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The config to save, and the environment in which `restore_secrets` makes it whole."""
    saved = stored(tree)
    removed = list(_removed(tree, saved))
    # In base64, since Ray expands `$NAME` in a job's variables.
    return saved, {VARIABLE: base64.b64encode(json.dumps(removed).encode()).decode()} if removed else {}


def restore_secrets(tree: dict[str, Any]) -> None:
    """Takes the variable out of the environment, so that no child inherits it."""
    for (*parents, slot), saved, value in json.loads(base64.b64decode(os.environ.pop(VARIABLE, "")) or "[]"):
        node: Any = tree
        with contextlib.suppress(LookupError, TypeError):  # a placeholder that is left is refused later
            for parent in parents:
                node = node[parent]
            if node[slot] == saved:
                node[slot] = value
