"""The connection between the judge and the solution, and proxies to the objects at its other end."""

import builtins
import contextlib
import json
import operator
import os
import sys
import types
from _thread import RLock
from collections import deque
from collections.abc import Callable, Generator, ItemsView, Iterator, KeysView, Mapping
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Any

from groupwise.rewards.sandbox.codec import MUTABLE, Codec, is_unchanged, members, refill

_UNARY = ("len", "iter", "next", "bool", "str", "repr", "int", "float", "abs", "reversed", "format", "round")
_ITEMS = ("getitem", "setitem", "delitem", "neg", "pos", "invert")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_ORDER = ("lt", "le", "gt", "ge")
_READABLE = ("__name__", "__doc__")
_INTERNALS = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
# What a test may replace to give input or to see output.
_STREAMS = ((sys, "stdin"), (sys, "stdout"), (sys, "stderr"), (builtins, "input"), (builtins, "print"))
_WATCHED_CHARACTERS = 4000


class Proxy:
    """An object in the other process. It is never asked whether it equals something.

    Its operators get a plain operand, which may be the expected value, only if the test made the object by naming
    its class.
    """

    __slots__ = ("__weakref__", "_constructed_", "_is_class_", "_number_", "_peer_")
    _peer_: "Peer"
    _number_: int
    _is_class_: bool
    _constructed_: bool

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in (*_READABLE, "__dict__"):
            raise AttributeError(name)
        return self._peer_.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Proxy.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._peer_.request("setattr", self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._peer_.request("call", self, args, kwargs, self._peer_.replaced_streams())
        if self._is_class_ and isinstance(result, Proxy):
            result._constructed_ = True
        return result

    def __eq__(self, other: object) -> Any:
        if self is other:
            return True
        kind, contents = self._peer_.request("contents", self)
        if kind == "value" and not isinstance(contents, Proxy):
            return contents == other
        if kind == "fields" and isinstance(other, Proxy):
            return (kind, contents) == self._peer_.request("contents", other)
        return NotImplemented

    def __hash__(self) -> int:
        kind, contents = self._peer_.request("contents", self)
        return hash(contents) if kind == "value" else 0 if kind == "fields" else self._number_

    def __contains__(self, item: Any) -> bool:
        if self._constructed_:
            return bool(self._peer_.request("contains", self, item))
        return any(member == item for member in self._peer_.request("iter", self))

    def __instancecheck__(self, value: Any) -> bool:
        if isinstance(value, Proxy):
            return bool(self._peer_.request("isinstance", value, self))
        return hasattr(value, "_fields") and type(value).__name__ == self.__name__

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self._peer_.request("await", self)

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        """It is never allowed to swallow a failed assert."""
        return bool(self._peer_.request("exit", self, kind, error)) and not isinstance(error, AssertionError)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._peer_.request(name, self, *args)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Proxy, other: Any) -> Any:
        if not (self._constructed_ or isinstance(other, Proxy)):
            return NotImplemented
        return self._peer_.request(name, *((other, self) if reflected else (self, other)))

    return apply


for _name in (*_UNARY, *_ITEMS, "enter", "copy", "deepcopy"):
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in (*_ARITHMETIC, *_ORDER):
    setattr(Proxy, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _operator(_name, reflected=True))


@cache
def _proxy_class(name: str) -> type[Proxy]:
    return type(name, (Proxy,), {"__slots__": ()})


def _contents(value: Any, only_public: bool = False) -> tuple[str, Any]:
    """What an object is compared by: a plain value, its class and fields, or nothing but its identity."""
    if isinstance(value, Enum):
        return ("value", value.value) if isinstance(value, int | str) else ("identity", None)
    if isinstance(value, KeysView | ItemsView):
        return "value", set(value)
    if isinstance(value, Mapping):
        return "value", dict(value)
    for base in (tuple, *MUTABLE):
        if isinstance(value, base):
            return "value", base(value)
    if callable(value) or not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return "identity", None
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    fields |= getattr(value, "__dict__", {})
    for name, field in getattr(value, "__dataclass_fields__", {}).items():
        if not field.compare:
            fields.pop(name, None)
    if only_public:
        fields = {name: field for name, field in fields.items() if not name.startswith("_")}
    return "fields", (type(value), fields or repr(value))


def _call(function: Any, args: Any, kwargs: Any, streams: dict[int, Any]) -> Any:
    before = {index: getattr(*_STREAMS[index]) for index in streams}
    try:
        for index, stream in streams.items():
            setattr(*_STREAMS[index], stream)
        return function(*args, **kwargs)
    finally:
        for index, stream in before.items():
            setattr(*_STREAMS[index], stream)


@cache
def _event_loop() -> Any:
    return import_module("asyncio").new_event_loop()


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in (*_UNARY, "getattr", "setattr", "isinstance")},
    **{name: getattr(operator, f"__{name}__") for name in (*_ITEMS, *_ARITHMETIC, *_ORDER, "contains")},
    "call": _call,
    "type": type,
    "vars": lambda value: {name: field for name, field in vars(value).items() if not name.startswith("_")},
    "refill": lambda owner, name, new: refill(getattr(owner, name), new),
    "await": lambda awaitable: _event_loop().run_until_complete(awaitable),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    "copy": lambda value: import_module("copy").copy(value),
    "deepcopy": lambda value, _: import_module("copy").deepcopy(value),
}


def _library_error(module: str, name: str) -> Any:
    """The exception class of that name here, unless a test runner would take it as an order to skip or stop."""
    if module.startswith(("solution", "__main__", "unittest", "_pytest", "pytest")):
        return None
    kind = getattr(sys.modules.get(module), name, None)
    return kind if isinstance(kind, type) and issubclass(kind, BaseException) else None


class Peer:
    """One end of the connection. While it waits for a reply, it serves requests, such as a call of a test's lambda."""

    def __init__(self, reading: int, writing: int, is_judge: bool) -> None:
        self._reader, self._writer, self._is_judge = os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), is_judge
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self._error_numbers: dict[type, int] = {}
        self._streams = [getattr(*stream) for stream in _STREAMS]
        self._watched: deque[list[Any]] = deque(maxlen=8)
        self._lock, self._process = RLock(), os.getpid()
        self.operations = _OPERATIONS | {"contents": lambda value: _contents(value, only_public=is_judge)}

    def replaced_streams(self) -> dict[int, Any]:
        now = [getattr(*stream) for stream in _STREAMS] if self._is_judge else []
        return {index: stream for index, stream in enumerate(now) if stream is not self._streams[index]}

    def _refer(self, value: Any) -> list[Any]:
        if isinstance(value, Proxy):
            return ["yours", value._number_]
        if isinstance(value, type) and value in self._error_numbers:
            return ["yours", self._error_numbers[value]]
        if isinstance(value, BaseException):
            codec = self._codec()
            return ["error", *codec.encode_each([type(value), value.args, vars(value), str(value)])]
        if self._is_judge and isinstance(value, _INTERNALS):
            raise TypeError(f"a {type(value).__name__} cannot be given to the solution")
        self._lent[id(value)] = value
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = [self._refer(base) for base in value.__bases__ if issubclass(base, BaseException)]
            return ["error class", id(value), value.__module__, value.__name__, bases]
        return ["mine", id(value), type(value).__name__]

    def _resolve(self, data: list[Any]) -> Any:
        match data:
            case ["yours", number]:
                return self._lent[number]
            case ["mine", int(number), name]:
                if number not in self._borrowed:
                    proxy = self._borrowed[number] = _proxy_class(name)()
                    proxy._peer_, proxy._number_ = self, number
                    proxy._is_class_, proxy._constructed_ = False, not self._is_judge
                return self._borrowed[number]
            case ["error class", number, module, name, bases]:
                if number not in self._borrowed:
                    self._borrowed[number] = _library_error(module, name) or self._mirror(number, name, bases)
                return self._borrowed[number]
            case ["error", *parts]:
                kind, args, fields, text = self._codec().decode_each(parts)
                if not issubclass(kind, BaseException):
                    raise ValueError("not an exception")
                error: Any = kind.__new__(kind, *args)
                with contextlib.suppress(Exception):
                    error.__init__(*args)
                vars(error).update(
                    {name: field for name, field in fields.items() if name[:2] != "__"}, _text_=str(text)
                )
                return error
        raise ValueError("not a message")

    def _mirror(self, number: int, name: str, bases: list[Any]) -> type:
        """A class with the name and the bases of an exception class at the other end, and none of its code."""
        parents = tuple(map(self._resolve, bases))
        if not parents or not all(isinstance(parent, type) and issubclass(parent, BaseException) for parent in parents):
            raise ValueError("not an exception class")
        kind = type(name, parents, {"__str__": lambda error: vars(error).get("_text_", "")})
        self._error_numbers[kind] = number
        return kind

    def _codec(self) -> Codec:
        return Codec(self._refer, self._resolve)

    @contextlib.contextmanager
    def _or_exit(self) -> Iterator[None]:
        """A broken connection ends the process, for a test could catch an exception."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, MemoryError):
                os.write(2, b"MemoryError")
            os._exit(1)

    def _send(self, message: list[Any]) -> None:
        if os.getpid() != self._process:  # a fork of the solution that ran on
            os._exit(0)
        self._writer.write(json.dumps(message).encode() + b"\n")
        self._writer.flush()

    def attribute(self, owner: Proxy, name: str) -> Any:
        """A small container is watched, so that `node.children.append(...)` reaches the object."""
        if name == "__dict__" and not self._is_judge:
            return self.request("vars", owner)
        value = self.request("getattr", owner, name)
        if isinstance(value, MUTABLE) and len(seen := self._snapshot(value)) <= _WATCHED_CHARACTERS:
            self._watched.append([owner, name, value, seen])
        return value

    def _snapshot(self, value: Any) -> str:
        return json.dumps(self._codec().encode(value))

    def _write_back(self) -> None:
        for watched in list(self._watched):
            owner, name, value, seen = watched
            watched[-1] = self._snapshot(value)
            if watched[-1] != seen:
                self.request("refill", owner, name, members(value))

    def request(self, operation: str, *args: Any) -> Any:
        """Has the other end do it. Changes that it makes to the arguments are made here too."""
        with self._lock:
            self._write_back()
            codec = self._codec()
            encoded = codec.encode_each(args)
            with self._or_exit():
                self._send(["request", operation, encoded])
                kind, result, changes = self.serve()
                result = codec.decode(result)
                for number, new in changes:
                    refill(codec.shared[number], codec.decode_each(new))
                if kind == "returned":
                    return result
                if not isinstance(result, BaseException):
                    raise ValueError("not an exception")
        if isinstance(result, StopIteration) and operation != "next":  # it would quietly end a test's `map`
            raise RuntimeError("StopIteration")
        raise result

    def serve(self) -> list[Any]:
        """Answers requests until a reply comes, and returns that."""
        with self._or_exit():
            while (message := json.loads(self._reader.readline()))[0] == "request":
                self._send(self._answer(*message[1:]))
        return list(message)

    def _answer(self, operation: str, encoded: list[Any]) -> list[Any]:
        codec = self._codec()
        args = codec.decode_each(encoded)
        before = [members(container) for container in codec.shared]
        try:
            if self._is_judge:
                self._check_access(operation, args)
            kind, result = "returned", self.operations[operation](*args)
        except BaseException as error:
            kind, result = "raised", error
        self._write_back()
        for stream in self._streams[1:3]:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        result = codec.encode(result)
        changed = [number for number, old in enumerate(before) if not is_unchanged(codec.shared[number], old)]
        return [kind, result, [[number, codec.encode_each(members(codec.shared[number]))] for number in changed]]

    def _check_access(self, operation: str, args: list[Any]) -> None:
        """The solution may use only what the test gave it, and not the attributes that lead to the test's globals."""
        operands = args[:2] if operation in (*_ARITHMETIC, *_ORDER) else args[:1]
        if not any(id(operand) in self._lent for operand in operands) or (operation == "call" and args[3]):
            raise TypeError("the test did not give that object")
        if operation == "type":
            raise TypeError("the test did not give that class")
        if operation in ("getattr", "setattr", "refill") and args[1].startswith("_") and args[1] not in _READABLE:
            raise AttributeError(args[1])
