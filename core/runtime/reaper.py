"""Runs a command, and kills all that it has started when it ends or when a pipe closes.

A program of its own, started by path so that it imports little: `reaper.py PIPE COMMAND...`. Orphans become its
children, so no daemon escapes. It exits with the command's status, or 128 plus the signal that ended it.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def _exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def become_reaper() -> None:
    """Returns in a child process that adopts its orphaned descendants. The parent only passes on its exit code.

    Ray kills an actor's direct children when the actor ends, and the reaper has to outlive that to clean up.
    """
    if reaper := os.fork():
        os._exit(_exit_code(os.waitpid(reaper, 0)[1]))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(root: int) -> None:
    """Sends SIGKILL to every process below `root` that exists now."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    descendants = children.pop(root, [])
    for pid in descendants:
        descendants += children.pop(pid, [])
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def reap_all(group: int) -> None:
    """Kills a reaper's descendants, first those in the process group, and returns once none is left."""
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # none is left, dead or alive
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_descendants(os.getpid())
                os.wait()


def _watch(pipe: int, command: list[str]) -> int:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    os.set_inheritable(pipe, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        leader = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127
    try:
        while pipe not in select.select([pipe, woken], [], [])[0]:
            os.read(woken, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == leader:
                    return _exit_code(ended[1])
        return 128 + signal.SIGKILL
    finally:
        reap_all(leader)


if __name__ == "__main__":
    become_reaper()
    os._exit(_watch(int(sys.argv[1]), sys.argv[2:]))
