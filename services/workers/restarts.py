"""Starts again what is lost, a worker or the group of learners, until the restart budget is spent."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from groupwise.config.schema import RecoveryConfig
from groupwise.errors import InputError, RunError
from groupwise.models.hub import HubError
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.workers.handle import OutageError, UnplacedError, WorkerLostError

T = TypeVar("T")


@contextlib.contextmanager
def starting(name: str, *, replacing: bool) -> Iterator[None]:
    """Wraps a worker's start. An `InputError` ends the run at first, but counts as a loss for a replacement."""
    try:
        yield
    except InputError as error:
        if not replacing:
            raise
        kind = OutageError if isinstance(error, HubError) else WorkerLostError
        raise kind(f"{name} could not start: {error}", raised=True) from None


class Restarts:
    """Restarts lost workers, and counts the restarts against `recovery.max_restarts`."""

    def __init__(self, settings: RecoveryConfig, run_logger: RunLogger, step: Callable[[], int]) -> None:
        self.count = 0  # of all workers, in this start of the run
        self._max_restarts, self._run_logger, self._step = settings.max_restarts, run_logger, step
        self._losses: dict[str, list[WorkerLostError]] = defaultdict(list)
        self._furthest_step = 0
        self._outage_seconds = 60 * settings.outage_minutes
        self.outages: dict[str, str] = {}  # why a worker waits before it tries to start again

    async def keep_running(
        self,
        name: str,
        attempt: Callable[[float | None], Awaitable[T]],
        *,
        has_started: Callable[[], bool],
        remedy: str,
        details: dict[str, str],
    ) -> T:
        """Calls `attempt` until it does not raise `WorkerLostError`. Its argument is the time of the last loss.

        An error in a worker's own code ends the run at once if no such worker `has_started`.
        """
        lost_at = down_since = None
        while True:
            try:
                return await attempt(lost_at)
            except OutageError as outage:
                if down_since is None:
                    self._run_logger.event("outage", f"{outage}; trying again.", show=True, **details)
                await self._wait_out(name, outage, down_since := down_since or time.monotonic())
            except WorkerLostError as loss:
                if loss.raised and not has_started():
                    raise RunError(str(loss)) from None
                lost_at, down_since = time.monotonic(), None
                self._charge(name, loss)
                self._run_logger.event("worker_lost", f"{loss}; {remedy}.", show=True, **details)

    async def _wait_out(self, name: str, outage: OutageError, since: float) -> None:
        if (lasted := time.monotonic() - since) >= self._outage_seconds:
            raise RunError(f"{outage}; gave up after {lasted:.0f} s (recovery.outage_minutes)")
        self.outages[name] = str(outage)
        try:
            await asyncio.sleep(min(1 + lasted / 2, 30))
        finally:
            del self.outages[name]

    def _charge(self, name: str, loss: WorkerLostError) -> None:
        """Counts a restart, or fails the run with the error that began the trouble."""
        if (step := self._step()) > self._furthest_step:  # only a step never reached before refills the budget
            self._furthest_step = step
            self._losses.clear()
        if isinstance(loss, UnplacedError):  # timeouts.capacity bounds these
            return
        losses = self._losses[name]
        losses.append(loss)
        if len(losses) > self._max_restarts:
            first = next((loss for loss in losses if loss.raised), losses[0])
            raise RunError(
                f"{first}; gave up after {len(losses) - 1} restarts without a new step (recovery.max_restarts)"
            )
        self.count += 1
