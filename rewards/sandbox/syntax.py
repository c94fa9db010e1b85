"""Questions about Python source, answered without running it."""

import ast
import builtins
import warnings
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
BUILTINS = frozenset(vars(builtins))


def parse(code: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):  # about escapes in strings
        try:
            return ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def walk(*trees: ast.AST) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def last_name(node: ast.AST | None) -> str:
    """`main` for `main`, `unittest.main` and `unittest.main()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def used_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def bound_names(tree: ast.AST) -> set[str]:
    """The names that the code assigns, imports or defines, in any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, Definition | ast.ExceptHandler) and node.name:
            names.add(node.name)
    return names


def free_names(tree: ast.AST) -> set[str]:
    """What the code uses and binds nowhere, built-ins included."""
    return used_names(tree) - bound_names(tree)


def defined_names(body: Iterable[ast.stmt]) -> set[str]:
    """The functions, classes and variables at the top level."""
    names = set()
    for statement in body:
        if isinstance(statement, Definition):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                names |= bound_names(target)
    return names


def required_imports(node: ast.AST | None) -> Iterator[str]:
    """A statement for each name that is imported, unless a handler of `ImportError` or a condition guards it."""
    match node:
        case ast.Import(names):
            yield from (f"import {name.name}" for name in names)
        case ast.ImportFrom(module, names, level):
            yield from (f"from {'.' * level}{module or ''} import {name.name}" for name in names)
        case ast.Try(handlers=handlers) if any(map(_goes_on_without_import, handlers)):
            pass
        case ast.AST() if not isinstance(node, ast.If | ast.expr):
            for child in ast.iter_child_nodes(node):
                yield from required_imports(child)


def _goes_on_without_import(handler: ast.ExceptHandler) -> bool:
    kinds = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
    return (not handler.type or bool(used_names(handler.type) & kinds)) and not isinstance(handler.body[-1], ast.Raise)
