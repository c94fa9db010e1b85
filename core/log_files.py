"""Keeps log files small, whatever is printed into them."""

import contextlib
import os
import threading
import time
from pathlib import Path

MAX_LOG_BYTES = 2**23
_KEPT_AT_EACH_END = 2**20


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


def keep_short(log: Path) -> None:
    """For as long as this process lives."""

    def watch() -> None:
        while True:
            time.sleep(0.25)
            shorten(log)

    threading.Thread(target=watch, daemon=True).start()
