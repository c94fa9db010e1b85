"""Gets the learner's weights to every sampler, through a broadcast group that is rebuilt when its members change."""

import asyncio
from collections.abc import Awaitable

from groupwise.errors import RunError
from groupwise.services.waiting import cancel
from groupwise.services.workers.handle import WorkerHandle, WorkerLostError
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.pool import WorkerPool
from groupwise.weight_sync.protocol import BroadcastError

_MAX_UNEXPLAINED_FAILURES = 3
_GRACE = 5.0  # a sound member gives up at the broadcast's deadline, and says so within this


class WeightSync:
    def __init__(self, placement: Placement, learners: LearnerGroup, samplers: WorkerPool) -> None:
        self._placement, self._learners, self._samplers = placement, learners, samplers
        self._version: int | None = None
        self._members: list[WorkerHandle] = []
        for worker in samplers.started():  # they may hold weights from a history that was abandoned
            worker.version = None

    def _behind(self) -> bool:
        return self._version is not None and any(worker.version != self._version for worker in self._samplers.started())

    async def publish(self, version: int) -> None:
        """Returns when every started sampler has the version. The caller holds the learners' lock."""
        self._version = version
        failures = 0
        while self._behind():
            members = self._samplers.started()
            try:
                if members != self._members:
                    await self._form_group(members)
                await self._broadcast(members, version)
            except BroadcastError as error:
                self._members = []
                for worker in members:  # it may be paused on half an update
                    worker.version = None
                failures = failures + 1 if members == self._samplers.started() else 0
                if failures >= _MAX_UNEXPLAINED_FAILURES:
                    raise RunError(f"the weight broadcast failed {failures} times in a row: {error}") from None
                self._placement.run_logger.event("broadcast_failed", f"Sending weights again: {error}.", show=False)
                await asyncio.sleep(1)  # time for a death to show in a heartbeat
        self._placement.changes.announce()

    async def sync_new_workers(self) -> None:
        """Runs until cancelled, so that a new sampler need not wait for the next step's weights."""
        while True:
            await self._placement.changes.until(self._behind)
            async with self._learners.lock:
                assert self._version is not None
                await self.publish(self._version)

    async def _form_group(self, members: list[WorkerHandle]) -> None:
        learners, devices = self._learners, int(self._placement.config.rollout.tensor_parallel)
        invitation = await learners.call(learners.ranks[0], "invite", len(members) * devices, what="a broadcast group")
        await self._round(
            [learners.call(learners.ranks[0], "connect", invitation, what="a broadcast group")],
            [self._ask(worker, "join", invitation, 1 + index * devices) for index, worker in enumerate(members)],
        )
        self._members = members

    async def _broadcast(self, members: list[WorkerHandle], version: int) -> None:
        for worker in members:
            worker.paused = True
        await self._round(
            [self._learners.call(rank, "send", what="the weight broadcast") for rank in self._learners.ranks],
            [self._ask(worker, "receive", version) for worker in members],
        )
        for worker in members:
            if worker.version is None:
                self._placement.run_logger.event("worker_serving", worker=worker.name, version=version)
            worker.version, worker.paused = version, False

    async def _ask(self, worker: WorkerHandle, method: str, *args: object) -> None:
        # vLLM shows no progress during a transfer, but the sender does, and ends it if a bucket is overdue.
        timeouts = self._placement.config.timeouts
        patience = max(timeouts.rollout, timeouts.broadcast + _GRACE)
        try:
            await worker.wait(
                getattr(worker.actor, method).remote(*args), "the weight broadcast", "rollout", seconds=patience
            )
        except WorkerLostError as loss:
            raise BroadcastError(str(loss)) from None

    async def _round(self, senders: list[Awaitable[None]], receivers: list[Awaitable[None]]) -> None:
        """At the first failure, releases the other members, and waits until all have left the group."""
        tasks = [asyncio.ensure_future(each) for each in (*senders, *receivers)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            errors = [error for task in done if (error := task.exception())]
            if errors and all(isinstance(error, BroadcastError) for error in errors):
                await self._learners.call(
                    self._learners.ranks[0], "abort_broadcast", str(errors[0]), what="the broadcast's end"
                )
                errors += [each for each in await asyncio.gather(*tasks, return_exceptions=True) if each is not None]
            if errors:
                raise next((error for error in errors if not isinstance(error, BroadcastError)), errors[0])
        finally:
            await cancel(tasks)
