"""The lock on a run directory: a lease that its owner renews, and that ends by itself when the owner dies."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from groupwise.errors import InputError, RunError
from groupwise.rundir import liveness
from groupwise.rundir.files import encode, write_whole


class Lease:
    """A trainer's lock on a run directory. Each owner creates the next numbered file, and the highest number holds."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, about, pid = folder, folder.stat(), os.getpid()
        self._owner = {
            "owner": uuid.uuid4().hex,
            "machine": liveness.machine(),
            "pid": pid,
            "started": liveness.start_of(pid),
            "folder": [about.st_dev, about.st_ino],  # which a copy of the run does not share
        }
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
        return max((int(name) for name in os.listdir(self._folder) if name.isdecimal()), default=0)

    def _content(self, heartbeat: float) -> bytes:
        return encode(self._owner | {"heartbeat": heartbeat})

    def _living_holder(self, path: Path) -> dict[str, Any] | None:
        """On this machine, asks the system. Elsewhere, watches for a renewal until the lease would expire."""
        first = None
        deadline = time.monotonic() + liveness.EXPIRES_AFTER
        while time.monotonic() < deadline:
            try:
                holder: dict[str, Any] = json.loads(path.read_bytes())
                heartbeat, where = holder["heartbeat"], holder["machine"]
            except (ValueError, KeyError, TypeError):  # being created, or torn
                time.sleep(0.2)
                continue
            if not heartbeat:
                return None
            if where == self._owner["machine"]:
                lives = liveness.start_of(holder["pid"]) in (holder["started"], -1)
                return holder if lives and holder["folder"] == self._owner["folder"] else None
            if first not in (None, heartbeat):
                return holder
            first = heartbeat
            time.sleep(0.2)
        return None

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
    """Another trainer has taken over the run directory."""
