"""Reads a row's tests, in the shapes that HumanEval, MBPP, APPS, TACO, LiveCodeBench and open-r1 give them."""

import ast
import base64
import contextlib
import json
import marshal
import pickletools
import re
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from groupwise.data.tables import column_key
from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.sandbox.blocks import python_blocks
from groupwise.rewards.sandbox.scripts import prepare, split_asserts
from groupwise.rewards.sandbox.syntax import Definition, Function, defined_names, parse, required_imports

# The first group in which a row has something holds its tests.
TEST_COLUMNS = (
    ("tests",),
    ("test", "test_list", "challenge_test_list"),
    ("public_test_cases", "private_test_cases"),
    ("input_output",),
    ("verification_info",),
    ("test_cases",),
)
_CONTEST_COLUMNS = {"public_test_cases", "private_test_cases", "input_output", "verification_info"}
# With any of these, comparing the output with the expected one is not the test.
_JUDGED_OTHERWISE = ("checker", "generated_checker", "interactor", "interaction_format")
_LABELS = {"id", "name", "description", "explanation", "comment"}
_FUNCTION_KEYS = ("fn_name", "func_name")
_IS_CALL = {"stdin": False, "stdin_stdout": False, "functional": True, "function_call": True}
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "LONG_BINPUT", "STOP"}
_MOST_UNPACKED = 2**30  # bytes

Test = dict[str, Any]  # a `Script`; or "function", "arguments", "accepted"; or "input", "output", "by_words"


@dataclass(frozen=True)
class Suite:
    """One row's tests, and what they need of the solution."""

    tests: list[Test]
    subjects: frozenset[str]  # the names that the tests expect of the solution
    prelude: str  # runs before the solution
    stub: str  # the prompt, if it is code that ends in a function without a body
    is_contest: bool  # such solutions count on the usual imports and on deep recursion

    @property
    def imports(self) -> list[str]:
        """The import statements without which no solution can pass."""
        sources = (self.prelude, *(test.get(part, "") for test in self.tests for part in ("imports", "script")))
        found = (line for source in dict.fromkeys(sources) for line in required_imports(parse(source)))
        # The tests may themselves put a module in place.
        planted = (re.findall(r"sys\.modules(?:\[|\.setdefault\()['\"](\w+)", source) for source in sources)
        given = "|".join({"solution"}.union(*planted))
        return [line for line in dict.fromkeys(found) if not re.match(rf"(from|import) ({given})\b", line)]


@contextlib.contextmanager
def _long_integers() -> Iterator[None]:
    """Expected values can have more digits than Python reads by default."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(limit)


def _unpacked(text: str) -> str | None:
    """LiveCodeBench's private tests: a string, pickled, zipped and in base64. The pickle is read, and never run."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), _MOST_UNPACKED)
        if data.startswith((b"[", b"{")):
            return data.decode()
        found = [(code.name, value) for code, value, _ in pickletools.genops(data) if code.name not in _PICKLE_FRAMING]
    except (ValueError, zlib.error):
        return None
    if len(found) != 1 or "UNICODE" not in found[0][0]:
        raise UnusableGoldError("the packed tests hold something other than a string")
    return str(found[0][1])


def _decoded(value: Any) -> Any:
    """The value that a cell holds as text; code stays as it is."""
    if isinstance(value, str):
        value = _unpacked(value) or value
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        unreadable = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    return value


def _is_empty(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def _code(value: Any) -> str:
    """Source, whether it is text or a list of lines."""
    value = _decoded(value) if isinstance(value, str) and value.startswith("[") else value
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else ""


def _find(row: Mapping[str, Any], column: str) -> Any:
    """A column, or with dots a key inside one."""
    if column_key(column) in row or "." not in column:
        return row.get(column_key(column))
    outer, _, key = column.rpartition(".")
    holder = _decoded(_find(row, outer))
    return holder.get(key) if isinstance(holder, dict) else None


def _stub(row: Mapping[str, Any]) -> tuple[str, str]:
    """HumanEval's prompt, and what it defines apart from the function that is asked for."""
    for name in ("prompt", "complete_prompt", "declaration"):
        text = row.get(name)
        if not isinstance(text, str):
            continue
        if (tree := parse(text)) and _is_preamble(tree.body):
            return "", ast.unparse(tree)
        if not row.get("entry_point"):
            continue
        for code in (text, *reversed(python_blocks(text))):
            tree = parse(code) or parse(code.rstrip() + "\n    pass")
            if tree and any(isinstance(node, Definition) for node in tree.body):
                last, asked = tree.body[-1], re.split(r"\W", str(row["entry_point"]))[0]
                if code is not text and asked not in defined_names(tree.body):
                    continue
                given = [node for node in tree.body if _is_given(node, asked)]
                is_stub = isinstance(last, Function) and last.name == asked
                return code if is_stub else "", "\n".join(map(ast.unparse, given))
    return "", ""


def _is_preamble(body: list[ast.stmt]) -> bool:
    """Whether it is imports and constants alone, as in LeetCodeDataset."""
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    return bool(imports) and all(node in imports or isinstance(node, ast.Assign | ast.AnnAssign) for node in body)


def _is_given(statement: ast.stmt, asked: str) -> bool:
    if isinstance(statement, Function):
        is_empty = all(
            isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            for node in statement.body
        )
        return statement.name != asked and not is_empty
    if isinstance(statement, ast.ClassDef):
        return statement.name != asked
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)


def _keyed(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {column_key(name): value for name, value in columns.items() if not _is_empty(value)}


def reference_solution(columns: dict[str, Any], answer: Any) -> str | None:
    """The row's own solution as code, or else its answer."""
    row = _keyed(columns)
    solutions = _decoded(row.get("solutions")) if str(row.get("solutions"))[:1] == "[" else None
    first = solutions[0] if isinstance(solutions, list) and solutions else None
    named = (row.get(name) for name in ("canonical_solution", "code", "gold_standard_solution", "solution"))
    text = next((text for text in (*named, first, answer) if isinstance(text, str) and text.strip()), None)
    if text is None:
        return None
    if text[0].isspace() and parse(text) is None and (stub := _stub(row)[0]):
        return stub.rstrip() + "\n" + text
    return text if parse(text) else (python_blocks(text) or [text])[-1]


def _text(value: Any) -> str:
    """Standard input or output, which APPS gives as a list of lines too."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnusableGoldError(f"an input or an output should be text, or there should be a fn_name: {value!r:.60}")
    return "\n".join(str(line).removesuffix("\n") for line in lines) + "\n" if lines is value else str(value)


def _with_integer_keys(argument: Any) -> Any:
    """Restores a dictionary's integer keys, which JSON has turned into text."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _known_keys(value: dict[str, Any], known: set[str]) -> dict[str, Any]:
    """Without the nulls that Arrow gives a row for the keys of other rows."""
    unknown = [key for key, field in value.items() if key not in known | _LABELS and not _is_empty(field)]
    if unknown:
        raise UnusableGoldError(f"the tests have a key {unknown[0]!r:.40}, which may change what they mean")
    if not str(value.get("language") or "python").lower().startswith("py"):
        raise UnusableGoldError(f"the tests are for {value['language']!r:.40}, not for Python")
    return {key: field for key, field in value.items() if field is not None or key == "output"}


def _function_name(*holders: Any) -> str | None:
    named = (holder.get(key) for holder in holders if isinstance(holder, dict) for key in _FUNCTION_KEYS)
    return next((str(name).strip() for name in named if name), None)


class _Reader:
    """Reads the tests' columns of one row, with what its other columns say about them."""

    def __init__(self, row: dict[str, Any], is_contest: bool) -> None:
        self._row, self._is_contest = row, is_contest
        self._entry_point = str(row.get("entry_point", "")).strip()
        self._function = _function_name(row, _decoded(row.get("metadata")))
        self.stub, given = _stub(row)
        self.prelude = f"{given}\n{_code(row.get('test_imports'))}"
        self._setup = f"{self.prelude}\n{_code(row.get('test_setup_code'))}".strip()
        reference = parse(reference_solution(row, None) or "")
        definitions = [node for node in reference.body if isinstance(node, Definition)] if reference else []
        self._declared = frozenset({self._entry_point, *defined_names(definitions)})

    def read(self, value: Any, function: str | None = None) -> list[Test]:
        value, function = _decoded(value), function or self._function
        if isinstance(value, str):
            value = split_asserts(value)
        if isinstance(value, dict) and value.get("test_cases") is not None:
            value = _known_keys(value, {"test_cases", "language", *_FUNCTION_KEYS})
            return self.read(value["test_cases"], _function_name(value) or function)
        if isinstance(value, dict) and isinstance(value.get("inputs"), list) and isinstance(value.get("outputs"), list):
            return self._columns(_known_keys(value, {"inputs", "outputs", "language", *_FUNCTION_KEYS}), function)
        if not isinstance(value, list):
            raise UnusableGoldError(f"the tests should be code, or a list of inputs and outputs, not {value!r:.60}")
        return [self._test(test, function) for test in value]

    def _columns(self, value: dict[str, Any], function: str | None) -> list[Test]:
        inputs, outputs, function = value["inputs"], value["outputs"], _function_name(value) or function
        if len(inputs) != len(outputs):
            raise UnusableGoldError("the tests have unequal numbers of inputs and outputs")
        tests = [self._pair(*pair, function) for pair in zip(inputs, outputs, strict=True)]
        if function and all(isinstance(output, list) and len(output) == 1 for output in outputs):
            # APPS wraps every result of a Codewars problem, whose starter code is a function, in a list.
            is_wrapped = str(self._row.get("starter_code", "")).lstrip().startswith("def ")
            for test, output in zip(tests, outputs, strict=True):
                test["accepted"] = output if is_wrapped else [output, *output]
        return tests

    def _test(self, value: Any, function: str | None) -> Test:
        if isinstance(value, str):
            return asdict(prepare(value, self._setup, self._entry_point, self._declared))
        if isinstance(value, list | tuple) and len(value) == 2:
            return self._pair(value[0], value[1], function)
        if isinstance(value, dict):
            value = _known_keys(value, {"input", "output", "type", "testtype", *_FUNCTION_KEYS})
        if not isinstance(value, dict) or not {"input", "output"} <= value.keys():
            raise UnusableGoldError(f"a test should be an assert, or an input and an output, not {value!r:.60}")
        function, kind = _function_name(value) or function, value.get("testtype") or value.get("type")
        if kind is None:
            return self._pair(value["input"], value["output"], function)
        if str(kind) not in _IS_CALL:
            raise UnusableGoldError(f"a test is of the type {kind!r:.40}; known are {', '.join(_IS_CALL)}")
        if _IS_CALL[kind] and not (function or self._entry_point.isidentifier()):
            raise UnusableGoldError("a test calls a function, and no fn_name or metadata.func_name names it")
        return self._pair(value["input"], value["output"], (function or self._entry_point) if _IS_CALL[kind] else None)

    def _pair(self, given: Any, expected: Any, function: str | None) -> Test:
        if not function:
            return {"input": _text(given), "output": _text(expected), "by_words": self._is_contest}
        if isinstance(given, str):  # LiveCodeBench: a line of JSON for each argument
            try:
                arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
                expected = json.loads(expected) if isinstance(expected, str) else expected
            except ValueError:
                raise UnusableGoldError(f"the call {given!r:.40} or its result {expected!r:.40} is not JSON") from None
        elif isinstance(given, list | tuple):
            arguments = [_with_integer_keys(argument) for argument in given]
        else:
            raise UnusableGoldError(f"the arguments of {function} should be a list, not {given!r:.60}")
        try:
            marshal.dumps([arguments, expected])  # as the monitor will get them
        except ValueError:
            raise UnusableGoldError(f"the call {given!r:.40} or its result is not plain data") from None
        return {"function": function, "arguments": arguments, "accepted": [expected]}


def read_suite(columns: Mapping[str, Any], column: str = "tests") -> Suite:
    """Raises `UnusableGoldError` unless every test of the row can be run as it was meant."""
    row = _keyed(columns)
    for name in _JUDGED_OTHERWISE:
        if row.get(name):
            raise UnusableGoldError(f"the row has a {name}, which is not supported")
    groups = TEST_COLUMNS if column_key(column) == "tests" else ((column,),)
    try:
        with _long_integers():
            found = ({name: cell for name in group if not _is_empty(cell := _find(row, name))} for group in groups)
            values = next(filter(None, found), {})
            is_contest = columns.get("starter_code") is not None or bool(_CONTEST_COLUMNS & values.keys())
            reader = _Reader(row, is_contest)
            tests = [test for value in values.values() for test in reader.read(value)]
    except (RecursionError, MemoryError):
        raise UnusableGoldError("the tests are nested too deeply") from None
    if not tests:
        raise UnusableGoldError(f"the row has no tests in '{column}'")
    functions = {test["function"] for test in tests if "function" in test}
    subjects = functions | {name for test in tests for name in test.get("subjects", ())}
    return Suite(tests, frozenset(subjects), reader.prelude, reader.stub, is_contest or bool(functions))
