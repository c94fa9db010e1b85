"""Runs one completion's tests, each under limits, and kills all that each has started.

A program of its own, which imports little. It reads its job, prints a word for each test, and leaves early when its
input closes. It is the reaper of the tests' processes, so none can leave its tree.
"""

import contextlib
import marshal
import os
import re
import resource
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import psutil

from groupwise.rewards.sandbox.usage import memory_held, remove_folder
from groupwise.runtime.processes import die_with_parent
from groupwise.runtime.reaper import become_reaper, reap_all

_STARTING = 0.25  # seconds of each test that the timeout leaves out, or many quick tests would fail a right solution
_POLL = 0.01
_BUBBLEWRAP_PROCESSES = 2
_OPEN_FILES = 1024
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_TOLERANCE = Decimal("1e-6")

# The sandbox may not see this package, so its modules are sent. It reads no further than a message's end.
_BOOTSTRAP = """
import marshal, os, sys
monitor = int(sys.argv.pop())
def read(count):
    data = bytearray()
    while len(data) < count:
        data += os.read(monitor, count - len(data)) or sys.exit(1)
    return data
def receive():
    return read(int.from_bytes(read(8)))
for name, code in marshal.loads(receive()):
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(monitor, receive)
"""


def _message(value: Any) -> bytes:
    data = marshal.dumps(value)
    return len(data).to_bytes(8) + data


@cache
def _modules(*names: str) -> bytes:
    paths = {f"groupwise.rewards.sandbox.{name}": Path(__file__).with_name(f"{name}.py") for name in names}
    return _message([(name, SourceFileLoader(name, str(path)).get_code(name)) for name, path in paths.items()])


def _restrict(job: dict[str, Any], output_bytes: int) -> None:
    die_with_parent()
    limits = {
        resource.RLIMIT_AS: job["memory_mb"] * 2**20,
        resource.RLIMIT_FSIZE: output_bytes + 1,  # a byte over the limit, so that the monitor sees it passed
        resource.RLIMIT_NOFILE: min(_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def _excess(job: dict[str, Any], scratch: str, judges: int) -> str | None:
    """The limit that the tree as a whole is over. The kernel's own limit on processes does not hold for root."""
    tree, threads, memory = psutil.Process().children(recursive=True), 0, job["memory_mb"] * 2**20
    allowed = job["processes"] + judges + (_BUBBLEWRAP_PROCESSES if job["prefix"] else 0)
    for process in tree[: allowed + 1]:
        with contextlib.suppress(psutil.Error):
            threads += process.num_threads()
    if max(threads, len(tree)) > allowed:
        return "processes"
    return "memory" if memory_held(tree, scratch, memory) > memory else None


def _same_word(given: str, expected: str) -> bool:
    """A fraction is right to six places, or six digits. A whole number must be exact."""
    if given == expected:
        return True
    if "." not in expected or len(given) > 400 or not (_NUMBER.fullmatch(given) and _NUMBER.fullmatch(expected)):
        return False
    number = Decimal(expected)
    scale = Decimal(1) if number == number.to_integral_value() else max(Decimal(1), abs(number))
    return abs(Decimal(given) - number) <= _TOLERANCE * scale


def _same_output(given: str, expected: str, by_words: bool) -> bool:
    if not by_words:
        lines = [[line.rstrip() for line in text.rstrip().splitlines()] for text in (given, expected)]
        return lines[0] == lines[1]
    rows, wanted = ([line.split() for line in text.strip().splitlines()] for text in (given, expected))
    return len(rows) == len(wanted) and all(
        len(row) == len(words) and all(map(_same_word, row, words)) for row, words in zip(rows, wanted, strict=True)
    )


def _environment(home: str) -> dict[str, str]:
    env = {"PATH": "/usr/bin:/bin", "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return env | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}


def _run(job: dict[str, Any], test: dict[str, Any], deadline: float) -> str:
    is_program = "output" in test
    limit = max(job["output_kb"] * 1024, 2 * len(test.get("output", "")))
    messages = _modules("runner") if is_program else _modules("codec", "proxy", "judge", "runner")
    messages += _message((job["prelude"], job["code"], is_program)) + (b"" if is_program else _message(test))
    with contextlib.ExitStack() as stack:
        scratch = tempfile.mkdtemp(prefix="unit-test-", dir=job["folder"])
        stack.callback(remove_folder, scratch)
        given, output, errors = (stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(3))
        given.write(test.get("input", "").encode(errors="replace"))
        given.seek(0)
        # Unlike a file or a pipe, a socket cannot be opened again through /proc.
        ours, theirs = map(stack.enter_context, socket.socketpair())
        process = subprocess.Popen(
            [*job["prefix"], sys.executable, "-sBP", "-c", _BOOTSTRAP, str(theirs.fileno())],
            stdin=given,
            stdout=output,
            stderr=errors,
            pass_fds=[theirs.fileno()],
            cwd=scratch,
            env=_environment("/tmp" if job["prefix"] else scratch),
            start_new_session=True,
            preexec_fn=lambda: _restrict(job, limit),
        )
        theirs.close()
        over, verdict = None, ""
        try:
            ours.settimeout(max(deadline - time.monotonic(), _POLL))
            with contextlib.suppress(OSError):  # the loop below finds out why
                ours.sendall(messages)
            while not over:
                if select.select([sys.stdin], [], [], _POLL)[0]:
                    sys.exit()
                if process.poll() is not None:
                    break
                over = "time" if time.monotonic() > deadline else _excess(job, scratch, 0 if is_program else 1)
        finally:
            reap_all(process.pid)
        if sum(file.seek(0, os.SEEK_END) for file in (output, errors)) > limit:
            return "output"
        for file in (output, errors):
            file.seek(0)
        if over or process.returncode:
            exhausted = (b"MemoryError", b"Cannot allocate memory", b"No space left on device")
            no_memory = errors.read().rstrip().endswith(exhausted)
            return over or ("memory" if no_memory else "failed")
        if is_program:
            right = _same_output(output.read().decode(errors="replace"), test["output"], test["by_words"])
            return "passed" if right else "failed"
        with contextlib.suppress(OSError):
            verdict = ours.recv(16).decode(errors="replace")
        return verdict if verdict in ("passed", "memory") else "failed"


def _outcomes(job: dict[str, Any]) -> Iterator[str]:
    end = time.monotonic() + job["timeout"]
    for test in job["tests"]:
        now = time.monotonic()
        yield (outcome := _run(job, test, min(now + job["seconds"], end)) if now < end else "time")
        end += 0 if outcome == "time" else min(time.monotonic() - now, _STARTING)


def main() -> None:
    become_reaper()
    job = marshal.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8))))
    for outcome in _outcomes(job):
        print(outcome, flush=True)
