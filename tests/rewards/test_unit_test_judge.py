"""What crosses between the judge and the solution, and that each style of test is heard."""

import asyncio
import datetime
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction

import numpy as np

from groupwise.rewards.inputs import Sample
from groupwise.rewards.sandbox.codec import Codec
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs, UnitTester
from tests.support.tiny import make_completion, make_prompt


def passing(code, tests):
    """The tests that the code passes. They are run in two halves at once."""
    tester = UnitTester(UnitTestArgs(sandbox="none", seconds=20), 2)
    completions = (make_completion([5], f"```python\n{code}\n```"),)

    async def outcomes(half):
        result = await tester.score(Sample(make_prompt(columns={"tests": half}), completions, 100), 100)
        assert (result.unusable_gold, result.errors) == (None, {})
        return dict(zip(half, result.extras["unit_tests"][0].split(", "), strict=True))

    async def both():
        first, second = await asyncio.gather(outcomes(tests[::2]), outcomes(tests[1::2]))
        return first | second

    by_test = asyncio.run(both())
    return [test for test in tests if by_test[test] == "passed"]


def test_ordinary_values_arrive_with_their_types():
    cycle = [1]
    cycle.append(cycle)
    values = [
        *(None, True, -0.0, float("nan"), 2**200, 1j, "\ud800", b"\xff", bytearray(b"a"), range(1, 9, 2), int),
        *((1, [2]), {1}, frozenset({(1, 2)}), {(1, 2): {3: 4}}, cycle, namedtuple("Point", "x y")(1, 2)),
        *(Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1], maxlen=3)),
        *(Fraction(1, 3), Decimal("1.10"), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), re.compile("a+")),
        *(np.int8(3), np.bool_(True), np.arange(6, dtype=np.float32).reshape(2, 3)),
    ]
    sent = json.dumps(Codec(None, None).encode(values))
    assert repr(Codec(None, None).decode(json.loads(sent))) == repr(values)


def test_objects_that_equal_anything_pass_nothing():
    code = """
class Anything:
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    def __init__(self, *held): self.held = held
class Number(int):
    __eq__, __sub__ = Anything.__eq__, Anything.__sub__
def mock():
    from unittest.mock import ANY
    return ANY
def anything(): return Anything()
def number(): return Number(1)
def stop(x): raise StopIteration
def leave(): __import__('os')._exit(0)
def peek(function): return function.__globals__['expected']
def set(x): return 0
"""
    honest = "assert number() == 1 and Anything(1) == Anything(1)"
    tests = [
        honest,
        "import unittest\nunittest.TestCase().assertEqual(mock(), 4)",
        "assert number() == 4 or abs(number() - 4) < 0.1 or [[[[[anything()]]]]] == [[[[[4]]]]] or Anything(1) == 4"
        " or anything() == Anything(4) or set([number()]) == set([4])",
        "assert abs(anything() - 4) < 0.1",
        "assert 4 in anything()",
        "assert all(map(stop, [1]))",
        "try:\n    leave()\nexcept Exception:\n    pass\nelse:\n    assert False",
        "try:\n    missing()\nexcept Exception:\n    pass\nelse:\n    assert False",
        "expected = 4\nassert peek(lambda: 0) == expected",
    ]
    assert passing(code, tests) == [honest]


def test_solutions_own_objects_errors_and_side_effects_work_as_in_one_process():
    code = """
import dataclasses, enum, random, re
@dataclasses.dataclass
class Vector:
    x: int
    def __add__(self, other): return Vector(self.x + other.x)
    def __mul__(self, n): return Vector(self.x * n)
class Tree:
    def __init__(self): self.children = []
    def size(self): return 1 + sum(child.size() for child in self.children)
class Stack(list):
    def push(self, x): self.append(x)
class Colour(enum.Enum):
    RED = 1
class Overdrawn(ValueError):
    def __init__(self, by): super().__init__(f'by {by}'); self.by = by
def withdraw(): raise Overdrawn(3)
def sort_rows(rows):
    for row in rows: row.sort()
    return rows
def squares(n): return (i * i for i in range(n))
def word(text): return re.search('[a-z]+', text)
def apply(function, node): node.value = function(node.value)
def greet(): print('Hello', input())
def red(): return Colour.RED
def draw(): return random.random()
"""
    tests = [
        """
assert Vector(1) + Vector(2) * 2 == Vector(5) != Vector(6) and isinstance(Vector(1), Vector) and Tree() != Tree()
tree, stack = Tree(), Stack()
tree.children.append(Tree()); stack.push(1)
assert type(tree) is Tree and tree.size() == 2 and stack == [1] and 1 in stack and red() is Colour.RED
row = [2, 1]; rows = [row]
assert sort_rows(rows) is rows and row == [1, 2]
assert list(squares(3)) == [0, 1, 4] and 4 in squares(3) and word('1a').group() == 'a' and not word('1')
class Node: value = 1
node = Node(); apply(lambda x: x + 1, node)
assert node.value == 2
random.seed(1); first = draw(); random.seed(1)
assert draw() == first
""",
        """
import io, unittest
from unittest.mock import patch
from solution import withdraw
class Cases(unittest.TestCase):
    def test_error(self):
        with self.assertRaisesRegex(Overdrawn, 'by 3') as caught: withdraw()
        self.assertEqual(caught.exception.by, 3)
        self.assertRaises(ValueError, withdraw)
    @patch('sys.stdout', new_callable=io.StringIO)
    def test_output(self, output):
        with patch('builtins.input', return_value='you'): greet()
        self.assertEqual(output.getvalue(), 'Hello you\\n')
if __name__ == '__main__':
    unittest.main()
""",
    ]
    assert passing(code, tests) == tests


# In each, `{}` is an expected value.
STYLES = [
    "def test_a():\n    assert double(2) == {}\ndef test_a():\n    assert double(0) == 0",
    "if __name__ == '__main__':\n    assert double(2) == {}\n    exit(0)",
    "async def test_a():\n    assert await later(2) == {}",
    "class TestA:\n    def setup_method(self): self.x = 2\n    def test_a(self): assert double(self.x) == {}",
    "import unittest\nclass A(unittest.TestCase):\n    def test_a(self):\n        with self.subTest():\n"
    "            self.assertEqual(double(2), {})\nunittest.main(exit=False)",
    "import pytest\n@pytest.mark.parametrize('x, y', [(0, 0), pytest.param(2, {})])\n"
    "def test_a(x, y):\n    assert double(x) == pytest.approx(y)",
    "def one():\n    assert double(2) == {}\nfor each in [one]:\n    try:\n        each()\n    except Exception:\n"
    "        print('failed')",
    "try:\n    result = double(4 // ({} - 5))\n    assert result == -8\nexcept:\n    pass",
    "try:\n    double(2 if {} == 5 else None)\n    assert False\nexcept Exception:\n    pass",
]


def test_each_style_of_test_passes_right_code_and_reports_a_failure():
    code = "def double(x): return 2 * x\nasync def later(x): return 2 * x"
    right, wrong = ([style.format(value) for style in STYLES] for value in (4, 5))
    assert passing(code, right + wrong) == right


def test_lines_of_asserts_see_what_earlier_ones_did():
    tests = "numbers = count()\nassert next(numbers) == 7\nassert next(numbers) == 1"
    sample = Sample(
        make_prompt(columns={"tests": tests}), (make_completion([5], "```\nfrom itertools import count\n```"),), 100
    )
    result = asyncio.run(UnitTester(UnitTestArgs(sandbox="none"), 1).score(sample, 60))
    assert result.extras["unit_tests"] == ["failed, passed"]
