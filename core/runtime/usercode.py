"""Loading the user's functions, and describing their errors."""

import asyncio
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from groupwise.config.section import suggest
from groupwise.config.task import IN_MEMORY
from groupwise.errors import InputError, whole_characters
from groupwise.runtime.outages import Outage, current_outage


def user_traceback() -> str:
    """The exception being handled, without groupwise's and the import system's own frames."""
    error = traceback.TracebackException.from_exception(sys.exception() or Exception())
    ours = (str(Path(__file__).parents[1]) + os.sep, "<frozen", str(Path(asyncio.__file__).parent))
    error.stack[:] = [frame for frame in error.stack if not frame.filename.startswith(ours)]
    return whole_characters("".join(error.format()).strip()[-4000:])


@dataclass(frozen=True)
class Raised:
    """An exception of the user's code, in a form that can be sent between processes."""

    traceback: str
    outage: Outage | None = None

    @classmethod
    def now(cls) -> "Raised":
        """For the exception being handled."""
        return cls(user_traceback(), current_outage())

    @property
    def summary(self) -> str:
        """The exception, without the frames."""
        return "\n".join(line for line in self.traceback.splitlines() if not line.startswith(("  ", "Traceback")))


@functools.cache
def _import(origin: str) -> ModuleType:
    if not origin.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(origin)
    path = Path(origin).resolve()
    sys.path.insert(0, str(path.parent))  # for its imports of files beside it
    taken = path.stem in sys.modules or "." in path.stem
    name = f"user_{hashlib.sha1(bytes(path)).hexdigest()[:8]}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(
    name: str, given: Callable[..., Any] | None, setting: str, factory_args: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `file.py:name` or `module:name` stands for, unless it was given from Python. Errors name the setting."""
    function = load_object(name, given, setting, factory_args)
    if not callable(function):
        raise InputError(f"{setting}: {name} gives {function!r:.60}, which cannot be called")
    return cast(Callable[..., Any], function)


def load_object(name: str, given: Any, setting: str, factory_args: dict[str, Any] | None = None) -> Any:
    """Like `load_function`, for an object that need not be callable."""
    origin, _, attribute = name.rpartition(":")
    if given is None and origin == IN_MEMORY:
        raise InputError(f"{setting}: {attribute} was given from Python, so this config can only be run from there")
    if given is None and origin.endswith(".py") and not Path(origin).is_file():
        raise InputError(f"{setting}: there is no file {origin}")
    try:
        function = _attribute(origin, attribute, setting) if given is None else given
        if factory_args is not None:
            function = function(**factory_args)
    except InputError:
        raise
    except (Exception, SystemExit):
        raise InputError(f"{setting}: loading {name} failed:\n{user_traceback()}") from None
    return function


def keywords_of(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The offered keyword arguments that the function accepts."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def _attribute(origin: str, name: str, setting: str) -> Any:
    module = _import(origin)
    if hasattr(module, name):
        return getattr(module, name)
    defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    hint = f"; {suggest(name, defined)}" if defined else ""
    raise InputError(f"{setting}: {origin} has no '{name}'{hint}")
