"""Environments as TRL defines them: `reset` begins an episode, and the other public methods are tools."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from groupwise.chat.tools import Tool
from groupwise.config.episode import EpisodeConfig
from groupwise.config.functions import Function
from groupwise.errors import InputError
from groupwise.runtime.usercode import load_function, user_traceback

_SETTING = "episode.environment"


def load_factories(settings: EpisodeConfig) -> dict[str, Callable[[], Any]]:
    return {
        name: load_function(environment.name, environment.function, _SETTING)
        for name, environment in settings.environments.items()
    }


def class_of(factory: Callable[[], Any]) -> type:
    """A factory that is no class is called once to see what it makes."""
    try:
        kind = factory if isinstance(factory, type) else type(factory())
    except Exception:
        raise InputError(f"{_SETTING}: making one failed:\n{user_traceback()}") from None
    if not callable(getattr(kind, "reset", None)):
        raise InputError(f"{_SETTING}: {kind.__name__} has no method reset")
    return kind


@functools.cache
def tools_of(kind: type) -> dict[str, Tool]:
    """An environment's methods as tools, for schemas and argument checks only: they have no real instance."""
    tools = {}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") and name not in ("reset", "get_reward"):
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            method = function if is_static else types.MethodType(function, kind)
            tools[name] = Tool(Function.model_construct(name=f"{kind.__name__}:{name}", function=method))
    return tools
