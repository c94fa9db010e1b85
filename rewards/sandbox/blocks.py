"""Finds the solution among the code blocks of a completion."""

import ast
import re
import textwrap
from importlib import import_module

from groupwise.rewards.answers import final_part
from groupwise.rewards.sandbox.syntax import (
    BUILTINS,
    Definition,
    bound_names,
    defined_names,
    free_names,
    parse,
    used_names,
)

_FENCED = re.compile(r"(?<!`)(```+)[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*\1|\1[ \t]*$)", re.DOTALL | re.MULTILINE)
_READS_INPUT = re.compile(r"^[^#\n]*(?:\binput\(|= *input\b|\bstdin\b|\b(?:open|read)\(\s*0)", re.MULTILINE)
_FAKES_INPUT = re.compile(r"\bstdin\s*=\s*(?:io\.)?StringIO\(\s*[\"']|^\s*>>> |\bpatch\(|\bsubprocess\.", re.MULTILINE)
# What contest sites import for a solution; of two with one name, the first.
_STAR_IMPORTS = ("collections", "typing", "itertools", "functools", "heapq", "bisect", "math", "string", "copy")
_MODULES = {*_STAR_IMPORTS, "datetime", "io", "json", "operator", "random", "re", "statistics", "sys"}
_DEEP_RECURSION = "__import__('sys').setrecursionlimit(600_000)"


def python_blocks(text: str) -> list[str]:
    """Blocks that name no language count only if none names Python: they often show output."""
    blocks = [(language.lower(), code) for _, language, code in _FENCED.findall(text.replace("\r\n", "\n"))]
    chosen = [code for language, code in blocks if language in ("python", "python3", "py", "py3")]
    return [textwrap.dedent(code) for code in chosen or [code for language, code in blocks if not language]]


def _defines(block: str, names: frozenset[str], as_variable: bool) -> bool:
    """Goes by the text as well, so that a last attempt that does not parse is still the one that is graded."""
    if as_variable:
        return bool((tree := parse(block)) and defined_names(tree.body) & names)
    return any(re.search(rf"^[ \t]*(?:(?:async )?def|class) +{re.escape(name)}\b", block, re.M) for name in names)


def _definitions(block: str) -> list[ast.stmt]:
    kinds = Definition | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign
    tree = parse(block)
    return [node for node in tree.body if isinstance(node, kinds)] if tree else []


def _completed(blocks: list[str], index: int, subjects: frozenset[str]) -> str:
    """One block, with the imports and definitions that it or the tests need from the others, and later corrections."""
    tree = parse(blocks[index])
    if tree is None or len(blocks) == 1:
        return blocks[index]
    others = [node for number, block in enumerate(blocks) if number != index for node in _definitions(block)]
    own, first_later = defined_names(tree.body), sum(len(_definitions(block)) for block in blocks[:index])
    later = list(enumerate(others))[first_later:]
    corrections = {number for number, node in later if isinstance(node, Definition) and node.name in own}
    have, taken = set(own), set(corrections)
    missing = free_names(tree).union(subjects, *(free_names(others[number]) for number in corrections)) - have
    while missing:
        have |= missing
        needed: set[str] = set()
        for number, node in reversed(list(enumerate(others))):
            names = bound_names(node) if isinstance(node, ast.Import | ast.ImportFrom) else defined_names([node])
            if names & missing:
                missing -= names
                taken.add(number)
                needed |= free_names(node)
        missing = needed - have
    # What builds on the block, such as a subclass, comes after it.
    before: list[str] = []
    after: list[str] = []
    for number in sorted(taken):
        builds_on_it = number >= first_later and used_names(others[number]) & own
        (after if builds_on_it or number in corrections else before).append(ast.unparse(others[number]))
    return "\n".join([*before, blocks[index], *after])


def _program(blocks: list[str]) -> str:
    """The last block that reads the input. If it only defines things, the next block that calls them follows it."""
    real = [index for index, block in enumerate(blocks) if not _FAKES_INPUT.search(block)] or [len(blocks) - 1]
    index = ([place for place in real if _READS_INPUT.search(blocks[place])] or real)[-1]
    tree = parse(blocks[index])
    if tree and len(_definitions(blocks[index])) == len(tree.body):
        for later in (place for place in real if place > index):
            if (caller := parse(blocks[later])) and free_names(caller) & defined_names(tree.body):
                blocks = [*blocks[:index], f"{blocks[index]}\n{blocks[later]}"]
                break
    return _completed(blocks, index, frozenset())


def _continued(stub: str, bodies: list[str]) -> str | None:
    """The prompt's function with the last of these bodies that returns something."""
    for body in reversed(bodies):
        for indented in (body, textwrap.indent(textwrap.dedent(body), "    ")):
            code = f"{stub.rstrip()}\n{indented}"
            if indented.lstrip("\n")[:1].isspace() and re.search(r"\b(return|yield)\b", body) and parse(code):
                return code
    return None


def solution_code(text: str, subjects: frozenset[str], stub: str = "") -> str | None:
    """The code of the final answer: the last block that defines what the tests use, or that reads the input."""
    final = final_part(text)
    blocks = python_blocks(final)
    if stub and not blocks:  # a base model continues the prompt, without a fence
        indentation = text[: text.rfind(final)].rpartition("\n")[2].rpartition(">")[2]
        final = indentation + final if indentation.isspace() else final
        if not (parse(final) and _defines(final, subjects, as_variable=False)):
            return _continued(stub, [final])
        blocks = [final]
    if not blocks:
        return None
    try:
        for as_variable in (False, True):
            if defining := [index for index, block in enumerate(blocks) if _defines(block, subjects, as_variable)]:
                return _completed(blocks, defining[-1], subjects)
        if not subjects:
            return _program(blocks)
    except RecursionError:  # from writing out a tree that was only just shallow enough to parse
        return blocks[-1]
    return (_continued(stub, blocks) if stub else None) or blocks[-1]


def contest_prelude(code: str) -> str:
    """Deep recursion, and the usual imports for the names that the code lacks, such as `List`."""
    lines, tree = [_DEEP_RECURSION], parse(code)
    for name in sorted(used_names(tree) - BUILTINS) if tree else ():
        module = next((library for library in _STAR_IMPORTS if hasattr(import_module(library), name)), None)
        if name == "bisect" and not re.search(r"\bbisect\.", code):
            lines.append("from bisect import bisect")
        elif name in _MODULES:
            lines.append(f"import {name}")
        elif module and not name.startswith("_"):
            lines.append(f"from {module} import {name}")
    return "\n".join(lines)
