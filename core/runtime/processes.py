"""Child processes that end with this one, and whose own children end with them."""

import ctypes
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from groupwise.runtime import reaper

_PR_SET_PDEATHSIG = 1

_trees: "weakref.WeakSet[ProcessTree]" = weakref.WeakSet()


class ProcessTree:
    """A command and all its descendants, which are killed when it ends, on `kill`, and when this process ends.

    `process` is the reaper that runs the command. It exits once nothing is left, with the command's exit code.
    """

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any) -> None:
        reading, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb", buffering=0)
        _trees.add(self)
        with os.fdopen(reading, "rb"):
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-IS", reaper.__file__, str(reading), *command],
                pass_fds=[reading, *pass_fds],
                start_new_session=True,
                **options,
            )

    def kill(self) -> None:
        """Returns at once."""
        self._lifeline.close()


def _drop_lifelines() -> None:
    """A forked child's copies would keep the trees alive."""
    for tree in _trees:
        tree._lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends. For one that cannot be a `ProcessTree`, such as a fork."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
