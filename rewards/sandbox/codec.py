"""Python values as JSON, for the messages between the judge and the solution.

Decoding builds only built-in and library types, whatever a message says, so a subclass loses its own `__eq__` and
arithmetic on the way. What has no plain form stays where it is, and a reference to it is sent.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from enum import Enum
from functools import cache
from importlib import import_module
from itertools import chain
from types import FunctionType
from typing import Any

_SCALARS = {type(None), bool, int, float, str}
_MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, Counter, OrderedDict, defaultdict, dict, set, deque, bytearray)
}
MUTABLE = tuple(_MUTABLE.values())
_TYPES = {kind.__name__: kind for kind in (*_SCALARS, *MUTABLE, tuple, frozenset, bytes, complex, range, object)}
# Module and class: the arguments that make an equal value.
_VALUES: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("builtins", "complex"): lambda value: [value.real, value.imag],
    ("builtins", "range"): lambda value: [value.start, value.stop, value.step],
    ("builtins", "slice"): lambda value: [value.start, value.stop, value.step],
    ("builtins", "frozenset"): lambda value: [tuple(value)],
    ("fractions", "Fraction"): lambda value: [value.numerator, value.denominator],
    ("decimal", "Decimal"): lambda value: [str(value)],
    ("datetime", "datetime"): lambda value: [*value.timetuple()[:6], value.microsecond, _zone(value)],
    ("datetime", "date"): lambda value: [value.year, value.month, value.day],
    ("datetime", "time"): lambda value: [value.hour, value.minute, value.second, value.microsecond, _zone(value)],
    ("datetime", "timedelta"): lambda value: [value.days, value.seconds, value.microseconds],
    ("datetime", "timezone"): lambda value: [value.utcoffset(None)],
    ("pathlib", "PosixPath"): lambda value: [str(value)],
    ("uuid", "UUID"): lambda value: [str(value)],
    ("array", "array"): lambda value: [value.typecode, value.tolist()],
    ("re", "compile"): lambda value: [value.pattern, value.flags],
}


def _zone(moment: Any) -> Any:
    return None if moment.utcoffset() is None else import_module("datetime").timezone(moment.utcoffset())


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: a class that has not been imported has no instances."""
    kind = getattr(sys.modules.get(module), "Pattern" if module == "re" else name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def _has_own_methods(kind: type) -> bool:
    own = (base for base in kind.__mro__ if base.__module__ not in ("builtins", "collections"))
    public = (member for base in own for name, member in vars(base).items() if not name.startswith("_"))
    return any(isinstance(member, FunctionType | property) for member in public)


def members(container: Any) -> list[Any]:
    """What a mutable container holds; of a dictionary, keys and values in turn."""
    if isinstance(container, dict):
        return list(chain.from_iterable(container.items()))
    return list(container if isinstance(container, MUTABLE) else container.ravel().tolist())


def refill(container: Any, new: list[Any]) -> None:
    """The reverse of `members`, in place."""
    if not isinstance(container, MUTABLE):
        container.flat[:] = new
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(new[::2], new[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(new)
    else:
        container.extend(new)


def is_unchanged(container: Any, before: list[Any]) -> bool:
    now = members(container)
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and type(a) in _SCALARS and a == b) for a, b in zip(now, before, strict=True)
    )


class Codec:
    """Encodes and decodes one request and its reply. Both ends number the mutable containers alike, in `shared`."""

    def __init__(self, refer: Callable[[Any], list[Any]], resolve: Callable[[list[Any]], Any]) -> None:
        self._refer, self._resolve = refer, resolve
        self.shared: list[Any] = []
        self._numbers: dict[int, int] = {}

    def _share(self, container: Any) -> None:
        self._numbers[id(container)] = len(self.shared)
        self.shared.append(container)

    def encode_each(self, values: Any) -> list[Any]:
        return [value if type(value) in _SCALARS else self.encode(value) for value in values]

    def decode_each(self, values: list[Any]) -> list[Any]:
        return [value if type(value) in _SCALARS else self.decode(value) for value in values]

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._numbers:
            return ["shared", self._numbers[id(value)]]
        if issubclass(kind, Enum) or (issubclass(kind, (tuple, *MUTABLE)) and _has_own_methods(kind)):
            return self._refer(value)
        if value is None or issubclass(kind, int | float | str):  # JSON writes a subclass as its base
            return value
        if issubclass(kind, MUTABLE):
            self._share(value)
            name = next(name for name, base in _MUTABLE.items() if issubclass(kind, base))
            option = value.maxlen if name == "deque" else value.default_factory if name == "defaultdict" else None
            return [name, self.encode(option), self.encode_each(members(value))]
        if issubclass(kind, tuple):
            return ["tuple", kind.__name__, getattr(kind, "_fields", None), self.encode_each(value)]
        if issubclass(kind, bytes):
            return ["bytes", value.hex()]
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        return self._encode_library_value(value)

    def _encode_library_value(self, value: Any) -> Any:
        if _is_instance(value, "numpy", "generic") and value.dtype.kind in "biufc":
            return ["scalar", value.dtype.str, self.encode(value.item())]
        if _is_instance(value, "numpy", "ndarray") and value.dtype.kind in "biufcUSO":
            self._share(value)
            return ["ndarray", value.dtype.str, value.shape, self.encode_each(members(value))]
        for (module, name), arguments in _VALUES.items():
            if _is_instance(value, module, name):
                return ["value", module, name, self.encode_each(arguments(value))]
        return self._refer(value)

    def decode(self, data: Any) -> Any:
        container: Any
        match data:
            case None | bool() | int() | float() | str():
                return data
            case ["shared", number]:
                return self.shared[number]
            case ["tuple", name, fields, items]:
                values = self.decode_each(items)
                return _named_tuple(name, tuple(fields))(*values) if fields else tuple(values)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["type", name]:
                return _TYPES[name]
            case ["value", module, name, arguments] if (module, name) in _VALUES:
                return getattr(import_module(module), name)(*self.decode_each(arguments))
            case ["scalar", dtype, value]:
                return import_module("numpy").dtype(dtype).type(self.decode(value))
            case ["ndarray", dtype, shape, items]:
                container = import_module("numpy").zeros(shape, dtype)
                self._share(container)
            case [name, option, items] if name in _MUTABLE:
                container = deque(maxlen=option) if name == "deque" else _MUTABLE[name]()
                self._share(container)
                if name == "defaultdict":
                    container.default_factory = self.decode(option)
            case _:
                return self._resolve(data)
        refill(container, self.decode_each(items))
        return container
