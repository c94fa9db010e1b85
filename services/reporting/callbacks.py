"""The user's callbacks, which the driver tells of each step, evaluation and checkpoint, and of the end."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, get_args

from groupwise.config.functions import Callback
from groupwise.config.section import suggest
from groupwise.errors import InputError, RunError
from groupwise.runtime.usercode import load_object, user_traceback

Hook = Literal["on_step", "on_evaluation", "on_checkpoint", "on_end"]
_HOOKS = list(get_args(Hook))


def _load(setting: Callback) -> Any:
    callback = load_object(setting.name, setting.function, "callbacks")
    if isinstance(callback, type):
        callback = load_object(setting.name, callback, "callbacks", factory_args={})
    hooks = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
    if not hooks:
        raise InputError(f"callbacks: {setting.label} has none of the methods {', '.join(_HOOKS)}")
    for name in hooks:
        if name not in _HOOKS:
            raise InputError(f"callbacks: {setting.label}.{name} would never be called; {suggest(name, _HOOKS)}")
        if inspect.iscoroutinefunction(method := getattr(callback, name)):
            raise InputError(f"callbacks: {setting.label}.{name} would never be awaited; write it without `async`")
        try:
            inspect.signature(method).bind(None)
        except TypeError:
            raise InputError(f"callbacks: {setting.label}.{name} should take one argument") from None
    return callback


class Callbacks:
    """Loads the user's callbacks and calls their hooks."""

    def __init__(self, settings: Sequence[Callback] = ()) -> None:
        """Raises `InputError` for one that could not be called."""
        self._loaded = [(setting.label, _load(setting)) for setting in settings]

    def call(self, hook: Hook, argument: Any) -> None:
        for label, callback in self._loaded:
            try:
                if hasattr(callback, hook):
                    getattr(callback, hook)(dict(argument) if isinstance(argument, dict) else argument)
            except Exception:
                raise RunError(f"callbacks: {label}.{hook} failed:\n{user_traceback()}") from None
