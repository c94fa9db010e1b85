"""Gets the learner's weights to every sampler, through a broadcast group that is rebuilt when its members change."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from groupwise.config.planned import PlannedRolloutConfig
from groupwise.config.schema import TimeoutsConfig
from groupwise.errors import RunError
from groupwise.rollout.actor import RolloutActor
from groupwise.services.cluster.cluster import Reference
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes, cancel
from groupwise.services.workers.handle import WorkerLostError
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.pool import WorkerPool
from groupwise.services.workers.producers import Sampler
from groupwise.weight_sync.protocol import BroadcastError

_MAX_UNEXPLAINED_FAILURES = 3
_HELD_SHARE = 0.25  # of the samplers, for an evaluation beside training
_TIME_TO_NOTICE = 1.0  # seconds for a death to show in a heartbeat
_GRACE = 5.0  # a sound member gives up at the broadcast's deadline, and says so within this


class WeightSync:
    """Sends each version of the weights to the samplers, and then reports it to `on_published`."""

    def __init__(
        self,
        rollout: PlannedRolloutConfig,
        timeouts: TimeoutsConfig,
        learners: LearnerGroup,
        samplers: WorkerPool[RolloutActor],
        run_logger: RunLogger,
        changes: Changes,
        on_published: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._learners, self._samplers, self._run_logger = learners, samplers, run_logger
        self._changes, self._on_published = changes, on_published
        self._devices = rollout.tensor_parallel  # of each sampler
        # vLLM shows no progress during a transfer, but the sender does, and ends it if a bucket is overdue.
        self._patience = max(timeouts.rollout, timeouts.broadcast + _GRACE)
        self.bytes = 0  # of one update
        self._version: int | None = None
        self._members: list[Sampler] = []
        for worker in samplers.started():  # they may hold weights from a history that was abandoned
            worker.version, worker.held = None, False

    def _receivers(self) -> list[Sampler]:
        return [worker for worker in self._samplers.started() if not worker.held]

    def _behind(self) -> bool:
        """Whether a sampler lacks the version, other than one that sleeps until the loop needs it."""
        versions = {worker.version for worker in self._receivers() if not worker.paused or worker.version is None}
        return self._version is not None and bool(versions - {self._version})

    @property
    def has_sleepers(self) -> bool:
        """A sampler that has slept has no weights, whatever its version."""
        return any(worker.paused for worker in self._receivers())

    async def hold(self) -> None:
        """Keeps some samplers at the present version until `release`, by leaving them out of broadcasts."""

        def current() -> list[Sampler]:
            return [worker for worker in self._samplers.ready() if worker.version == self._version]

        while not self.held():
            await self._changes.until(current)
            async with self._learners.lock:  # a broadcast that is under way may yet fail, and spoil their weights
                for worker in current()[-max(int(_HELD_SHARE * self._samplers.size), 1) :]:
                    worker.held = True

    def held(self) -> list[Sampler]:
        return [worker for worker in self._samplers.started() if worker.held]

    def release(self) -> None:
        for worker in self.held():
            worker.held = False
        self._changes.announce()

    async def publish(self, version: int) -> None:
        """Returns when every sampler that is not held has the version. The caller holds the learners' lock."""
        self._version = version
        failures = 0
        while self._behind() or self.has_sleepers:
            async with self._learners.turns.handover():
                members = self._receivers()
                error = await self._send(members, version)
            if error:
                failures = failures + 1 if members == self._receivers() else 0
                if failures >= _MAX_UNEXPLAINED_FAILURES:
                    raise RunError(f"the weight broadcast failed {failures} times in a row: {error}")
                self._run_logger.event("broadcast_failed", f"Sending weights again: {error}.", show=False)
                await asyncio.sleep(_TIME_TO_NOTICE)
        self._on_published(version)
        self._changes.announce()

    def postpone(self, version: int) -> None:
        """In place of `publish`, while the samplers sleep. `publish_again` sends the version."""
        self._version = version

    async def sync_new_workers(self) -> None:
        """Runs until cancelled, so that a new sampler need not wait for the next step's weights."""
        while True:
            await self._changes.until(self._behind)
            await self.publish_again()

    async def publish_again(self) -> None:
        async with self._learners.lock:
            assert self._version is not None
            await self.publish(self._version)

    async def _send(self, members: list[Sampler], version: int) -> BroadcastError | None:
        try:
            if members != self._members:
                await self._form_group(members)
            await self._broadcast(members, version)
        except BroadcastError as error:
            self._members = []
            for worker in members:  # it may be paused on half an update
                worker.version = None
            return error
        return None

    async def _form_group(self, members: list[Sampler]) -> None:
        receivers = len(members) * self._devices
        spec = await self._learners.invite(receivers)
        first_ranks = range(spec.size - receivers, spec.size, self._devices)
        joining = [
            self._await(worker, worker.send(RolloutActor.join, spec, first_rank))
            for worker, first_rank in zip(members, first_ranks, strict=True)
        ]
        await self._round(self._learners.connect(spec), joining)
        self._members, self.bytes = members, sum(tensor.bytes for tensor in spec.manifest)

    async def _broadcast(self, members: list[Sampler], version: int) -> None:
        for worker in members:
            worker.paused = True
        receiving = [self._await(worker, worker.send(RolloutActor.receive, version)) for worker in members]
        await self._round(self._learners.send_weights(), receiving)
        for worker in members:
            if worker.version is None:
                self._run_logger.event("worker_serving", worker=worker.name, version=version)
            worker.version, worker.paused = version, False

    async def _await(self, worker: Sampler, call: Reference[None]) -> None:
        try:
            await worker.wait(call, "the weight broadcast", "rollout", seconds=self._patience)
        except WorkerLostError as loss:
            raise BroadcastError(str(loss)) from None

    async def _round(self, senders: Sequence[Awaitable[None]], receivers: Sequence[Awaitable[None]]) -> None:
        """At the first failure, releases the other members, and waits until all have left the group."""
        tasks = [asyncio.ensure_future(call) for call in (*senders, *receivers)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            errors = [error for task in done if (error := task.exception())]
            if errors and all(isinstance(error, BroadcastError) for error in errors):
                await self._learners.abort_broadcast(str(errors[0]))
                errors += filter(None, await asyncio.gather(*tasks, return_exceptions=True))
            if errors:
                raise next((error for error in errors if not isinstance(error, BroadcastError)), errors[0])
        finally:
            await cancel(tasks)
