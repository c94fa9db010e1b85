"""Rows in the shapes of public data sets, and the choice of the code to grade."""

import asyncio
import base64
import json
import os
import pickle
import zlib

import pytest

from groupwise import InputError
from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.inputs import Sample
from groupwise.rewards.sandbox.blocks import python_blocks, solution_code
from groupwise.rewards.sandbox.rows import read_suite
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs, UnitTester, check_columns, reference_solution
from tests.support.tiny import make_completion, make_prompt


def fenced(*codes):
    return "\nThen:\n".join(f"```python\n{code}\n```" for code in codes)


def scores(row, *texts):
    sample = Sample(make_prompt(columns=row), tuple(make_completion([5], text) for text in texts), 100)
    result = asyncio.run(UnitTester(UnitTestArgs(sandbox="none", seconds=20), 2).score(sample, 60))
    assert (result.unusable_gold, result.errors) == (None, {})
    return result.values


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def test_humaneval_row_takes_a_body_or_a_function_and_keeps_its_own_helpers():
    row = {
        "prompt": "from typing import List\n\n\ndef shift(xs):\n    return [x + 1 for x in xs]\n\n\n"
        'def unshift(xs: List[int]) -> List[int]:\n    """Undoes shift."""\n',
        "canonical_solution": "    ys = [x - 1 for x in xs]\n    return ys\n",
        "test": "METADATA = {}\n\ndef check(candidate):\n    assert True\n    assert candidate(shift([3])) == [3]\n",
        "entry_point": "unshift",
    }
    right = [row["canonical_solution"], fenced("def unshift(xs: List[int]):\n    return [x - 1 for x in xs]")]
    replaces_helper = fenced("def shift(xs): return xs\ndef unshift(xs): return xs")
    assert scores(row, *right, replaces_helper, "I do not know.") == [1, 1, 0, 0]
    assert reference_solution(row, None) == row["prompt"] + row["canonical_solution"]


def test_mbpp_row_has_its_setup_imports_and_challenge_and_may_name_a_built_in():
    code = (
        "class Link:\r\n\tdef __init__(self, x): self.x, self.next = x, None\r\n"
        "def sum(link): return link.x + sum(link.next) if link else 0\r\n"
    )
    row = {
        "code": code,
        "test_imports": ["import math"],
        "test_setup_code": "head = Link(0.1)\r\nhead.next = Link(0.2)",
        "test_list": ["assert math.isclose(sum(head), 0.3)"],
        "challenge_test_list": ["assert abs(sum(None)) == 0"],
    }
    wrong = code.replace("if link else 0", "if link else 1e-12") + "def abs(x): return 0"
    assert scores(row, fenced(reference_solution(row, None)), fenced(wrong)) == [1, 0.5]


def test_apps_calls_have_wrapped_results_integer_keys_and_long_integers():
    tests = '{"fn_name": "powers", "inputs": [[{"2": 3}], [{"10": 5000}]], "outputs": [[[{"2": 8}]], [[{"10": 1%s}]]]}'
    row = {"input_output": tests % ("0" * 5000), "starter_code": "def powers(of):\n\t"}
    right = "def powers(of):\n    return ({x: x ** n for x, n in of.items()},)"
    assert scores(row, fenced(right), fenced(right.replace("({", "([{").replace("},", "}],"))) == [1, 0]


def test_apps_programs_get_lines_and_print_fractions_to_six_places():
    tests = {"inputs": [["1", "3"], "2000001\n1\n"], "outputs": [["0.333333333"], "2000001.0\n"]}
    row = {"input_output": json.dumps(tests), "solutions": json.dumps(["print(int(input()) / int(input()))", "pass"])}
    assert scores(row, fenced(reference_solution(row, None)), fenced("print(int(input()) // 2 * 2)")) == [1, 0]


def test_livecodebench_row_runs_its_private_tests_on_a_solution_class():
    public, private = ({"input": f"[1, 2]\n{n}", "output": f"[{n}, {2 * n}]", "testtype": "functional"} for n in (1, 3))
    row = {
        "public_test_cases": json.dumps([public]),
        "private_test_cases": packed(json.dumps([private])),
        "metadata": '{"func_name": "scale"}',
    }
    head = "class Solution:\n    def scale(self, xs: List[int], n: int):\n        return "
    assert scores(row, fenced(head + "[prod([x, n]) for x in xs]"), fenced(head + "xs")) == [1, 0.5]


def test_packed_tests_are_never_unpickled(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UnusableGoldError, match="other than a string"):
        read_suite({"private_test_cases": packed(Folder())})
    assert not (tmp_path / "made").exists()


def test_open_r1_row_reads_as_its_inputs_and_outputs():
    cases = [
        {"fn_name": None, "input": "1\n", "output": "2\n", "type": "stdin_stdout"},
        {"fn_name": "f", "input": [1], "output": None, "type": "function_call"},
    ]
    assert read_suite({"tests": None, "verification_info": {"language": "python", "test_cases": cases}}).tests == [
        {"input": "1\n", "output": "2\n", "by_words": True},
        {"function": "f", "arguments": [1], "accepted": [None]},
    ]


@pytest.mark.parametrize(
    "saved", ['["assert f(1)", "assert f(2)"]', " ['assert f(1)', '  assert f(2)']", "assert f(1)\r\n\r\nassert f(2)"]
)
def test_tests_as_a_cell_holds_them_read_as_the_list(saved):
    expected = read_suite({"tests": ["assert f(1)", "assert f(2)"]})
    assert read_suite({"Tests": saved}) == read_suite({"outer": {"inner": saved}}, "outer.inner") == expected


CASE = "import unittest\nclass T(unittest.TestCase):\n"


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        (None, "no tests"),
        ("[]", "no tests"),
        (["assert ("], "not Python"),
        (["f(1)"], "no assert"),
        (["assert True"], "no assert"),
        (["assert f(0)\nf(1) == 2"], "comparison"),
        (["assert (f(1) == 2, 'why')"], "tuple"),
        (["assert f(0)\ndef check(g):\n    assert g(1)"], "never runs check"),
        (["def test_a():\n    def test_b():\n        assert f(1)\n    assert f(0)"], "never runs test_b"),
        (["def test_a(tmp_path):\n    assert f(1)"], "fixture"),
        (["class TestA:\n    def test_a(self, capsys):\n        assert f(1)"], "fixture"),
        (["class Checks:\n    def test_a(self):\n        assert f(1)\nassert f(0)"], "never runs Checks"),
        (["async def main():\n    assert await f(1)\nmain()"], "never awaits"),
        (["def test_a():\n    yield\n    assert f(1)"], "yields"),
        (["import pytest\n@pytest.mark.xfail\ndef test_a():\n    assert f(1)"], "xfail"),
        (["import pytest as pt\n@pt.mark.skip\ndef test_a():\n    assert f(1)"], "pytest"),
        (["from pytest import skip\ndef test_a():\n    assert f(1) or skip()"], "skip"),
        ([CASE + "    @unittest.skip('')\n    def test_a(self): assert f(1)"], "skipped"),
        ([CASE + "    async def test_a(self): assert f(1)"], "never await"),
        ([CASE + "    def helper(self): assert f(1)"], "no assert"),
        (["import sys\nassert f(0)\nsys.exit(0)\nassert f(1)"], "exit"),
        (["from unittest.mock import patch\nwith patch('time.time'):\n    assert f(1)"], "own process"),
        (["class Square(Shape): pass\nassert Square().area()"], "own process"),
        ([{"input": "1"}], "an input and an output"),
        ([["1", "2", "3"]], "an input and an output"),
        ([{"input": "1", "output": "2", "tolerance": 0.1}], "tolerance"),
        ([{"input": "1", "output": "2", "type": "interactive"}], "interactive"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "fn_name"),
        ({"inputs": ["1"], "outputs": ["2"], "any_order": False}, "any_order"),
        ({"inputs": ["1"], "outputs": []}, "unequal"),
        ({"language": "cpp", "test_cases": [{"input": "1", "output": "2"}]}, "cpp"),
    ],
)
def test_row_whose_tests_cannot_all_be_run_as_meant_is_reported(tests, reason):
    with pytest.raises(UnusableGoldError, match=reason):
        read_suite({"tests": tests})


def test_data_needs_a_known_column_or_the_one_that_is_named():
    check_columns(UnitTestArgs(), ["prompt", "Test List"])
    check_columns(UnitTestArgs(column="reward_model.ground_truth"), ["reward_model"])
    with pytest.raises(InputError, match="no column 'tests'"):
        check_columns(UnitTestArgs(), ["prompt", "answer"])
    with pytest.raises(InputError, match="did you mean 'test_list'"):
        check_columns(UnitTestArgs(column="test_lists"), ["test_list"])


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("```python\na\n```\n```Python\r\nb\r\n```\nIt prints\n```\nc\n```", ["a\n", "b\n"]),
        ("1. So:\n   ```py\n   if a:\n       b\n   ```", ["if a:\n    b\n"]),
        ("Like so: ```\na```", ["a"]),
        ("```python\nprint('```' + a)\n```", ["print('```' + a)\n"]),
        ("```bash\nls\n```", []),
        ("```python\nnever closed", []),
    ],
)
def test_python_blocks(text, codes):
    assert python_blocks(text) == codes


@pytest.mark.parametrize(
    "blocks",
    [
        ["def f(): return 1", "assert f() == 7"],
        ["def f(): return 1", "from solution import f\nf = f()"],
        ["def f(): return 0", "def f(): return 1", ">>> f()\n1"],
        ["from math import floor", "def g(): return floor(1.5)\nraise ValueError", "def f(): return g()"],
        ["def g(): return 0\ndef f(): return g()", "def g(): return 1"],
    ],
)
def test_function_is_the_last_version_with_what_it_needs_and_no_example(blocks):
    names = {}
    exec(solution_code(fenced(*blocks), frozenset({"f"})), names)
    assert names["f"]() == 1


@pytest.mark.parametrize(
    "blocks",
    [
        ["print(input() * 2)", "# for the input (4)\nprint(8)"],
        ["print(input())", "print(input() * 2)"],
        ["def main(): print(input() * 2)", "main()"],
        ["print(input() * 2)", "import io, sys\nsys.stdin = io.StringIO('4')\nprint(8)"],
    ],
)
def test_program_is_the_last_that_reads_the_input(blocks):
    printed = []
    exec(solution_code(fenced(*blocks), frozenset()), {"input": lambda: "a", "print": printed.append})
    assert printed == ["aa"]


def test_draft_is_never_graded():
    draft, names = fenced("def f(): return 1"), frozenset({"f"})
    assert solution_code(f"<think>{draft}", names) is solution_code(f"<think>{draft}</think>No.", names) is None
    assert solution_code(draft + "\n" + fenced("def f(: broken"), names) == "def f(: broken\n"
