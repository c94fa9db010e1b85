"""Runs one completion's tests, each under limits, and kills all that each has started.

A program of its own, started by path so that it imports little. It reads a line of JSON, prints a word for each test,
and leaves early when its input closes. Orphans become its children, so no process can slip out of its tree.
"""

import contextlib
import ctypes
import json
import os
import resource
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL = 0.01
_BUBBLEWRAP_PROCESSES = 2

# An assertion passes only if this gets to write the proof, which leaving early or printing cannot do.
_RUNNER = """
import ast, json, os, sys, types

def run(write=os.write, leave=os._exit, exec=exec, stranger=object()):
    with open(int(sys.argv.pop())) as file:
        job = json.load(file)
    module = types.ModuleType("solution" if job["assertion"] else "__main__")
    sys.modules[module.__name__] = module
    if not job["assertion"]:
        return exec(compile(job["code"], "solution.py", "exec"), vars(module))

    def indifferent(value, depth=0):
        if type(value) in (list, tuple, set, dict):
            members = value.values() if type(value) is dict else value
            return depth < 4 and any(indifferent(each, depth + 1) for each in members)
        try:
            return bool(value == stranger)
        except Exception:
            return False

    def honest(value):
        assert not indifferent(value), "this equals anything"
        return value

    def checked(node):
        return ast.Call(ast.Name("__honest__", ast.Load()), [node], [])

    tree = ast.parse(job["assertion"])
    for node in [each for each in ast.walk(tree) if isinstance(each, ast.Compare)]:
        node.left, node.comparators = checked(node.left), [checked(each) for each in node.comparators]
    test = compile(ast.fix_missing_locations(tree), "test.py", "exec")
    proof, output = job.pop("proof").encode(), os.dup(1)
    exec(compile(job.pop("code"), "solution.py", "exec"), vars(module))
    module.__honest__, module.__name__ = honest, "__main__"
    exec(test, vars(module))
    write(output, proof)
    leave(0)

run()
"""


def _restrict(job: dict[str, Any]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A byte over the limit, so that the warden sees it passed.
    limits = {resource.RLIMIT_AS: job["memory_mb"] * 2**20, resource.RLIMIT_FSIZE: job["output_kb"] * 1024 + 1}
    for kind, limit in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (limit, limit))


def _excess(job: dict[str, Any], scratch: str) -> str | None:
    """The limit that the tree as a whole is over. The kernel's own limit on processes does not hold for root."""
    tree, threads, held = psutil.Process().children(recursive=True), 0, 0
    allowed = job["processes"] + _BUBBLEWRAP_PROCESSES * bool(job["prefix"])
    for process in tree[: allowed + 1]:
        with contextlib.suppress(psutil.Error):
            threads += process.num_threads()
            held += process.memory_full_info().pss
    for folder, _, names in os.walk(scratch):
        with contextlib.suppress(OSError):
            held += sum(max(os.lstat(Path(folder, name)).st_size, 4096) for name in names)
    return "processes" if max(threads, len(tree)) > allowed else "memory" if held > job["memory_mb"] * 2**20 else None


def _kill_everything(leader: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    while True:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        leader.wait()
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:  # none is left, dead or alive
            return


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _run(job: dict[str, Any], test: dict[str, str], deadline: float) -> str:
    proof, limit = secrets.token_hex(16), job["output_kb"] * 1024
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="unit-test-", dir=job["folder"]))
        task, given, output, errors = (stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(4))
        task.write(json.dumps({"code": job["code"], "assertion": test.get("assertion"), "proof": proof}).encode())
        given.write(test.get("input", "").encode(errors="replace"))
        for file in (task, given):
            file.seek(0)
        home = "/tmp" if job["prefix"] else scratch
        env = {"PATH": "/usr/bin:/bin", "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        env |= {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        process = subprocess.Popen(
            [*job["prefix"], sys.executable, "-sB", "-c", _RUNNER, str(task.fileno())],
            stdin=given,
            stdout=output,
            stderr=errors,
            pass_fds=[task.fileno()],
            cwd=scratch,
            env=env,
            start_new_session=True,
            preexec_fn=lambda: _restrict(job),
        )
        over = None
        try:
            while not over and process.poll() is None:
                if select.select([sys.stdin], [], [], _POLL)[0]:
                    sys.exit()
                over = "time" if time.monotonic() > deadline else _excess(job, scratch)
        finally:
            _kill_everything(process)
        if sum(file.seek(0, os.SEEK_END) for file in (output, errors)) > limit:
            return "output"
        for file in (output, errors):
            file.seek(0)
        text = output.read().decode(errors="replace")
        if over or process.returncode:
            return over or ("memory" if errors.read().rstrip().endswith(b"MemoryError") else "failed")
    right = proof in text if "assertion" in test else _lines(text) == _lines(test["output"])
    return "passed" if right else "failed"


def main() -> None:
    if os.fork():  # Ray kills an actor's own children, and this one has to clear up
        os.wait()
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    job = json.loads(sys.stdin.buffer.readline())
    end = time.monotonic() + job["timeout"]
    for test in job["tests"]:
        now = time.monotonic()
        print(_run(job, test, min(now + job["seconds"], end)) if now < end else "time", flush=True)


if __name__ == "__main__":
    main()
