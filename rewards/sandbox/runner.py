"""What starts in the sandbox, for one test: a program alone, or a judge and the solution that it forks.

The solution is forked before the test is read, so its memory holds no expected value, and it closes the monitor's
socket, on which the test comes and the verdict goes.
"""

import ctypes
import errno
import marshal
import os
import struct
import sys
import types
from collections.abc import Callable
from importlib import import_module

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_SHARED_ANONYMOUS = 0x21
# These hold memory that no process is charged with: memfd_create, shmget, semget, msgget, mq_open and mount,
# and then io_uring_setup, fsopen and memfd_secret. Before them stand the architecture and the number of mmap.
_REFUSED_CALLS = {
    "x86_64": (0xC000003E, 9, (319, 29, 64, 68, 240, 165, 425, 430, 447)),
    "aarch64": (0xC00000B7, 222, (279, 194, 190, 186, 180, 40, 425, 430, 447)),
}


def _prctl(*args: object) -> int:
    values = [ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in (*args, 0, 0, 0)[:5]]
    return int(ctypes.CDLL(None).prctl(*values))


def _refuse_uncounted_memory() -> None:
    """A seccomp filter that answers those system calls with ENOMEM."""
    if os.uname().machine not in _REFUSED_CALLS:
        return
    architecture, mmap, numbers = _REFUSED_CALLS[os.uname().machine]
    load, mask, if_equal, if_at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    refuse, allow = (answer, 0, 0, 0x50000 | errno.ENOMEM), (answer, 0, 0, 0x7FFF0000)
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse, (load, 0, 0, 0)]
    steps += [(if_at_least, 0, 1, 0x40000000), refuse]  # x32 numbers the same calls from there
    for number in numbers:
        steps += [(if_equal, 0, 1, number), refuse]
    # Shared anonymous memory stays whole while one page of it is mapped. The flags are mmap's fourth argument.
    steps += [(if_equal, 0, 4, mmap), (load, 0, 0, 40), (mask, 0, 0, _SHARED_ANONYMOUS)]
    steps += [(if_equal, 0, 1, _SHARED_ANONYMOUS), refuse]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*steps, allow]))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, 2, struct.pack("HP", len(steps) + 1, ctypes.addressof(program)))


def _load(name: str, prelude: str, code: str) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    sys.path.insert(0, "")
    exec(prelude, vars(module))
    exec(compile(code, "solution.py", "exec"), vars(module))


def _function(name: str) -> object:
    module = sys.modules["solution"]
    return getattr(module.Solution() if hasattr(getattr(module, "Solution", None), name) else module, name)


def _serve_solution(reading: int, writing: int) -> None:
    from groupwise.rewards.sandbox.proxy import Peer

    peer = Peer(reading, writing, is_judge=False)
    peer.operations |= {
        "load": lambda prelude, code: _load("solution", prelude, code),
        "global": lambda name: getattr(sys.modules["solution"], name),
        "function": _function,
        "seed": lambda module, args: import_module(module).seed(*args),
    }
    peer.serve()


def _judge(reading: int, writing: int, receive: Callable[[], bytes], prelude: str, code: str) -> str:
    from groupwise.rewards.sandbox.judge import passes_call, passes_script
    from groupwise.rewards.sandbox.proxy import Peer

    peer, test = Peer(reading, writing, is_judge=True), marshal.loads(receive())
    try:
        peer.request("load", prelude, code)
        return "passed" if (passes_script if "script" in test else passes_call)(peer, test) else "failed"
    except BaseException as error:
        exhausted = (errno.ENOMEM, errno.ENOSPC)  # its files count as memory, and may fill up before the monitor looks
        no_memory = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in exhausted)
        return "memory" if no_memory else "failed"


def main(monitor: int, receive: Callable[[], bytes]) -> None:
    """`receive` reads the monitor's next message."""
    _refuse_uncounted_memory()
    sys.set_int_max_str_digits(0)
    prelude, code, is_program = marshal.loads(receive())
    if is_program:
        os.close(monitor)
        _load("__main__", prelude, code)
        return
    _prctl(_PR_SET_DUMPABLE, 0)  # the solution may then neither trace the judge nor read its memory
    (requests, to_solution), (replies, to_judge) = os.pipe(), os.pipe()
    is_judge = os.fork() != 0
    for descriptor in (requests, to_judge) if is_judge else (monitor, replies, to_solution):
        os.close(descriptor)
    if is_judge:
        os.write(monitor, _judge(replies, to_solution, receive, prelude, code).encode())
    else:
        _prctl(_PR_SET_DUMPABLE, 1)  # for the monitor to measure it
        _serve_solution(requests, to_judge)
    os._exit(0)
