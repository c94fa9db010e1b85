"""Child processes that end with this one, and whose own children end with them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_REAPER = str(Path(__file__).with_name("reaper.py"))


class ProcessTree:
    """A command under the reaper. `process` ends once nothing of it is left."""

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any) -> None:
        reading, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb")
        with os.fdopen(reading, "rb"):
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-IS", _REAPER, str(reading), *command],
                pass_fds=[reading, *pass_fds],
                start_new_session=True,
                **options,
            )

    def kill(self) -> None:
        """Returns at once."""
        self._lifeline.close()
