"""The `unit_tests` reward: the share of a row's tests that the completion's code passes."""

import ast
import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from groupwise.config.section import Section
from groupwise.config.task import Reward
from groupwise.data.tables import column_key
from groupwise.errors import InputError
from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.inputs import RewardResult, Sample

WITHOUT_BUBBLEWRAP = (
    "unit_tests runs the model's code without bubblewrap, so it is no security boundary: the code can use the "
    "network, and read and change whatever this user can."
)
_WARDEN = Path(__file__).with_name("warden.py")
_FENCED = re.compile(r"(?<!`)(```+)[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*\1|\1[ \t]*$)", re.DOTALL | re.MULTILINE)
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_GRACE = 30.0  # seconds for the warden to start, and to clear up

Test = dict[str, str]  # {"assertion": ...}, or {"input": ..., "output": ...}


class UnitTestArgs(Section):
    column: str = "tests"
    seconds: PositiveFloat = 5.0
    memory_mb: int = Field(default=1024, ge=64)
    processes: PositiveInt = 16
    output_kb: PositiveInt = 1024
    sandbox: Literal["auto", "bubblewrap", "none"] = "auto"


def last_python_block(text: str) -> str | None:
    """Blocks that name no language count only if none names Python: they often show output."""
    blocks = [(language.lower(), code) for _, language, code in _FENCED.findall(text.replace("\r\n", "\n"))]
    chosen = [code for language, code in blocks if language in ("python", "python3", "py")]
    chosen = chosen or [code for language, code in blocks if not language]
    return textwrap.dedent(chosen[-1]) if chosen else None


def read_tests(value: Any) -> list[Test]:
    if isinstance(value, str):  # a list as a CSV cell holds it, or lines of code
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                value = ast.literal_eval(value.strip())
    if isinstance(value, str):
        value = _statements(value)
    if isinstance(value, dict) and isinstance(value.get("inputs"), list) and isinstance(value.get("outputs"), list):
        if len(value["inputs"]) != len(value["outputs"]):
            raise UnusableGoldError("the tests have unequal numbers of inputs and outputs")
        value = list(zip(value["inputs"], value["outputs"], strict=True))
    if not isinstance(value, list) or not value:
        raise UnusableGoldError(f"the tests should be a list of asserts, or of inputs and outputs, not {value!r:.60}")
    return [_test(each) for each in value]


def _parsed(code: str) -> ast.Module:
    try:
        return ast.parse(textwrap.dedent(code).strip())
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UnusableGoldError(f"the test {code!r:.60} is not Python: {error}") from None


def _statements(code: str) -> list[str]:
    """Each assert is a test, after whatever else stands before it. With any other ending, the whole is one."""
    body, tests, before = _parsed(code).body, [], ""
    for statement in body:
        if isinstance(statement, ast.Assert):
            tests.append(before + ast.unparse(statement))
        else:
            before += ast.unparse(statement) + "\n"
    return tests if not body or isinstance(body[-1], ast.Assert) else [code]


def _assertion(code: str) -> str:
    """Refuses a test that any code would pass. A `test_` function that nothing calls is called, as pytest would."""
    tree = _parsed(code)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unused = [
        each
        for each in tree.body
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and each.name not in used
    ]
    called = [e for e in unused if isinstance(e, ast.FunctionDef) and e.name.startswith("test") and not e.args.args]
    running = (node for each in tree.body if each in called or each not in unused for node in ast.walk(each))
    if not any(isinstance(node, ast.Assert) or "assert" in str(getattr(node, "attr", "")) for node in running):
        raise UnusableGoldError(f"the test {code!r:.60} runs no assert")
    return "\n".join([ast.unparse(tree), *(f"{each.name}()" for each in called)])


def _test(value: Any) -> Test:
    if isinstance(value, str):
        return {"assertion": _assertion(value)}
    pair = [value.get("input"), value.get("output")] if isinstance(value, dict) else value
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(isinstance(e, str | int | float) for e in pair):
        raise UnusableGoldError(f"a test should be an assert, or an input and an output as text, not {value!r:.60}")
    return {"input": str(pair[0]), "output": str(pair[1])}


def bubblewrap(args: UnitTestArgs) -> list[str]:
    """What goes before the command, or nothing. Raises `InputError` if bubblewrap is wanted and cannot be had."""
    program = shutil.which("bwrap")
    if args.sandbox == "none" or (args.sandbox == "auto" and not program):
        return []
    if not program:
        raise InputError("unit_tests: bubblewrap is not installed; install it, or set args.sandbox to none")
    command = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--size", str(args.memory_mb * 2**20), "--tmpfs", folder]
    # Python, and not the home folder, the data or the run.
    for path in dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix, *_links(Path(sys.executable))]):
        command += ["--ro-bind-try", path, path]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    trial = subprocess.run([*command, sys.executable, "-I", "-c", ""], capture_output=True, text=True, timeout=60)
    if trial.returncode:
        raise InputError(
            f"unit_tests: bubblewrap does not work here ({trial.stderr.strip():.200}); allow user namespaces, or set "
            "args.sandbox to none, which is no security boundary"
        )
    return command


def require_sandbox(reward: Reward) -> Reward:
    """If the driver has bubblewrap, and so gave no warning, a worker on another node must not go without."""
    args = reward.args or {}
    if reward.name != "unit_tests" or args.get("sandbox", "auto") != "auto" or not shutil.which("bwrap"):
        return reward
    return reward.model_copy(update={"args": args | {"sandbox": "bubblewrap"}})


def _links(path: Path) -> list[str]:
    """The installations that the interpreter's links lead through."""
    if not path.is_symlink():
        return []
    target = path.parent / path.readlink()
    return [*(str(each) for each in target.parents[1:2] if each != Path("/")), *_links(target)]


class UnitTester:
    def __init__(self, args: UnitTestArgs, at_once: int) -> None:
        self._args, self._prefix = args, bubblewrap(args)
        self._slots = asyncio.Semaphore(at_once)
        self.attempts = 0

    async def score(self, sample: Sample, timeout: float) -> RewardResult:
        """`timeout` is for all the tests of one completion; those that it does not reach fail."""
        columns = {column_key(name): value for name, value in sample.prompt.columns.items()}
        try:
            tests = read_tests(columns.get(column_key(self._args.column)))
        except UnusableGoldError as error:
            return RewardResult([None] * len(sample.completions), unusable_gold=str(error))
        codes = [last_python_block(text) for text in sample.texts]
        distinct = [code for code in dict.fromkeys(codes) if code]
        results = await asyncio.gather(*(self._run(code, tests, timeout) for code in distinct))
        by_code = dict(zip(distinct, results, strict=True))
        outcomes = [by_code[code] if code else ["no code"] for code in codes]
        return RewardResult(
            [each.count("passed") / len(tests) if isinstance(each, list) else None for each in outcomes],
            errors={index: each for index, each in enumerate(outcomes) if isinstance(each, str)},
            extras={"unit_tests": [", ".join(each) if isinstance(each, list) else None for each in outcomes]},
        )

    async def _run(self, code: str, tests: list[Test], timeout: float) -> list[str] | str:
        """Each test's outcome, or why the tests could not be run."""
        job = self._args.model_dump() | {"code": code, "tests": tests, "timeout": timeout, "prefix": self._prefix}
        # The warden gets next to no environment either: the code that it runs can read it.
        env = {key: os.environ[key] for key in ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH") if key in os.environ}
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        async with self._slots:
            warden: Any = await asyncio.create_subprocess_exec(
                sys.executable, "-P", _WARDEN, env=env, start_new_session=True, **pipes
            )
            try:
                warden.stdin.write(json.dumps(job | {"folder": tempfile.gettempdir()}).encode() + b"\n")
                report = await asyncio.wait_for(warden.stdout.read(), timeout + _GRACE)
            except TimeoutError:
                os.killpg(warden.pid, signal.SIGKILL)
                report = b""
            finally:
                warden.stdin.close()  # which tells it to clear up and leave, as this process's death would
                self.attempts += 1
                complaint = (await warden.stderr.read()).decode(errors="replace").strip()
                await warden.wait()
        return f"could not run the tests: {complaint[-1000:]}" if complaint else report.decode().split() or ["failed"]

    async def close(self) -> None: ...
