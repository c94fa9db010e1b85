"""The `unit_tests` reward: the share of a row's tests that the completion's code passes."""

import asyncio
import marshal
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from groupwise.config.marks import Mark
from groupwise.config.section import Section, suggest
from groupwise.data.tables import column_key
from groupwise.errors import InputError
from groupwise.rewards.answers import UnusableGoldError
from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.rewards.sandbox.blocks import contest_prelude, solution_code
from groupwise.rewards.sandbox.rows import TEST_COLUMNS, Suite, read_suite, reference_solution
from groupwise.runtime.reaper import kill_descendants

__all__ = ["WITHOUT_BUBBLEWRAP", "UnitTestArgs", "UnitTester", "bubblewrap", "check_columns", "reference_solution"]

WITHOUT_BUBBLEWRAP = (
    "unit_tests runs the model's code without bubblewrap, so it is no security boundary: the code can use the "
    "network, and read and change whatever this user can."
)
# Importing `groupwise` takes a second, so the monitor gets a package that has the same path and runs no code.
_MONITOR = f"""
import sys
sys.modules["groupwise"] = package = type(sys)("groupwise")
package.__path__ = [{str(Path(__file__).parents[2])!r}]
from {__package__}.monitor import main
main()
"""
# As a program, it passes a test with no output if the statement that is its input can be run.
_TRY_IMPORT = "import io, sys\nsys.stdout = io.StringIO()\nexec(input(), {})"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_GRACE = 30.0  # seconds for the monitor to start, and to clear up


class UnitTestArgs(Section):
    """The `args` of the `unit_tests` reward."""

    column: str = "tests"  # which stands for the public data sets' own columns too
    seconds: PositiveFloat = 5.0
    memory_mb: int = Field(default=1024, ge=64)
    processes: PositiveInt = 16
    output_kb: PositiveInt = 1024
    sandbox: Annotated[Literal["auto", "bubblewrap", "none"], Mark.FREE] = "auto"


def check_columns(args: UnitTestArgs, columns: list[str]) -> None:
    """Raises `InputError` if data with these columns holds no tests."""
    names = {column_key(args.column), column_key(args.column.partition(".")[0])}
    if column_key(args.column) == "tests":
        names.update(*TEST_COLUMNS)
    if not names & set(map(column_key, columns)):
        raise InputError(
            f"unit_tests: the data has no column '{args.column}' (args.column); {suggest(args.column, columns)}"
        )


def bubblewrap(args: UnitTestArgs) -> list[str]:
    """What goes before the command; nothing if the user goes without. Raises `InputError` if it cannot be had."""
    if args.sandbox == "none":
        return []
    if not (program := shutil.which("bwrap")):
        raise InputError(
            "unit_tests: bubblewrap is not installed, so the model's code would run with this user's rights; install "
            "it (apt install bubblewrap), or set args.sandbox to none, which is no security boundary"
        )
    command = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
    command += ["--dev-bind", "/dev/full", "/dev/zero"]  # it reads the same, and cannot be mapped as shared memory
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


def _links(path: Path) -> list[str]:
    """The installations that the interpreter's links lead through."""
    if not path.is_symlink():
        return []
    target = path.parent / path.readlink()
    return [*(str(parent) for parent in target.parents[1:2] if parent != Path("/")), *_links(target)]


class UnitTester:
    """Runs each completion's code against its row's tests, in a sandbox."""

    def __init__(self, args: UnitTestArgs, at_once: int) -> None:
        self._args, self._prefix = args, bubblewrap(args)
        self._slots = asyncio.Semaphore(at_once)
        self._importable: dict[str, bool] = {}
        self.attempts = 0

    async def score(self, sample: Sample, timeout: float) -> RewardResult:
        """`timeout` is for all the tests of one completion; those that it does not reach fail."""
        try:
            suite = read_suite(sample.prompt.columns, self._args.column)
            await self._check_imports(suite)
        except UnusableGoldError as error:
            return RewardResult([None] * len(sample.completions), unusable_gold=str(error))
        codes = [solution_code(text, suite.subjects, suite.stub) for text in sample.tagged_texts]
        distinct = [code for code in dict.fromkeys(codes) if code]
        results = await asyncio.gather(*(self._run(code, suite, timeout) for code in distinct))
        by_code = dict(zip(distinct, results, strict=True))
        outcomes = [by_code[code] if code else ["no code"] for code in codes]
        return RewardResult(
            [outcome.count("passed") / len(suite.tests) if isinstance(outcome, list) else None for outcome in outcomes],
            errors={index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, str)},
            extras={"unit_tests": [", ".join(outcome) if isinstance(outcome, list) else None for outcome in outcomes]},
        )

    async def _check_imports(self, suite: Suite) -> None:
        """Tries them in the sandbox, whose Python does not see all that this one does."""
        if untried := [statement for statement in suite.imports if statement not in self._importable]:
            tests = [{"input": statement, "output": "", "by_words": False} for statement in untried]
            trial = Suite(tests, frozenset(), prelude="", stub="", is_contest=False)
            outcomes = await self._run(_TRY_IMPORT, trial, len(tests) * self._args.seconds)
            if isinstance(outcomes, str):  # the sandbox's fault, which the tests themselves will meet and report
                return
            for statement, outcome in zip(untried, outcomes, strict=False):
                if outcome != "time":  # which may be the machine's load
                    self._importable[statement] = outcome == "passed"
        for statement in suite.imports:
            if not self._importable.get(statement):
                how = "fails" if statement in self._importable else "takes longer than args.seconds"
                raise UnusableGoldError(f"the tests need `{statement:.80}`, which {how} in the sandbox")

    async def _run(self, code: str, suite: Suite, timeout: float) -> list[str] | str:
        """Each test's outcome, or why the tests could not be run."""
        prelude = f"{suite.prelude}\n{contest_prelude(code) if suite.is_contest else ''}"
        job = self._args.model_dump() | {"code": code, "prelude": prelude, "tests": suite.tests, "timeout": timeout}
        job |= {"prefix": self._prefix, "folder": tempfile.gettempdir()}
        # The monitor gets next to no environment either: the code that it runs can read it.
        env = {key: os.environ[key] for key in ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH") if key in os.environ}
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        async with self._slots:
            message = marshal.dumps(job)
            monitor: Any = await asyncio.create_subprocess_exec(
                sys.executable, "-Pc", _MONITOR, env=env, start_new_session=True, **pipes
            )
            report = b""
            try:
                monitor.stdin.write(len(message).to_bytes(8) + message)
                while outcome := await asyncio.wait_for(monitor.stdout.readline(), timeout + _GRACE):
                    report += outcome
                    self.attempts += 1
            except TimeoutError:
                kill_descendants(monitor.pid)
                report = b""
                self.attempts += 1
            finally:
                monitor.stdin.close()  # which tells it to clear up and leave, as this process's death would
                complaint = (await monitor.stderr.read()).decode(errors="replace").strip()
                await monitor.wait()
        return f"could not run the tests: {complaint[-1000:]}" if complaint else report.decode().split() or ["failed"]
