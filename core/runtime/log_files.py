"""Keeps log files small and free of secrets, whatever is printed into them."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from groupwise.masking import known

MAX_LOG_BYTES = 2**23
_KEPT_AT_EACH_END = 2**20

_masked_up_to: dict[Path, int] = {}


def shorten(log: Path) -> None:
    """Drops the middle of a log that is over the limit. In place, since its writers hold it open for appending."""
    with contextlib.suppress(OSError), log.open("r+b") as file:
        if (size := file.seek(0, os.SEEK_END)) <= MAX_LOG_BYTES:
            return
        file.seek(size - _KEPT_AT_EACH_END)
        ending = file.read(_KEPT_AT_EACH_END)
        file.truncate(_KEPT_AT_EACH_END)
        with log.open("ab") as appending:
            appending.write(b"\n[Lines were dropped here to keep this log under 8 MiB.]\n" + ending)


def mask_logs(logs: Iterable[Path], *, from_start: bool = False) -> None:
    """Overwrites this process's secrets in what was added to each log since the last call.

    Workers write to their logs directly, since a filter in between would lose the last words of one that crashes.
    """
    secrets = [secret.encode(errors="replace") for secret in known()]
    for log in logs if secrets else ():
        with contextlib.suppress(OSError), log.open("r+b", buffering=0) as file:
            done = _masked_up_to.get(log, 0)
            is_new = from_start or file.seek(0, os.SEEK_END) < done  # it has been shortened
            start = file.seek(0 if is_new else max(done - max(map(len, secrets)), 0))
            text = file.readall()
            for secret in secrets:
                for match in re.finditer(re.escape(secret), text):
                    os.pwrite(file.fileno(), b"*" * len(secret), start + match.start())
            _masked_up_to[log] = start + len(text)


def keep_short(log: Path) -> None:
    """Shortens the log whenever it passes the limit, for as long as this process lives."""

    def watch() -> None:
        while True:
            time.sleep(0.25)
            shorten(log)

    threading.Thread(target=watch, daemon=True).start()
