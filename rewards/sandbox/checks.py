"""Finds the checks in a test's code, and rewrites them so that no failure can be swallowed."""

import ast
from typing import Any

from groupwise.rewards.sandbox.syntax import Function, last_name, used_names, walk

_BROAD = {"Exception", "BaseException", "AssertionError"}


def is_constant_assert(node: ast.AST, truth: bool) -> bool:
    return isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and bool(node.test.value) == truth


def is_assertion(node: ast.AST) -> bool:
    """An assert that looks at something, or a call such as `assertEqual` or `pytest.raises`."""
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    return isinstance(node, ast.Call) and (last_name(node).startswith("assert") or last_name(node) == "raises")


def _is_failure(node: ast.AST) -> bool:
    fails = isinstance(node, ast.Call) and last_name(node) == "fail"
    return fails or isinstance(node, ast.Raise) or is_constant_assert(node, False)


def can_fail(*trees: ast.AST) -> bool:
    return any(is_assertion(node) or _is_failure(node) for node in walk(*trees))


class FailureRecorder(ast.NodeTransformer):
    """Makes a failed check call `__failed__()`, which no `except` can undo."""

    def __init__(self, checkers: set[str]) -> None:
        self._checkers = checkers  # the test's functions that have checks
        self._recorded: str | None = "BaseException"

    def _record(self, body: list[ast.stmt], kind: str | None) -> list[ast.stmt]:
        if kind is None:
            return body
        handler = ast.ExceptHandler(ast.Name(kind), None, ast.parse("__failed__(); raise").body)
        return [ast.Try(body, [handler], [], [])]

    def _visit_each(self, body: list[ast.stmt], recorded: str | None) -> list[ast.stmt]:
        before, self._recorded = self._recorded, recorded if self._recorded else None
        module = ast.Module(body, [])
        self.generic_visit(module)
        self._recorded = before
        return module.body

    def _checks(self, body: list[ast.stmt]) -> bool:
        return any(is_assertion(node) or last_name(node) in self._checkers for node in walk(*body))

    def _visit_try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        broad = [handler for handler in node.handlers if not handler.type or used_names(handler.type) & _BROAD]
        swallowing = [handler for handler in broad if not any(map(is_assertion, walk(*handler.body)))]
        checks = self._checks(node.body)
        for statement in node.body:  # `f(-1); raise Exception("should have raised")`
            if swallowing and isinstance(statement, ast.Raise):
                node.body.insert(node.body.index(statement), *ast.parse("__failed__()").body)
                break
        # A handler that checks something itself decides the outcome; a narrow one expects its exception.
        body = self._visit_each(node.body, None if len(broad) > len(swallowing) else "AssertionError")
        node.body = []
        self.generic_visit(node)
        node.body = body
        for handler in swallowing if checks else ():
            handler.body[:0] = ast.parse("__failed__()").body
        return node

    def _visit_with(self, node: ast.With | ast.AsyncWith) -> ast.AST | list[ast.stmt]:
        managers = [item.context_expr for item in node.items]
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
            return self._record([node], self._recorded if can_fail(node) else None)
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if isinstance(node, Function) and node.name.startswith("test") and can_fail(node):
            node.body = self._record(node.body, self._recorded)
        return node
