"""Learner and sampler on one GPU. The learner keeps its state there; the rest of the memory is whoever's turn it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from groupwise.rollout.actor import RolloutActor
from groupwise.services.workers.handle import WorkerLostError
from groupwise.services.workers.pool import WorkerPool
from groupwise.weight_sync.transport import WeightTransport


class Colocation:
    """Makes the learner and the samplers take turns, if they share a device."""

    def __init__(self, samplers: WorkerPool[RolloutActor], transport: WeightTransport) -> None:
        self._samplers, self._transport = samplers, transport
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """For a step, or for a worker's start. The sampler sleeps from here until it is sent weights."""
        if not self._transport.shares_device:
            yield
            return
        async with self._lock:
            for worker in self._samplers.ready():
                with contextlib.suppress(WorkerLostError):  # a dead one holds no memory either
                    await worker.wait(worker.send(RolloutActor.sleep), "its sleep", "rollout")
            yield
