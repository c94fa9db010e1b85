"""What every actor has: a log file, an identity, and a heartbeat that shows whether it is getting anywhere."""

import asyncio
import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from groupwise.config.schema import ModelConfig
from groupwise.hub import download_weights

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    node: str
    progress: int  # changes whenever work gets done


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def send_output_to(log: Path) -> None:
    """Redirects this process's output, that of C libraries and of its children included."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()


class Actor:
    """Base of the classes that Ray hosts. Constructors stay cheap, so that the heartbeat answers during `start`."""

    def __init__(self, log: Path) -> None:
        send_output_to(log)

    def _progress(self) -> int | None:
        """A count of work done, or None while starting. Raises if the actor can do no more."""
        return None

    async def download(self, model: ModelConfig) -> None:
        """Before `start`, so that the heartbeat shows the bytes arriving."""
        await asyncio.to_thread(download_weights, model)

    async def heartbeat(self) -> Heartbeat:
        progress = self._progress()
        return Heartbeat(os.getpid(), socket.gethostname(), _footprint() if progress is None else progress)


def _footprint() -> int:
    """Memory held and bytes written, coarsely: it moves during imports, downloads and loading."""
    me, total = psutil.Process(), 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error, AttributeError):
            total += process.memory_info().rss
            total += process.io_counters().write_bytes
    return -(total >> 24)
