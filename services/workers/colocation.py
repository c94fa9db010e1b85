"""Learner and sampler on one GPU. The learner keeps its state there; the rest of the memory is whoever's turn it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from groupwise.services.workers.handle import WorkerHandle, WorkerLostError


class Colocation:
    def __init__(self, workers: Mapping[str, WorkerHandle], *, colocated: bool) -> None:
        self._workers, self._colocated = workers, colocated
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """For a step, or for a worker's start. The sampler sleeps from here until it is sent weights."""
        if not self._colocated:
            yield
            return
        async with self._lock:
            for worker in list(self._workers.values()):
                if worker.role == "rollout" and worker.state == "ready":
                    with contextlib.suppress(WorkerLostError):  # a dead one holds no memory either
                        await worker.wait(worker.actor.sleep.remote(), "its sleep", "rollout")
            yield
