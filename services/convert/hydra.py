"""Hydra's conventions: the values of overrides, flat keys, and `${...}` interpolation."""

import re
from collections.abc import Mapping
from typing import Any

from groupwise.services.convert.shell_expansion import MAX_VALUE_LENGTH, portable
from groupwise.services.convert.unknown import unknown, why_unknown

_TOKEN = re.compile(
    r"""\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\[\]{},]|(?:\$\{[^{}]*\}|\\.|[^\[\]{},'"\\])+|\S)""", re.DOTALL
)
_INTEGER = re.compile(r"[+-]?(0|[1-9](_?[0-9]){0,30})")
_FLOAT = re.compile(r"[+-]?((\d+\.\d*|\.\d+)([eE][+-]?\d+)?|\d+[eE][+-]?\d+)")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")


def parse_value(text: str) -> Any:
    """What follows the `=` of an override."""
    tokens = _TOKEN.findall(text)[::-1]
    try:
        value = _value(tokens) if tokens else ""
    except (IndexError, ValueError):
        tokens = [text]
    if tokens:
        return unknown(why_unknown(text) or f"{text!r:.60} is not a single value in Hydra's syntax")
    return value


def _value(tokens: list[str]) -> Any:
    token = tokens.pop()
    if token in ("[", "{"):
        items: list[Any] = []
        while tokens[-1] != ("]" if token == "[" else "}"):
            if items and tokens.pop() != ",":
                raise ValueError(token)
            items.append(_value(tokens) if token == "[" else _entry(tokens))
        tokens.pop()
        return items if token == "[" else dict(items)
    if token in ("]", "}", ",", "'", '"'):
        raise ValueError(token)
    if token[0] in "'\"":
        return portable(token[1:-1].replace("\\" + token[0], token[0]))
    return _scalar(re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", token.strip()))


def _entry(tokens: list[str]) -> tuple[str, Any]:
    key, rest = tokens.pop().split(":", 1)
    if rest.strip():
        tokens.append(rest.strip())
    return key.strip(), _value(tokens)


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), portable(text))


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
    """Flat values with their interpolations filled in, or unknown where that is impossible."""
    resolver = _Resolver({**defaults, **values})
    return {key: resolver.get(key) for key in values}


class _Resolver:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._resolved: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        if key not in self._resolved:
            self._resolved[key] = unknown("its interpolation refers to itself")
            self._resolved[key] = self._fill(self._values[key], key)
        return self._resolved[key]

    def _fill(self, value: Any, key: str) -> Any:
        if isinstance(value, list | dict):
            items = {name: self._fill(item, key) for name, item in _items(value)}
            filled = items if isinstance(value, dict) else list(items.values())
            return filled if len(str(filled)) <= MAX_VALUE_LENGTH else unknown("it is too long")
        if value == "???":
            return unknown("??? stands for a value that is still to be given")
        if not isinstance(value, str):
            return value
        while found := _INTERPOLATION.search(value):
            target = self._look_up(found[1].strip(), key)
            if found[0] == value:
                return target
            literal = str(target).replace("${", "\\${")  # what is filled in is not interpolated again
            value = value[: found.start()] + literal + value[found.end() :]
            if len(value) > MAX_VALUE_LENGTH:
                return unknown("it is too long")
        return value.replace("\\${", "${")

    def _look_up(self, expression: str, key: str) -> Any:
        function, arguments = expression.split(":", 1) if ":" in expression else ("", expression)
        name, has_fallback, fallback = (part.strip() for part in arguments.partition(","))
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if function in ("", "oc.select") and name in self._values:
            return self.get(name)
        if function in ("oc.select", "oc.env") and has_fallback:
            return parse_value(fallback)
        if function == "oc.env" and name in ("HOME", "PWD"):
            return "~" if name == "HOME" else "."
        return unknown(why_unknown(expression) or f"the interpolation of {expression:.60} has no value here")


def _items(value: list[Any] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value))
