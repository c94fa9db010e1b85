"""The pool of killable processes: however a call ends, nothing that it started is left."""

import asyncio
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from groupwise.runtime.pool import ProcessEndedError, ProcessPool
from groupwise.runtime.rpc import Server

# Prints the id of a process that has a session of its own and whose parent has ended.
START_DAEMON = ["sh", "-c", "setsid sleep 60 >/dev/null & echo $!"]


def evaluate(pool, code, **options):
    return pool.call(lambda _: eval(code), **options)


def has_ended(pid, seconds):
    return not psutil.pid_exists(pid) or not psutil.wait_procs([psutil.Process(pid)], seconds)[1]


@pytest.fixture
def pool():
    pool = ProcessPool(1, Server)
    yield pool
    pool.close()


@pytest.mark.parametrize("ending", ["timeout", "exit", "cancel", "close"])
def test_daemon_ends_with_the_process_that_started_it(pool, ending):
    async def run():
        daemon = int(await evaluate(pool, f"__import__('subprocess').check_output({START_DAEMON})"))
        assert not has_ended(daemon, 0)
        if ending == "timeout":
            with pytest.raises(TimeoutError):
                await evaluate(pool, "sum(iter(int, 1))", timeout=0.1)
        elif ending == "exit":
            with pytest.raises(ProcessEndedError, match="exit code 3"):
                await evaluate(pool, "__import__('os')._exit(3)")
        elif ending == "cancel":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(evaluate(pool, "sum(iter(int, 1))"), 0.1)
        else:
            pool.close()
        return daemon

    assert has_ended(asyncio.run(run()), 5 if ending == "cancel" else 0)


def test_process_that_is_killed_while_idle_costs_no_call(pool):
    async def run():
        first = await evaluate(pool, "__import__('os').getpid()")
        reaper = psutil.Process(first).parent().parent()
        os.kill(first, signal.SIGKILL)
        while reaper.is_running():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return first, await evaluate(pool, "__import__('os').getpid()")

    first, second = asyncio.run(run())
    assert first != second


def test_reply_that_came_in_time_counts_though_the_callers_loop_was_blocked(pool):
    async def run():
        await pool.start()
        asyncio.get_running_loop().call_soon(select.select, [], [], [], 1)
        return await evaluate(pool, "1 + 1", timeout=0.5)

    assert asyncio.run(run()) == 2


def test_daemon_ends_when_the_owner_is_killed_though_a_fork_of_the_owner_lives_on():
    owner = f"""
import os, subprocess, sys
from groupwise.runtime.processes import ProcessTree
tree = ProcessTree(["sh", "-c", {START_DAEMON[2]!r} + "; sleep 60"], stdout=subprocess.PIPE)
daemon = int(tree.process.stdout.readline())
if not os.fork():
    print(daemon, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", owner], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        daemon = int(process.stdout.readline())
        assert not has_ended(daemon, 0)
        process.kill()
        assert has_ended(daemon, 5)
