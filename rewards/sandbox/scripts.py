"""Prepares tests that are code, so that each check in them runs and no failure is lost; or refuses them."""

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.sandbox.syntax import (
    BUILTINS,
    Definition,
    Function,
    defined_names,
    free_names,
    is_main_block,
    last_name,
    parse,
    used_names,
)

_PYTEST = {"raises", "approx", "fail", "param", "mark", "main"}
_MARKS = {"parametrize", "asyncio"}
_SKIPS = {"skip", "skipIf", "skipUnless", "expectedFailure", "SkipTest"}
# Their objects or their effects would not reach the other process.
_ONE_PROCESS_MODULES = {"inspect", "doctest", "tracemalloc", "pandas", "torch", "matplotlib"}
_ONE_PROCESS_CALLS = {"assertWarns", "assertWarnsRegex", "assertLogs", "assertNoLogs", "catch_warnings"}
_PATCHABLE = {"sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "builtins.print"}
_EXITS = {"exit", "quit", "sys.exit", "os._exit", "SystemExit"}
_BROAD = {"Exception", "BaseException", "AssertionError"}
# Names that tests use without importing them.
_LIBRARY = {
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"), "collections"),
    **dict.fromkeys(("isclose", "isnan", "fabs", "sqrt", "inf"), "math"),
    "Fraction": "fractions",
    "Decimal": "decimal",
    "deepcopy": "copy",
}
_MODULES = (
    "bisect cmath collections copy datetime decimal fractions functools heapq io itertools json math numpy operator os "
    "pytest random re statistics sys time unittest asyncio"
)
_MODULE_IMPORTS = {name: f"import {name}" for name in _MODULES.split()} | {"np": "import numpy as np"}


@dataclass(frozen=True)
class Script:
    script: str
    imports: str  # what it uses without importing
    functions: list[str]  # to call, unless the script has
    classes: list[str]
    overridable: list[str]  # built-in and library names that stand for the solution's, if it has them
    seeded: list[str]  # random number generators
    subjects: list[str]  # the names that it expects of the solution


def _refuse(code: str, reason: str) -> UnusableGoldError:
    return UnusableGoldError(f"the test {code.strip()!r:.60} {reason}")


def _parsed(code: str) -> ast.Module:
    tree = parse(code) or parse(textwrap.dedent(code).strip())
    if tree is None:
        raise _refuse(code, "is not Python")
    return tree


def _is_constant_assert(node: ast.AST, truth: bool) -> bool:
    return isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and bool(node.test.value) == truth


def _is_assertion(node: ast.AST) -> bool:
    """An assert that looks at something, or a call such as `assertEqual` or `pytest.raises`."""
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    return isinstance(node, ast.Call) and (last_name(node).startswith("assert") or last_name(node) == "raises")


def _is_failure(node: ast.AST) -> bool:
    fails = isinstance(node, ast.Call) and last_name(node) == "fail"
    return fails or isinstance(node, ast.Raise) or _is_constant_assert(node, False)


def _nodes(*trees: ast.AST) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _can_fail(*trees: ast.AST) -> bool:
    return any(_is_assertion(node) or _is_failure(node) for node in _nodes(*trees))


def split_asserts(code: str) -> list[str]:
    """Each assert is a test, after whatever else stands before it. With any other ending, the whole is one."""
    body = _parsed(code).body
    if body and not isinstance(body[-1], ast.Assert):
        return [code]
    tests, before = [], ""
    variables: set[str] = set()
    for statement in body:
        if not isinstance(statement, ast.Assert):
            before += ast.unparse(statement) + "\n"
            variables |= set() if isinstance(statement, Definition) else defined_names([statement])
        elif not _is_constant_assert(statement, True):
            tests.append(before + ast.unparse(statement))
            if variables & used_names(statement):  # `assert stack.pop() == 2` changes what the next one sees
                before += f"try:\n    bool({ast.unparse(statement.test)})\nexcept Exception:\n    pass\n"
    return tests


def _unsupported(node: ast.AST) -> str | None:
    match node:
        case ast.Assert(test=ast.Tuple(elts=[_, *_])):
            return "asserts a tuple, which is always true"
        case ast.Expr(value=ast.Compare()):
            return "has a comparison that no assert looks at"
        case ast.Attribute(ast.Name("unittest"), name) if name in _SKIPS:
            return f"can be skipped or may fail (unittest.{name})"
        case ast.Attribute(attr="skipTest" | "__unittest_skip__" as name) | ast.Name(
            "pytestmark" | "load_tests" as name
        ):
            return f"can be skipped ({name})"
        case ast.Attribute(ast.Name("pytest"), name) if name not in _PYTEST:
            return f"uses pytest.{name}, which is not supported"
        case ast.Attribute(ast.Attribute(ast.Name("pytest"), "mark") | ast.Name("mark"), name) if name not in _MARKS:
            return f"uses pytest.mark.{name}, which is not supported"
        case ast.alias("pytest", str(name)):
            return f"imports pytest as {name}, which is not supported"
        case ast.ImportFrom("pytest" | "unittest" as module, names):
            refused = [e.name for e in names if (e.name not in _PYTEST if module == "pytest" else e.name in _SKIPS)]
            return f"uses {module}.{refused[0]}, which is not supported" if refused else None
        case ast.alias(name) | ast.ImportFrom(str(name)) if name.partition(".")[0] in _ONE_PROCESS_MODULES:
            return f"uses {name}, which needs the solution in the test's own process"
        case ast.Call() if _needs_one_process(node):
            return f"uses {ast.unparse(node.func)}, which needs the solution in the test's own process"
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, args) if ast.unparse(function) in _EXITS:
            is_failure = args and isinstance(args[0], ast.Constant) and args[0].value
            return None if is_failure else "can exit before its end"
    return None


def _needs_one_process(call: ast.Call) -> bool:
    if "patch" in (last_name(call), last_name(getattr(call.func, "value", None))) and _is_mock_patch(call.func):
        return not (call.args and isinstance(call.args[0], ast.Constant) and call.args[0].value in _PATCHABLE)
    return last_name(call) in _ONE_PROCESS_CALLS or (isinstance(call.func, ast.Name) and call.func.id == "globals")


def _is_mock_patch(function: ast.expr) -> bool:
    """And not a method of the solution, such as a client's `patch`."""
    return ast.unparse(function).startswith(("patch", "mock.patch", "unittest.mock.patch"))


class _WithoutRunners(ast.NodeTransformer):
    """Takes out `unittest.main()` and `pytest.main()`, which exit or drop the result. The judge runs the classes."""

    def __init__(self, tree: ast.Module) -> None:
        self._runners = {"unittest.main", "pytest.main"}
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and node.name == "unittest" and node.asname:
                self._runners.add(f"{node.asname}.main")
            if isinstance(node, ast.ImportFrom) and node.module in ("unittest", "pytest"):
                self._runners |= {name.asname or name.name for name in node.names if name.name == "main"}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name | ast.Attribute) and ast.unparse(node.func) in self._runners:
            return ast.Constant(None)
        return self.generic_visit(node)


def _top_level(tree: ast.Module) -> list[ast.stmt]:
    """With the main block opened, a closing `exit(status)` as an assert, and no test hidden by one of its name."""
    body: list[ast.stmt] = []
    for statement in _WithoutRunners(tree).visit(tree).body:
        match statement:
            case ast.ImportFrom("solution", [ast.alias("*")]):
                pass
            case _:
                body += statement.body if is_main_block(statement) else [statement]
    match body[-1:]:
        case [ast.Expr(ast.Call(function, args)) | ast.Raise(ast.Call(function, args))] if (
            ast.unparse(function) in _EXITS
        ):
            succeeds = not args or (isinstance(args[0], ast.Constant) and not args[0].value)
            body[-1:] = [] if succeeds else [ast.Assert(ast.UnaryOp(ast.Not(), args[0]))]
    for scope in (body, *(each.body for each in body if isinstance(each, ast.ClassDef))):
        seen = set()
        for index, each in reversed(list(enumerate(scope))):
            if isinstance(each, Definition) and each.name.lower().startswith("test"):
                if each.name in seen and each.name not in used_names(tree):
                    each.name += f"_{index}"
                seen.add(each.name)
    return body


def _statements(code: str) -> list[ast.stmt]:
    return ast.parse(code).body


class _FailureRecorder(ast.NodeTransformer):
    """Makes a failed check call `__failed__()`, which no `except` can undo."""

    def __init__(self, checkers: set[str]) -> None:
        self._checkers = checkers  # the test's functions that have checks
        self._recorded: str | None = "BaseException"

    def _record(self, body: list[ast.stmt], kind: str | None) -> list[ast.stmt]:
        if kind is None:
            return body
        handler = ast.ExceptHandler(ast.Name(kind), None, _statements("__failed__(); raise"))
        return [ast.Try(body, [handler], [], [])]

    def _visit_each(self, body: list[ast.stmt], recorded: str | None) -> list[ast.stmt]:
        before, self._recorded = self._recorded, recorded if self._recorded else None
        module = ast.Module(body, [])
        self.generic_visit(module)
        self._recorded = before
        return module.body

    def _checks(self, body: list[ast.stmt]) -> bool:
        return any(_is_assertion(node) or last_name(node) in self._checkers for node in _nodes(*body))

    def _visit_try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        broad = [handler for handler in node.handlers if not handler.type or used_names(handler.type) & _BROAD]
        swallowing = [each for each in broad if not any(map(_is_assertion, _nodes(*each.body)))]
        checks = self._checks(node.body)
        for statement in node.body:  # `f(-1); raise Exception("should have raised")`
            if swallowing and isinstance(statement, ast.Raise):
                node.body.insert(node.body.index(statement), *_statements("__failed__()"))
                break
        # A handler that checks something itself decides the outcome; a narrow one expects its exception.
        body = self._visit_each(node.body, None if len(broad) > len(swallowing) else "AssertionError")
        node.body = []
        self.generic_visit(node)
        node.body = body
        for handler in swallowing if checks else ():
            handler.body[:0] = _statements("__failed__()")
        return node

    def _visit_with(self, node: ast.With | ast.AsyncWith) -> ast.AST | list[ast.stmt]:
        managers = [each.context_expr for each in node.items]
        expecting = [manager for manager in managers if "raises" in last_name(manager).lower()]
        if expecting:
            kind = None if "AssertionError" in used_names(expecting[0]) else "AssertionError"
            node.body = self._visit_each(node.body, kind)
            return self._record([node], self._recorded)
        suppresses = any(last_name(manager) == "suppress" and used_names(manager) & _BROAD for manager in managers)
        kind = self._recorded if suppresses and self._checks(node.body) else None
        node.body = self._record(self._visit_each(node.body, self._recorded), kind)
        return node

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Try | ast.TryStar):
            return self._visit_try(node)
        if isinstance(node, ast.With | ast.AsyncWith):
            return self._visit_with(node)
        if isinstance(node, ast.Raise):
            return self._record([node], self._recorded if last_name(node.exc) == "AssertionError" else None)
        if isinstance(node, ast.Assert | ast.Expr):
            return self._record([node], self._recorded if _can_fail(node) else None)
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if isinstance(node, Function) and node.name.startswith("test") and _can_fail(node):
            node.body = self._record(node.body, self._recorded)
        return node


def _required(function: Function) -> set[str]:
    """The parameters that have no default, and that neither `parametrize` nor `patch` fills."""
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    names = positional[: len(positional) - len(function.args.defaults)]
    patches = [each for each in function.decorator_list if isinstance(each, ast.Call) and last_name(each) == "patch"]
    mocks = sum(len(each.args) == 1 and all(key.arg != "new" for key in each.keywords) for each in patches)
    return set(names[: max(len(names) - mocks, 0)]) - _parametrized(function)


def _parametrized(definition: Definition) -> set[str]:
    names = set()
    for mark in definition.decorator_list:
        if isinstance(mark, ast.Call) and last_name(mark) == "parametrize":
            for node in _nodes(*mark.args[:1], *(key.value for key in mark.keywords if key.arg == "argnames")):
                if isinstance(node, ast.Constant):
                    names |= set(str(node.value).replace(",", " ").split())
    return names


def _test_classes(body: list[ast.stmt]) -> list[ast.ClassDef]:
    cases: dict[str, ast.ClassDef] = {}
    others = []
    for each in body:
        if isinstance(each, ast.ClassDef):
            if any(last_name(base).endswith("TestCase") or last_name(base) in cases for base in each.bases):
                cases[each.name] = each
            elif each.name.startswith("Test") and any(name.startswith("test") for name in defined_names(each.body)):
                others.append(each)
    mixins = {last_name(base) for case in cases.values() for base in case.bases}
    return [*cases.values(), *(each for each in others if each.name not in mixins)]


def _entry_points(code: str, tree: ast.Module, checkers: set[str]) -> tuple[list[Function], list[ast.ClassDef]]:
    """The functions and classes for the judge to run. Refuses a test with a check that would not be reached."""
    used, classes = used_names(tree), _test_classes(tree.body)
    functions = [
        each
        for each in tree.body
        if isinstance(each, Function)
        and not _required(each)
        and not each.name.lower().startswith(("setup", "teardown"))
        and (each.name.startswith("test") or (each.name in checkers and each.name not in used))
    ]
    methods = [(kind, each) for kind in classes for each in kind.body if isinstance(each, Function)]
    for kind, method in methods:
        if method.name.startswith("test") and len(_required(method) - _parametrized(kind)) > 1:
            raise _refuse(code, f"needs a fixture in {method.name}, which is not supported")
        if isinstance(method, ast.AsyncFunctionDef) and any(last_name(base) == "TestCase" for base in kind.bases):
            raise _refuse(code, f"would never await {method.name}; use IsolatedAsyncioTestCase")
    dropped = {last_name(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    in_class = {id(each) for kind in tree.body if isinstance(kind, ast.ClassDef) for each in kind.body}
    for each in (node for node in ast.walk(tree) if isinstance(node, Definition)):
        is_test = each.name.startswith(("test", "check")) or each.name in {kind.name for kind in classes}
        if isinstance(each, Function) and each.name.startswith("test") and _yields(each):
            raise _refuse(code, f"yields in {each.name}, so its asserts would not run")
        if isinstance(each, ast.ClassDef):
            is_test = any(_is_assertion(node) for node in ast.walk(each))
        reached = each.name in used or each in functions or each in classes or id(each) in in_class
        if (
            isinstance(each, ast.AsyncFunctionDef)
            and each.name in dropped
            and each not in functions
            and _can_fail(each)
        ):
            raise _refuse(code, f"never awaits {each.name}")
        if is_test and not reached:
            raise _refuse(code, f"never runs {each.name}; it needs a fixture, a call or the row's entry_point")
    running = [each for each in tree.body if not isinstance(each, Definition) or each.name in used]
    with_tests = [kind for kind in classes if any(n.startswith(("test", "runTest")) for n in defined_names(kind.body))]
    if not _can_fail(*running, *functions, *with_tests):
        raise _refuse(code, "runs no assert")
    return functions, classes


def _yields(node: ast.AST) -> bool:
    inner = (each for each in ast.iter_child_nodes(node) if not isinstance(each, Definition | ast.Lambda))
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_yields, inner))


def _is_of_solution(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id == "solution"


def _innermost_calls(tree: ast.Module, names: set[str]) -> set[str]:
    """Those of the names that are called on nothing that another of them returns: `sum` in `abs(sum(1, 2))`."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and last_name(node.func) in names]
    return {last_name(call) for call in calls if not any(each in calls for each in _nodes(*call.args))}


@lru_cache(maxsize=256)
def prepare(code: str, setup: str = "", entry_point: str = "", declared: frozenset[str] = frozenset()) -> Script:
    """`setup` runs first. `declared` are the names that the row says are the solution's, even if Python has them."""
    tree = _parsed(code)
    if entry_point in defined_names(each for each in tree.body if isinstance(each, Definition)):
        raise _refuse(code, f"defines {entry_point} itself")
    has_check = any(isinstance(each, Function) and each.name == "check" and each.args.args for each in tree.body)
    if entry_point and has_check and "check" not in used_names(tree):
        call = f"check({entry_point})"
        is_async = any(isinstance(each, ast.AsyncFunctionDef) and each.name == "check" for each in tree.body)
        tree.body += _parsed(f"import asyncio; asyncio.run({call})" if is_async else call).body
    tree.body = _top_level(tree)
    if reason := next(filter(None, map(_unsupported, ast.walk(tree))), None):
        raise _refuse(code, reason)
    checkers = {each.name for each in tree.body if isinstance(each, Function) and _can_fail(each)}
    functions, classes = _entry_points(code, tree, checkers)

    before = _parsed(setup).body
    whole = ast.Module([*before, *tree.body], [])
    free = free_names(whole)
    known = free & {*BUILTINS, *_LIBRARY, *_MODULE_IMPORTS}
    imported = [each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "solution"]
    subjects = (free - known) | (known & declared) | {name.name for each in imported for name in each.names}
    subjects |= {each.attr for each in _nodes(tree) if isinstance(each, ast.Attribute) and _is_of_solution(each)}
    subjects |= {entry_point} & used_names(tree)
    if parents := subjects & {last_name(base) for kind in _nodes(tree) for base in getattr(kind, "bases", ())}:
        raise _refuse(code, f"inherits from {min(parents)}, which needs the solution in the test's own process")
    overridable = known & declared if subjects else _innermost_calls(tree, known)
    imports = [f"from {_LIBRARY[name]} import {name}" for name in sorted(known & _LIBRARY.keys())]
    imports += [_MODULE_IMPORTS[name] for name in sorted(known & _MODULE_IMPORTS.keys())]
    seeds = [
        ast.unparse(each.func) for each in _nodes(whole) if isinstance(each, ast.Call) and last_name(each) == "seed"
    ]
    seeded = {"numpy.random" if seed.startswith(("np.", "numpy.")) else "random" for seed in seeds}

    for node in _nodes(tree) if "type" in free - overridable else ():
        match node:
            case ast.Call(ast.Name("type") as function, [_]):
                function.id = "__type__"
    _FailureRecorder(checkers).visit(tree)
    for each in functions:
        each.body[:0] = _statements(f"__entered__.add({each.name!r})")
    # An import from __future__ must come first.
    body = sorted([*before, *tree.body], key=lambda each: getattr(each, "module", None) != "__future__")
    return Script(
        script=ast.unparse(ast.fix_missing_locations(ast.Module(body, []))),
        imports="\n".join(imports),
        functions=list(dict.fromkeys(function.name for function in functions)),
        classes=[cls.name for cls in classes],
        overridable=sorted(overridable),
        seeded=sorted(seeded),
        subjects=sorted(subjects | overridable),
    )
