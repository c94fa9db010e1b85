"""Prepares tests that are code, so that each check in them runs and no failure is lost; or refuses them."""

import ast
import textwrap
from dataclasses import dataclass
from functools import lru_cache

from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.sandbox.checks import FailureRecorder, can_fail, is_assertion, is_constant_assert
from groupwise.rewards.sandbox.syntax import (
    BUILTINS,
    Definition,
    Function,
    defined_names,
    free_names,
    last_name,
    parse,
    used_names,
    walk,
)

_PYTEST = {"raises", "approx", "fail", "param", "mark", "main"}
_MARKS = {"parametrize", "asyncio"}
_SKIPS = {"skip", "skipIf", "skipUnless", "expectedFailure", "SkipTest"}
# Their objects or their effects would not reach the other process.
_ONE_PROCESS_MODULES = {"inspect", "doctest", "tracemalloc", "pandas", "torch", "matplotlib"}
_ONE_PROCESS_CALLS = {"assertWarns", "assertWarnsRegex", "assertLogs", "assertNoLogs", "catch_warnings"}
_PATCHABLE = {"sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "builtins.print"}
_EXITS = {"exit", "quit", "sys.exit", "os._exit", "SystemExit"}
_MODULES = (
    "bisect cmath collections copy datetime decimal fractions functools heapq io itertools json math numpy operator os "
    "pytest random re statistics sys time unittest asyncio"
)
_MEMBERS = {
    "collections": "Counter OrderedDict defaultdict deque namedtuple",
    "math": "isclose isnan fabs sqrt inf",
    "fractions": "Fraction",
    "decimal": "Decimal",
    "copy": "deepcopy",
}
# The names that tests use without importing them, and the statement that imports each.
_IMPORTS = {name: f"import {name}" for name in _MODULES.split()} | {"np": "import numpy as np"}
_IMPORTS |= {name: f"from {module} import {name}" for module, names in _MEMBERS.items() for name in names.split()}


@dataclass(frozen=True)
class Script:
    """A test that is code, prepared for the judge."""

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
        elif not is_constant_assert(statement, True):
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
            imported = [alias.name for alias in names]
            refused = [name for name in imported if (name not in _PYTEST if module == "pytest" else name in _SKIPS)]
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
    """Whether it is `mock.patch`, and not a method of the solution such as a client's `patch`."""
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
            case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                body += statement.body
            case _:
                body.append(statement)
    match body[-1:]:
        case [ast.Expr(ast.Call(function, args)) | ast.Raise(ast.Call(function, args))] if (
            ast.unparse(function) in _EXITS
        ):
            succeeds = not args or (isinstance(args[0], ast.Constant) and not args[0].value)
            body[-1:] = [] if succeeds else [ast.Assert(ast.UnaryOp(ast.Not(), args[0]))]
    for scope in (body, *(node.body for node in body if isinstance(node, ast.ClassDef))):
        seen = set()
        for index, node in reversed(list(enumerate(scope))):
            if isinstance(node, Definition) and node.name.lower().startswith("test"):
                if node.name in seen and node.name not in used_names(tree):
                    node.name += f"_{index}"
                seen.add(node.name)
    return body


def _required(function: Function) -> set[str]:
    """The parameters that have no default, and that neither `parametrize` nor `patch` fills."""
    positional = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]
    names = positional[: len(positional) - len(function.args.defaults)]
    patches = [call for call in function.decorator_list if isinstance(call, ast.Call) and last_name(call) == "patch"]
    mocks = sum(len(patch.args) == 1 and all(key.arg != "new" for key in patch.keywords) for patch in patches)
    return set(names[: max(len(names) - mocks, 0)]) - _parametrized(function)


def _parametrized(definition: Definition) -> set[str]:
    names = set()
    for mark in definition.decorator_list:
        if isinstance(mark, ast.Call) and last_name(mark) == "parametrize":
            for node in walk(*mark.args[:1], *(key.value for key in mark.keywords if key.arg == "argnames")):
                if isinstance(node, ast.Constant):
                    names |= set(str(node.value).replace(",", " ").split())
    return names


def _test_classes(body: list[ast.stmt]) -> list[ast.ClassDef]:
    cases: dict[str, ast.ClassDef] = {}
    others = []
    for node in body:
        if isinstance(node, ast.ClassDef):
            if any(last_name(base).endswith("TestCase") or last_name(base) in cases for base in node.bases):
                cases[node.name] = node
            elif node.name.startswith("Test") and any(name.startswith("test") for name in defined_names(node.body)):
                others.append(node)
    mixins = {last_name(base) for case in cases.values() for base in case.bases}
    return [*cases.values(), *(node for node in others if node.name not in mixins)]


def _entry_points(code: str, tree: ast.Module, checkers: set[str]) -> tuple[list[Function], list[ast.ClassDef]]:
    """The functions and classes for the judge to run. Refuses a test with a check that would not be reached."""
    used, classes = used_names(tree), _test_classes(tree.body)
    functions = [
        node
        for node in tree.body
        if isinstance(node, Function)
        and not _required(node)
        and not node.name.lower().startswith(("setup", "teardown"))
        and (node.name.startswith("test") or (node.name in checkers and node.name not in used))
    ]
    methods = [(kind, method) for kind in classes for method in kind.body if isinstance(method, Function)]
    for kind, method in methods:
        if method.name.startswith("test") and len(_required(method) - _parametrized(kind)) > 1:
            raise _refuse(code, f"needs a fixture in {method.name}, which is not supported")
        if isinstance(method, ast.AsyncFunctionDef) and any(last_name(base) == "TestCase" for base in kind.bases):
            raise _refuse(code, f"would never await {method.name}; use IsolatedAsyncioTestCase")
    dropped = {last_name(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    in_class = {id(node) for kind in tree.body if isinstance(kind, ast.ClassDef) for node in kind.body}
    for node in (found for found in ast.walk(tree) if isinstance(found, Definition)):
        is_test = node.name.startswith(("test", "check")) or node.name in {kind.name for kind in classes}
        if isinstance(node, Function) and node.name.startswith("test") and _yields(node):
            raise _refuse(code, f"yields in {node.name}, so its asserts would not run")
        if isinstance(node, ast.ClassDef):
            is_test = any(map(is_assertion, ast.walk(node)))
        reached = node.name in used or node in functions or node in classes or id(node) in in_class
        is_unawaited = isinstance(node, ast.AsyncFunctionDef) and node.name in dropped and node not in functions
        if is_unawaited and can_fail(node):
            raise _refuse(code, f"never awaits {node.name}")
        if is_test and not reached:
            raise _refuse(code, f"never runs {node.name}; it needs a fixture, a call or the row's entry_point")
    running = [node for node in tree.body if not isinstance(node, Definition) or node.name in used]
    with_tests = [kind for kind in classes if any(n.startswith(("test", "runTest")) for n in defined_names(kind.body))]
    if not can_fail(*running, *functions, *with_tests):
        raise _refuse(code, "runs no assert")
    return functions, classes


def _yields(node: ast.AST) -> bool:
    inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, Definition | ast.Lambda))
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_yields, inner))


def _is_of_solution(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id == "solution"


def _innermost_calls(tree: ast.Module, names: set[str]) -> set[str]:
    """Those of the names that are called on nothing that another of them returns: `sum` in `abs(sum(1, 2))`."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and last_name(node.func) in names]
    return {last_name(call) for call in calls if not any(node in calls for node in walk(*call.args))}


@lru_cache(maxsize=256)
def prepare(code: str, setup: str = "", entry_point: str = "", declared: frozenset[str] = frozenset()) -> Script:
    """`setup` runs first. `declared` are the names that the row says are the solution's, even if Python has them."""
    tree = _parsed(code)
    if entry_point in defined_names(node for node in tree.body if isinstance(node, Definition)):
        raise _refuse(code, f"defines {entry_point} itself")
    has_check = any(isinstance(node, Function) and node.name == "check" and node.args.args for node in tree.body)
    if entry_point and has_check and "check" not in used_names(tree):
        call = f"check({entry_point})"
        is_async = any(isinstance(node, ast.AsyncFunctionDef) and node.name == "check" for node in tree.body)
        tree.body += _parsed(f"import asyncio; asyncio.run({call})" if is_async else call).body
    tree.body = _top_level(tree)
    if reason := next(filter(None, map(_unsupported, ast.walk(tree))), None):
        raise _refuse(code, reason)
    checkers = {node.name for node in tree.body if isinstance(node, Function) and can_fail(node)}
    functions, classes = _entry_points(code, tree, checkers)

    before = _parsed(setup).body
    whole = ast.Module([*before, *tree.body], [])
    free = free_names(whole)
    known = free & {*BUILTINS, *_IMPORTS}
    imported = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    subjects = (free - known) | (known & declared) | {name.name for node in imported for name in node.names}
    subjects |= {node.attr for node in walk(tree) if isinstance(node, ast.Attribute) and _is_of_solution(node)}
    subjects |= {entry_point} & used_names(tree)
    if parents := subjects & {last_name(base) for kind in walk(tree) for base in getattr(kind, "bases", ())}:
        raise _refuse(code, f"inherits from {min(parents)}, which needs the solution in the test's own process")
    overridable = known & declared if subjects else _innermost_calls(tree, known)
    seeds = [ast.unparse(node.func) for node in walk(whole) if isinstance(node, ast.Call) and last_name(node) == "seed"]
    seeded = {"numpy.random" if seed.startswith(("np.", "numpy.")) else "random" for seed in seeds}

    for node in walk(tree) if "type" in free - overridable else ():
        match node:
            case ast.Call(ast.Name("type") as callee, [_]):
                callee.id = "__type__"
    FailureRecorder(checkers).visit(tree)
    for function in functions:
        function.body[:0] = ast.parse(f"__entered__.add({function.name!r})").body
    # An import from __future__ must come first.
    body = sorted([*before, *tree.body], key=lambda node: getattr(node, "module", None) != "__future__")
    return Script(
        script=ast.unparse(ast.fix_missing_locations(ast.Module(body, []))),
        imports="\n".join(_IMPORTS[name] for name in sorted(known & _IMPORTS.keys())),
        functions=list(dict.fromkeys(function.name for function in functions)),
        classes=[cls.name for cls in classes],
        overridable=sorted(overridable),
        seeded=sorted(seeded),
        subjects=sorted(subjects | overridable),
    )
