"""The lock on a run directory: a lease that its owner renews, and that ends by itself when the owner dies."""

import json
import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from groupwise.errors import InputError, RunError
from groupwise.rundir.files import encode, write_whole

RENEW_EVERY = 2.0
EXPIRES_AFTER = 30.0


def _machine() -> str:
    """Equal only where process ids mean the same: two pods can share a host name, but not a PID namespace."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace.readlink() if namespace.is_symlink() else ''}"


class Lease:
    """Each owner creates the next numbered file, which only one contender can; the highest number holds."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        me = psutil.Process()
        self._owner = {"owner": uuid.uuid4().hex, "machine": _machine(), "pid": me.pid, "started": me.create_time()}
        number = self._highest()
        if number and (holder := self._living_holder(folder / str(number))):
            host = holder["machine"].split()[0]
            raise InputError(
                f"{folder.parent} is in use by a running trainer (process {holder['pid']} on {host}); "
                "stop that one, or choose another output_dir"
            )
        self._path = folder / str(number + 1)
        try:
            with self._path.open("xb") as file:
                file.write(self._content(time.time()))
        except FileExistsError:
            raise InputError(f"another trainer has just started in {folder.parent}") from None

    def _highest(self) -> int:
        return max((int(name) for name in os.listdir(self._folder) if name.isdigit()), default=0)

    def _content(self, heartbeat: float) -> bytes:
        return encode(self._owner | {"heartbeat": heartbeat})

    @staticmethod
    def _living_holder(path: Path) -> dict[str, Any] | None:
        """On this machine, asks the system. Elsewhere, watches for a renewal until the lease would expire."""
        first = None
        deadline = time.monotonic() + EXPIRES_AFTER
        while True:
            try:
                holder: dict[str, Any] = json.loads(path.read_bytes())
            except ValueError:  # being created, or torn
                holder = {"machine": "", "heartbeat": path.stat().st_mtime}
            if holder["heartbeat"] and holder["machine"] == _machine():
                return holder if _is_running(holder["pid"], holder["started"]) else None
            if holder["machine"] and first is not None and holder["heartbeat"] not in (first, 0):
                return holder
            if time.time() - holder["heartbeat"] > EXPIRES_AFTER or time.monotonic() > deadline:
                return None
            first = holder["heartbeat"]
            time.sleep(0.2)

    def check(self) -> None:
        """Call before each commit."""
        if self._highest() != int(self._path.name):
            raise LeaseLostError(f"another trainer has taken over {self._folder.parent}")

    def renew(self) -> None:
        self.check()
        write_whole(self._path, self._content(time.time()))

    def release(self) -> None:
        write_whole(self._path, self._content(0))


class LeaseLostError(RunError):
    pass


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 1 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
