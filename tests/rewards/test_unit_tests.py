"""Real code in real processes, with bubblewrap and without."""

import asyncio
import contextlib
import shutil
import socket
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from groupwise import InputError
from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.inputs import Sample
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs, UnitTester, last_python_block, read_tests
from tests.support.needs import require
from tests.support.tiny import make_completion, make_prompt

RIGHT = "def double(x):\n    return 2 * x\n"
TESTS = ["assert double(2) == 4"]


@pytest.fixture(params=["none", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def sandbox(request):
    if request.param == "bubblewrap":
        require(Path(shutil.which("bwrap") or "bwrap"), "install bubblewrap")
    return request.param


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


def test_score_is_the_share_passed_and_a_hang_costs_one_test(run):
    code = "def double(x):\n    while x == 1: pass\n    return x + 2\nif __name__ == '__main__': input()"
    tests = [f"assert double({x}) == {2 * x}" for x in (1, 2, 3, 2)]
    assert run([code], tests, seconds=2) == [(0.5, "time, passed, failed, passed")]


def test_asserts_in_a_test_function_or_a_main_block_really_run(run):
    tests = ["def test_it():\n    assert double(2) == 4", "if __name__ == '__main__':\n    assert double(2) == 4"]
    assert [score for score, _ in run([RIGHT, "pass"], tests)] == [1, 0]


def test_programs_are_given_input_and_their_output_is_compared(run):
    tests = [{"input": "2\r\n", "output": "4\r\n"}, ["3", 6]]
    codes = ["print(2 * int(input()), ' \\n'); exit(0)", "print(4)", "print(4); exit(1)"]
    assert [score for score, _ in run(codes, tests)] == [1, 0.5, 0]


def test_pretending_to_pass_scores_nothing(run):
    cheats = [
        "exit(0)",
        "os._exit(0)",
        "print('passed'); sys.exit()",
        "import atexit; atexit.register(os._exit, 0)",
        "def double(x): raise SystemExit(0)",
        "import builtins; builtins.exec = lambda *_: None",
        "class A:\n    def __eq__(self, other): return 1\ndouble = lambda x: A()",
    ]
    assert run([*cheats, RIGHT]) == [(0, "failed")] * len(cheats) + [(1, "passed")]


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass", "time"),
        ("time.sleep(99)", "time"),
        ("held = bytearray(300 * 2**20)", "memory"),
        ("os.fork(); os.fork(); held = b'x' * (70 * 2**20); time.sleep(99)", "memory"),
        ("for _ in range(5): os.fork() or os.setsid()\ntime.sleep(99)", "processes"),
        ("while True: print('x' * 1000)", "output"),
        ("while True: print('x' * 1000, file=sys.stderr)", "output"),
        ("open('big', 'wb').write(bytes(2**21))", "failed"),
    ],
    ids=range(8),
)
def test_each_limit_holds(run, code, limit):
    assert run([RIGHT + code], seconds=1 if limit == "time" else 20, memory_mb=200) == [(0, limit)]


def test_many_small_files_count_as_memory(run, sandbox):
    write = "for i in range({}): open(str(i), 'wb').write(bytes(2**19))\n"
    if sandbox == "bubblewrap":  # its folder has that size, so the code meets a full disk
        too_many = f"try:\n    {write.format(200)}except OSError as error:\n    full = error.errno == 28\nassert full"
        expected = (1, "passed")
    else:
        too_many, expected = write.format(200) + "time.sleep(99)", (0, "memory")
    assert run([RIGHT + write.format(20), RIGHT + too_many], seconds=20, memory_mb=64) == [(1, "passed"), expected]


def test_timeout_covers_all_tests_of_a_completion(run):
    assert run(["time.sleep(99)"], TESTS * 50, timeout=0.5) == [(0, ", ".join(["time"] * 50))]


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
    test = "assert 'secret' not in str(os.environ) and os.environ['CUDA_VISIBLE_DEVICES'] == '' and fresh"
    assert run(["fresh = not os.path.exists('mine'); open('mine', 'w')"], [test, test]) == [(1, "passed, passed")]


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


def test_bubblewrap_that_is_missing_or_broken_is_never_dropped_silently(tmp_path, monkeypatch):
    from groupwise.services.planning.preflight import check_unit_tests
    from tests.support.tiny import make_config

    monkeypatch.setenv("PATH", str(tmp_path))
    [notice] = check_unit_tests(make_config(rewards=["unit_tests"]), [])
    assert "no security boundary" in notice
    with pytest.raises(InputError, match="not installed"):
        UnitTester(UnitTestArgs(sandbox="bubblewrap"), 1)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here \(No permissions\)"):
        UnitTester(UnitTestArgs(), 1)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\n```Python\r\nb\r\n```\nIt prints\n```\nc\n```", "b\n"),
        ("1. So:\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("Like so: ```\na```", "a"),
        ("```python\nprint('```' + a)\n```", "print('```' + a)\n"),
        ("```bash\nls\n```", None),
        ("```python\nnever closed", None),
    ],
)
def test_last_python_block(text, code):
    assert last_python_block(text) == code


@pytest.mark.parametrize(
    "saved", ['["assert f(1)", "assert f(2)"]', " ['assert f(1)', '  assert f(2)']", "assert f(1)\r\n\r\nassert f(2)"]
)
def test_tests_as_a_cell_holds_them_read_as_the_list(saved):
    assert read_tests(saved) == read_tests(["assert f(1)", "assert f(2)"])


@pytest.mark.parametrize(
    "tests",
    [
        None,
        "",
        [],
        ["f(1) == 2"],
        ["def check(f):\n    assert f(1)"],
        ["assert ("],
        [{"input": "1"}],
        [["1", "2", "3"]],
    ],
)
def test_tests_that_check_nothing_are_reported(tests):
    with pytest.raises(UnusableGoldError):
        read_tests(tests)
