"""Hydra's conventions: the values of overrides, flat keys, and `${...}` interpolation."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

MAX_VALUE_LENGTH = 100_000
_KEY = r"(?<=[{,])\s*(?P<key>[\w./-]+)\s*:(?=.*\})"
_QUOTED = r"""\s*(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_BARE = r"""\s*(?P<bare>(?!\s)(?:\$\{[^{}]*\}|\\.|[^\[\]{},'"\\])+)"""
_INTEGER = re.compile(r"[+-]?(0|[1-9](_?[0-9]){0,30})")
_FLOAT = re.compile(r"[+-]?((\d+\.\d*|\.\d+)([eE][+-]?\d+)?|\d+[eE][+-]?\d+)")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")


class UnknownValueError(Exception):
    """Says why a value cannot be worked out. It takes that value's place, and is reported only if the key matters."""


def parse_value(text: str) -> Any:
    """What follows the `=` of an override. Lists and mappings nest as in JSON, so only their items are respelled."""
    try:
        return json.loads(re.sub(f"{_KEY}|{_QUOTED}|{_BARE}", _as_json, text.strip(), flags=re.DOTALL) or '""')
    except ValueError:
        return UnknownValueError(f"{text!r:.60} is not a single value in Hydra's syntax")


def _as_json(token: re.Match[str]) -> str:
    if quoted := token["quoted"]:
        return json.dumps(quoted[1:-1].replace("\\" + quoted[0], quoted[0]))
    if token["key"]:
        return json.dumps(token["key"]) + ":"
    return json.dumps(_scalar(re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", token["bare"].strip())))


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """A nested config under dotted keys. An empty mapping sets nothing."""
    if not isinstance(value, dict):
        return {key: value}
    flat: dict[str, Any] = {}
    for name, item in value.items():
        if name != "_target_":
            flat |= flatten(item, f"{key}.{name}" if key else str(name))
    return flat


def with_floats(value: Any) -> Any:
    """A YAML value as Hydra reads it: PyYAML takes 1e-6 for text."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    return float(value) if isinstance(value, str) and "e" in value.lower() and _FLOAT.fullmatch(value) else value


def resolve(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Flat values with their interpolations filled in, or an `UnknownValueError` where that is impossible."""
    known = {**defaults, **values}

    @cache
    def look_up(expression: str, key: str) -> Any:
        function, arguments = expression.split(":", 1) if ":" in expression else ("", expression)
        name, has_fallback, fallback = (part.strip() for part in arguments.partition(","))
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if function in ("", "oc.select") and name in known:
            return _fill(known[name], name, look_up)
        if function in ("oc.select", "oc.env") and has_fallback:
            return _fill(parse_value(fallback), key, look_up)
        if function == "oc.env" and name in ("HOME", "PWD"):
            return "~" if name == "HOME" else "."
        raise UnknownValueError(f"the interpolation of {expression:.60} has no value here")

    resolved = {}
    for key, value in values.items():
        try:
            resolved[key] = _fill(value, key, look_up)
        except UnknownValueError as error:
            resolved[key] = error
        except RecursionError:
            resolved[key] = UnknownValueError("its interpolation refers to itself")
    return resolved


def _fill(value: Any, key: str, look_up: Callable[[str, str], Any]) -> Any:
    if isinstance(value, UnknownValueError):
        raise value
    if value == "???":
        raise UnknownValueError("??? stands for a value that is still to be given")
    if isinstance(value, dict):
        value = {name: _fill(item, key, look_up) for name, item in value.items()}
    elif isinstance(value, list):
        value = [_fill(item, key, look_up) for item in value]
    elif isinstance(value, str):
        while len(value) <= MAX_VALUE_LENGTH and (found := _INTERPOLATION.search(value)):
            target = look_up(found[1].strip(), key)
            if found[0] == value:
                return target
            literal = str(target).replace("${", "\\${")  # what is filled in is not interpolated again
            value = value[: found.start()] + literal + value[found.end() :]
        value = value.replace("\\${", "${")
    if len(str(value)) > MAX_VALUE_LENGTH:
        raise UnknownValueError("it is too long")
    return value
