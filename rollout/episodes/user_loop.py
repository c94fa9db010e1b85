"""An event loop on a thread of its own for the user's coroutines, so that one which blocks cannot stop the worker."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from groupwise.usercode import user_traceback

_STUCK_AFTER = 1.0  # seconds without an answer, once a call on the loop has run out of time


@dataclass(frozen=True)
class Raised:
    traceback: str

    @property
    def summary(self) -> str:
        """The exception, without the frames."""
        return "\n".join(line for line in self.traceback.splitlines() if not line.startswith(("  ", "Traceback")))


async def _guarded(call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await call()
    except BaseException:  # SystemExit would end the loop, and a caller who cancelled is no longer listening
        return Raised(user_traceback())


class UserLoop:
    """All calls share one loop, since a client that the user's code keeps is bound to it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The call's result, or `Raised`."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_guarded(call), self._loop))

    async def replace_if_stuck(self) -> None:
        """A thread cannot be killed. Later calls get a new one, and those on the old one end by their time limits."""
        loop = self._loop
        try:
            await asyncio.wait_for(self.run(lambda: asyncio.sleep(0)), _STUCK_AFTER)
        except TimeoutError:
            if self._loop is loop:
                self._loop = None

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
