"""Whether the process that writes a heartbeat still lives. No clock is ever compared with another machine's."""

import os
import socket
import time
from pathlib import Path

import psutil

RENEW_EVERY = 2.0
EXPIRES_AFTER = 30.0


def machine() -> str:
    """Equal only where process ids mean the same: two pods can share a host name, but not a PID namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def start_of(pid: int) -> int | None:
    """In ticks since the boot, which setting the clock does not move. None if no such process runs."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return -1 if psutil.pid_exists(pid) else None  # it is hidden from this user
    return None if state == "Z" else int(fields[18])


class Watch:
    """Times how long values have stayed the same, by this process's own clock."""

    def __init__(self) -> None:
        self._seen: dict[object, tuple[object, float, bool]] = {}

    def unchanged_for(self, key: object, value: object = None) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = value, time.monotonic(), key in self._seen
        return time.monotonic() - self._seen[key][1]

    def has_changed(self, key: object) -> bool:
        return self._seen[key][2]
