"""Learner and sampler on one GPU. The learner keeps its state there; the rest of the memory is whoever's turn it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from groupwise.rollout.actor import RolloutActor
from groupwise.services.workers.handle import WorkerHandle, WorkerLostError


class Colocation:
    def __init__(self, samplers: Callable[[], Sequence[WorkerHandle[RolloutActor]]], *, colocated: bool) -> None:
        self._samplers, self._colocated = samplers, colocated
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """For a step, or for a worker's start. The sampler sleeps from here until it is sent weights."""
        if not self._colocated:
            yield
            return
        async with self._lock:
            for worker in self._samplers():
                with contextlib.suppress(WorkerLostError):  # a dead one holds no memory either
                    await worker.wait(worker.send(RolloutActor.sleep), "its sleep", "rollout")
            yield
