"""Runs one test against a solution in another process, and says whether it passed."""

import builtins
import itertools
import math
import sys
import types
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from groupwise.rewards.sandbox.proxy import Peer, Proxy

_TOLERANCE = 1e-6


def matches(result: Any, expected: Any) -> bool:
    """Whether a result is the expected one as JSON holds it: a tuple as a list, a key as text, a float rounded."""
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list | tuple):
        return isinstance(result, list | tuple) and len(result) == len(expected) and all(map(matches, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        given, wanted = ({str(key): value for key, value in mapping.items()} for mapping in (result, expected))
        same_keys = len(result) == len(expected) and given.keys() == wanted.keys()
        return same_keys and all(matches(given[key], wanted[key]) for key in wanted)
    if isinstance(expected, float) and type(result) in (int, float):
        if math.isnan(expected):
            return math.isnan(result)
        whole = expected.is_integer() and abs(expected) < 2**53
        return math.isclose(result, expected, rel_tol=0 if whole else _TOLERANCE, abs_tol=_TOLERANCE)
    return bool(result == expected)


def passes_call(peer: Peer, test: dict[str, Any]) -> bool:
    result = peer.request("function", test["function"])(*test["arguments"])
    return any(matches(result, expected) for expected in test["accepted"])


class _Names(dict[str, Any]):
    """The test's built-ins. A name that is none of them is looked up in the solution."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(vars(builtins), __failed__=self.fail, __entered__=set(), __type__=self.type_of)
        self._peer, self.failed = peer, False

    def fail(self) -> None:
        self.failed = True

    def type_of(self, value: Any) -> Any:
        """Stands for `type`, so that `type(tree) is Tree` holds for a proxy."""
        kind = self._peer.request("type", value) if isinstance(value, Proxy) else None
        return kind if isinstance(kind, Proxy) else type(value)

    def of_solution(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self._peer.request("global", name)
        if isinstance(value, Proxy) and name[0].isupper():
            value._is_class_ = True
        return value

    def __missing__(self, name: str) -> Any:
        try:
            return self.of_solution(name)
        except AttributeError:
            self.fail()  # or `assertRaises(Exception)` would pass with no solution at all
            raise KeyError(name) from None


def _seed_both(peer: Peer, module: str) -> None:
    generator: Any = import_module(module)
    seed = generator.seed

    def seed_both(*args: Any) -> None:
        seed(*args)
        peer.request("seed", module, args)

    generator.seed = seed_both


def _parameters(*owners: Any) -> Iterator[dict[str, Any]]:
    """The keyword arguments of each call that `pytest.mark.parametrize` asks for."""
    axes = []
    for mark in (mark for owner in owners for mark in getattr(owner, "pytestmark", ()) if mark.name == "parametrize"):
        given = dict(zip(("argnames", "argvalues"), mark.args, strict=False)) | mark.kwargs
        names = given["argnames"]
        single = isinstance(names, str) and "," not in names
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows = [
            row.values if type(row).__name__ == "ParameterSet" else [row] if single else row
            for row in given["argvalues"]
        ]
        if not rows:
            raise ValueError("no parameters, so the test would be skipped")
        axes.append([dict(zip(names, row, strict=True)) for row in rows])
    for combination in itertools.product(*axes):
        yield {name: value for row in combination for name, value in row.items()}


def _hook(owner: Any, name: str, subject: Any) -> None:
    """pytest's `setup_method` and the like, which may take what they are about."""
    if function := getattr(owner, name, None):
        function(*[subject][: function.__code__.co_argcount - isinstance(function, types.MethodType)])


def _run(owner: Any, level: str, function: Any, parameters: dict[str, Any]) -> None:
    _hook(owner, f"setup_{level}", function)
    result = function(**parameters)
    if isinstance(result, types.CoroutineType):
        result = import_module("asyncio").run(result)
    if result is False:
        raise AssertionError("the test returned False")
    _hook(owner, f"teardown_{level}", function)


def _run_class(kind: Any) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(kind, unittest.TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(result)
        if not result.wasSuccessful() or result.skipped or result.expectedFailures:
            raise AssertionError(kind.__name__)
        return
    _hook(kind, "setup_class", kind)
    for name in dict.fromkeys(name for base in reversed(kind.__mro__) for name in vars(base)):
        if name.startswith("test") and callable(getattr(kind, name)):
            for parameters in _parameters(getattr(kind, name), kind):
                instance = kind()
                _run(instance, "method", getattr(instance, name), parameters)
    _hook(kind, "teardown_class", kind)


def passes_script(peer: Peer, test: dict[str, Any]) -> bool:
    """Runs the code, then the test functions that it did not call, and the test classes."""
    names = _Names(peer)
    module, solution = types.ModuleType("__main__"), types.ModuleType("solution")
    vars(module)["__builtins__"], vars(solution)["__getattr__"] = names, names.of_solution
    sys.modules.update(__main__=module, solution=solution)
    for generator in test["seeded"]:
        _seed_both(peer, generator)
    exec(test["imports"], vars(module))
    for name in test["overridable"]:
        if hasattr(solution, name):
            setattr(module, name, getattr(solution, name))
    exec(compile(test["script"], "test.py", "exec"), vars(module))
    _hook(module, "setup_module", module)
    for name in [name for name in test["functions"] if name not in names["__entered__"]]:
        for parameters in _parameters(vars(module)[name]):
            _run(module, "function", vars(module)[name], parameters)
    for name in test["classes"]:
        _run_class(vars(module)[name])
    _hook(module, "teardown_module", module)
    return not names.failed
