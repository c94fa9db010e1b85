"""Interchangeable workers of one kind, kept at a number: the dead are replaced, and the surplus drain."""

import asyncio
import contextlib
import time
from typing import Any

from groupwise.errors import RunError
from groupwise.rundir.directory import Role
from groupwise.services.waiting import cancel
from groupwise.services.workers.handle import WorkerHandle, WorkerLostError
from groupwise.services.workers.placement import CapacityError, Placement


class WorkerPool:
    def __init__(
        self,
        placement: Placement,
        role: Role,
        name: str,
        kind: type,
        args: tuple[Any, ...],
        *,
        size: int,
        gpus: float = 0,
    ) -> None:
        self._placement = placement
        self._role, self._name, self._kind, self._args, self._gpus = role, name, kind, args, gpus
        self._wanted = set(range(size))
        self._next_place = size
        self._workers: dict[int, WorkerHandle] = {}
        self._has_started = False

    @property
    def size(self) -> int:
        return len(self._wanted)

    def started(self) -> list[WorkerHandle]:
        """Ready or draining."""
        return [worker for _, worker in sorted(self._workers.items()) if worker.state in ("ready", "draining")]

    def ready(self) -> list[WorkerHandle]:
        return [worker for worker in self.started() if worker.state == "ready"]

    async def until_ready(self) -> None:
        """Or as near as the cluster has room for: the rest join when it has."""

        def reached() -> bool:
            without_room = sum(f"{self._name}-{place}" in self._placement.awaiting_capacity for place in self._wanted)
            return len(self.ready()) >= max(self.size - without_room, 1)

        await self._placement.changes.until(reached)

    def scale(self, size: int) -> None:
        while self.size < size:
            self._wanted.add(self._next_place)
            self._next_place += 1
        serving = {place for place, worker in self._workers.items() if worker.state == "ready"}
        for place in sorted(self._wanted, key=lambda place: (place not in serving, place))[size:]:
            self._wanted.discard(place)
        self._placement.changes.announce()

    async def supervise(self) -> None:
        """Runs until cancelled. Raises when the restart budget is spent."""
        changes = self._placement.changes
        places: dict[int, asyncio.Task[None]] = {}
        try:
            while True:
                for place in self._wanted - places.keys():
                    places[place] = asyncio.create_task(self._keep_running(place))
                    places[place].add_done_callback(lambda _: changes.announce())
                for place, task in list(places.items()):
                    worker = self._workers.get(place)
                    if task.done():
                        del places[place]
                        if not task.cancelled():
                            task.result()
                    elif place in self._wanted:
                        continue
                    elif worker is not None and worker.state in ("ready", "draining") and worker.load:
                        worker.state = "draining"
                    elif not task.cancelling():
                        task.cancel()
                        self._placement.run_logger.event(
                            "worker_removed", f"Removed {self._name}-{place}.", worker=f"{self._name}-{place}"
                        )
                await changes.next()
        finally:
            await cancel(places.values())

    async def _keep_running(self, place: int) -> None:
        placement, name = self._placement, f"{self._name}-{place}"
        lost_at = None
        with placement.reservation(self._role, 1, self._gpus) as group:
            try:
                while place in self._wanted:
                    await placement.await_capacity(group, name)
                    worker = self._workers[place] = placement.start_actor(
                        self._role, name, self._kind, self._args, group
                    )
                    await self._start(worker, lost_at)
                    loss = await asyncio.shield(worker.loss)
                    lost_at = time.monotonic()
                    placement.budget.charge(name, loss)
                    placement.run_logger.event("worker_lost", f"{loss}; replacing it.", worker=name, role=self._role)
            except CapacityError as error:
                if not self._has_started or not self.ready():
                    raise
                self._wanted.discard(place)
                placement.run_logger.event("worker_removed", f"Going on without {name}: {error}.", worker=name)
            finally:
                if place in self._workers:
                    self._workers.pop(place).remove()
                    del placement.workers[name]

    async def _start(self, worker: WorkerHandle, lost_at: float | None) -> None:
        started = time.monotonic()
        try:
            if self._role == "rollout":
                await self._placement.downloads.before_start(worker)
            async with self._placement.colocation.alone() if self._role == "rollout" else contextlib.nullcontext():
                await worker.wait(worker.actor.start.remote(), "its start", "startup")
        except WorkerLostError as loss:
            if loss.raised and not self._has_started:  # nothing says that a second try would go better
                raise RunError(str(loss)) from None
            return
        self._has_started = True
        worker.mark_ready()
        message = f"{worker.name} is back after {time.monotonic() - lost_at:.0f} s." if lost_at else None
        self._placement.run_logger.event(
            "worker_ready", message, worker=worker.name, role=self._role, seconds=time.monotonic() - started
        )
