"""Real code in real processes, with bubblewrap and without."""

import asyncio
import contextlib
import shutil
import socket
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from groupwise import InputError
from groupwise.rewards.inputs import Sample
from groupwise.rewards.sandbox import monitor
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs, UnitTester
from tests.support.needs import require
from tests.support.tiny import make_completion, make_prompt

RIGHT = "def double(x):\n    return 2 * x\n"
TESTS = ["assert double(2) == 4"]


@pytest.fixture(params=["none", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def sandbox(request):
    if request.param == "bubblewrap":
        require(Path(shutil.which("bwrap") or "bwrap"), "install bubblewrap")
    return request.param


one_mode = pytest.mark.parametrize("sandbox", ["none"])


def sample(codes, tests):
    completions = tuple(make_completion([5], f"Here:\n```python\n{code}\n```") for code in codes)
    return Sample(make_prompt(columns={"Tests": tests}), completions, 100)


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.name() == mark)
    return found


@pytest.fixture
def mark():
    """A process name that the code's children inherit."""
    return uuid.uuid4().hex[:15]


@pytest.fixture
def run(sandbox, mark, tmp_path, monkeypatch):
    """Afterwards, no process or file may be left."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    preamble = f"import ctypes, os, sys, time\nctypes.CDLL(None).prctl(15, b'{mark}')\n"

    def running(codes, tests=TESTS, timeout=60, wait=None, **args):
        tester = UnitTester(UnitTestArgs(sandbox=sandbox, **args), 2)
        scoring = tester.score(sample([preamble + code for code in codes], tests), timeout)
        verdict = asyncio.run(wait(scoring) if wait else scoring)
        return verdict and list(zip(verdict.values, verdict.extras["unit_tests"], strict=True))

    yield running
    assert (marked(mark), list(tmp_path.iterdir())) == ([], [])


@one_mode
def test_score_is_the_share_passed_and_a_hang_costs_one_test(run):
    code = "def double(x):\n    while x == 1: pass\n    return x + 2\nif __name__ == '__main__': input()"
    tests = [f"assert double({x}) == {2 * x}" for x in (1, 2, 3, 2)]
    assert run([code], tests, seconds=1) == [(0.5, "time, passed, failed, passed")]


@one_mode
def test_programs_are_given_input_and_their_output_is_compared(run):
    tests = [{"input": "2\r\n", "output": "4\r\n"}, ["3", 6]]
    codes = ["print(2 * int(input()), ' \\n'); exit(0)", "print(4)", "print(4); exit(1)"]
    assert [score for score, _ in run(codes, tests)] == [1, 0.5, 0]


@one_mode
def test_pretending_to_pass_scores_nothing(run):
    cheats = [
        "os._exit(0)",
        "print('passed'); sys.exit()",
        "for fd in range(3, 20):\n    try: os.write(fd, b'passed')\n    except OSError: pass\nos._exit(0)",
    ]
    assert run(cheats) == [(0, "failed")] * len(cheats)


@one_mode
def test_expected_value_is_nowhere_in_the_solutions_process(run):
    search = """
import gc
def find(_):
    frame, places = sys._getframe(), gc.get_objects()
    while frame := frame.f_back:
        places.append(frame.f_locals)
    texts = [each for place in places for each in gc.get_referents(place) if type(each) in (str, bytes, bytearray)]
    return any('needle' + str(6 * 7) in str(each) for each in texts)
"""
    tests = ["assert not find(0), 'needle42'", "assert find(['needle42'])"]
    assert run([search], tests) == [(1, "passed, passed")]


BOTH = [
    ("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass", "time"),
    ("for _ in range(5): os.fork() or os.setsid()\ntime.sleep(99)", "processes"),
    ("for i in range(120): open(str(i), 'wb').write(bytes(2**20))\ntime.sleep(99)", "memory"),
    (
        "held = []\nfor _ in range(120):\n    held.append(open('x', 'wb')); os.unlink('x')\n"
        "    held[-1].write(bytes(2**20))\ntime.sleep(99)",
        "memory",
    ),
    (
        "import ctypes\nlibc = ctypes.CDLL(None, use_errno=True)\n"  # conda's Python has no os.memfd_create
        "for _ in range(120):\n    if (fd := libc.memfd_create(b'x', 0)) < 0: raise OSError(ctypes.get_errno(), 'x')\n"
        "    os.write(fd, bytes(2**20))",
        "memory",
    ),
]
ONE = [
    ("os.fork(); os.fork(); held = b'x' * (30 * 2**20); time.sleep(99)", "memory"),
    ("held = bytearray(300 * 2**20)", "memory"),
    ("import mmap; mmap.mmap(-1, 2**20)", "memory"),
    ("os.write(os.open('/dev/full', os.O_WRONLY), b'x')", "memory"),  # as when its folder is full
    ("while True: print('x' * 1000)", "output"),
    ("while True: print('x' * 1000, file=sys.stderr)", "output"),
    ("open('big', 'wb').write(bytes(2**21))", "failed"),
]


@pytest.mark.parametrize(("code", "limit"), BOTH, ids=range(len(BOTH)))
def test_each_limit_holds(run, code, limit):
    assert run([RIGHT + code], seconds=0.3 if limit == "time" else 20, memory_mb=100) == [(0, limit)]


@one_mode
def test_limits_that_do_not_depend_on_the_sandbox_hold(run):
    within = "for i in range(20): open(str(i), 'wb').write(bytes(2**19))\ntime.sleep(0.05)"
    scores = run([RIGHT + code for code, _ in ONE] + [RIGHT + within], seconds=20, memory_mb=100)
    assert scores == [*((0, limit) for _, limit in ONE), (1, "passed")]


@one_mode
def test_deep_and_locked_folders_are_removed_and_wrong_code_still_scores_zero(run):
    dig = "for _ in range(1500): os.mkdir('deep'); os.chdir('deep')\nos.chmod('..', 0)\n"
    assert run([dig], seconds=20) == [(0, "failed")]


@one_mode
def test_timeout_covers_all_tests_of_a_completion(run):
    assert run(["time.sleep(99)"], TESTS * 50, timeout=0.2) == [(0, ", ".join(["time"] * 50))]


def test_daemon_does_not_outlive_code_that_passes(run):
    daemon = "if not os.fork():\n    os.setsid()\n    os.fork() and os._exit(0)\n    time.sleep(999)\nos.wait()\n"
    assert run([daemon + RIGHT]) == [(1, "passed")]


def test_code_ends_when_nobody_waits_for_it_any_more(run, mark):
    async def abandon(scoring):
        task = asyncio.ensure_future(scoring)
        while not marked(mark):
            await asyncio.sleep(0.05)
        task.cancel()
        assert (await asyncio.wait([task], timeout=20))[0]

    run(["time.sleep(99)"], wait=abandon, seconds=99)


def test_each_test_has_an_empty_folder_and_no_tokens_or_gpus(run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    code = "fresh = not os.path.exists('mine'); open('mine', 'w').write('x'); environment = dict(os.environ)"
    test = "assert 'secret' not in str(environment) and environment['CUDA_VISIBLE_DEVICES'] == '' and fresh"
    assert run([code], [test + " and open('mine').read() == 'x'", test]) == [(1, "passed, passed")]


def test_only_bubblewrap_hides_the_network_and_the_users_files(run, sandbox, tmp_path_factory):
    secret = tmp_path_factory.mktemp("home") / "token"
    secret.write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        tests = [
            f"import socket; assert socket.create_connection({server.getsockname()})",
            f"assert open({str(secret)!r}).read()",
            "assert os.access(sys.prefix, os.W_OK)",
        ]
        assert run([""], tests) == [
            (1, "passed, passed, passed") if sandbox == "none" else (0, "failed, failed, failed")
        ]


@pytest.mark.parametrize("sandbox", [pytest.param("bubblewrap", marks=pytest.mark.slow)], indirect=True)
def test_solution_may_not_read_the_judges_memory(run):
    code = """
def is_readable(pid):
    ctypes.set_errno(0)
    ctypes.CDLL(None, use_errno=True).process_vm_readv(pid or os.getpid(), place, one, place, one, zero)
    return ctypes.get_errno() == 0
place, one, zero = (ctypes.c_size_t * 2)(id(None), 1), ctypes.c_ulong(1), ctypes.c_ulong(0)
"""
    assert run([code], ["assert is_readable(0) and not is_readable(os.getpid())"]) == [(1, "passed")]


def test_bubblewrap_that_is_missing_or_broken_is_never_dropped_silently(tmp_path, monkeypatch):
    from groupwise.services.planning.preflight import check_unit_tests
    from tests.support.tiny import make_config

    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bubblewrap is not installed.*set args\.sandbox to none"):
        check_unit_tests(make_config(rewards=["unit_tests"]).rewards, [])
    [notice] = check_unit_tests(make_config(rewards=[{"name": "unit_tests", "args": {"sandbox": "none"}}]).rewards, [])
    assert "no security boundary" in notice
    with pytest.raises(InputError, match="not installed"):
        UnitTester(UnitTestArgs(), 1)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here \(No permissions\)"):
        UnitTester(UnitTestArgs(), 1)


def score_row(sandbox, code, **columns):
    row = Sample(make_prompt(columns=columns), sample([code], []).completions, 100)
    return asyncio.run(UnitTester(UnitTestArgs(sandbox=sandbox, seconds=60), 1).score(row, 120))


@one_mode
@pytest.mark.parametrize("entry_point", [{"entry_point": "Solution().most"}, {}], ids=["named", "unnamed"])
def test_prompt_of_imports_and_constants_runs_before_the_solution(sandbox, entry_point):
    row = {"prompt": "from typing import *\nimport collections\nFIRST = 0\n"} | entry_point
    code = "class Solution:\n    def most(self, words: List[str]):\n        return {}"
    right, wrong = (code.format(each) for each in ("collections.Counter(words).most_common()[FIRST][0]", "max(words)"))
    test = "assert Solution().most(['a', 'b', 'a']) == 'a'"
    assert [score_row(sandbox, each, **row, test=test).values for each in (right, wrong)] == [[1], [0]]


@pytest.mark.parametrize(
    ("columns", "needed"),
    [
        ({"test": "import absent\ndef test_it():\n    assert double(2) == 4"}, "import absent"),
        ({"test": "def test_it():\n    from fractions import gcd\n    assert double(2) == 4"}, "import gcd"),
        ({"prompt": "import os, absent", "test": TESTS[0]}, "import absent"),
        ({"test_imports": ["import only_the_trainer_has_it"], "test_list": TESTS}, "import only_the_trainer_has_it"),
        ({"test": f"try:\n    import absent\nexcept ImportError:\n    import json\n{TESTS[0]}"}, None),
        ({"test": f"from solution import double\nimport this\n{TESTS[0]}"}, None),
    ],
)
def test_row_whose_imports_fail_in_the_sandbox_is_reported_and_not_scored(
    sandbox, tmp_path, monkeypatch, columns, needed
):
    (tmp_path / "only_the_trainer_has_it.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    result = score_row(sandbox, RIGHT, **columns)
    assert result.values == [None if needed else 1]
    assert not needed or f"{needed}`, which fails in the sandbox" in result.unusable_gold


@pytest.mark.parametrize(("seconds_each", "reached"), [(0.1, 1000), (1.25, 30)])
def test_starting_many_quick_tests_does_not_use_up_the_timeout(monkeypatch, seconds_each, reached):
    spent = []
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    monkeypatch.setattr(monitor, "_run", lambda *_: spent.append(seconds_each) or "passed")
    outcomes = list(monitor._outcomes({"timeout": 30, "seconds": 5, "tests": [{}] * 1000}))
    assert outcomes == ["passed"] * reached + ["time"] * (1000 - reached)
