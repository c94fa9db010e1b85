"""Time limits that count only the time for which the work itself is to blame."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from groupwise.errors import GroupwiseError

T = TypeVar("T")
_USUAL_TICK = 0.25  # seconds; shorter under a short limit, and longer under a long one, of which hundreds may run


class OutOfTimeError(GroupwiseError):
    pass


async def within(seconds: float, work: Awaitable[T], is_excused: Callable[[], bool]) -> T:
    """Cancels the work once it has used its time. A moment in which it is excused does not count."""
    task, tick = asyncio.ensure_future(work), min(seconds / 20, max(_USUAL_TICK, min(seconds / 300, 1)))
    try:
        while not task.done():
            started, was_excused = time.monotonic(), is_excused()
            await asyncio.wait([task], timeout=tick)
            if not (task.done() or was_excused or is_excused()):
                seconds -= min(time.monotonic() - started, 2 * tick)  # the rest is this process's own delay
                if seconds <= 0:
                    raise OutOfTimeError
        return task.result()
    finally:
        task.cancel()
