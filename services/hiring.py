"""Placing actors on the cluster, with the environment that each role needs."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from groupwise.config.schema import Config
from groupwise.errors import RunError
from groupwise.services.environment import actor_environment
from groupwise.services.journal import Journal
from groupwise.services.layout import CPU_SHARE
from groupwise.services.waiting import Changes
from groupwise.services.worker import Role, Worker, WorkerLostError


class CapacityError(RunError):
    pass


class Hiring:
    """Makes workers, and keeps the restart budget that they all draw on."""

    def __init__(self, config: Config, journal: Journal, cluster_env: dict[str, str]) -> None:
        self.config = config
        self.journal = journal
        self.changes = Changes()
        self.workers: dict[str, Worker] = {}
        self.awaiting_capacity = 0
        self.restarts = 0
        self._cluster_env = cluster_env
        self._cpus = int(
            min(node["Resources"]["CPU"] for node in ray.nodes() if node["Resources"].get("CPU"))
            if ray.cluster_resources().get("CPU")
            else 1
        )
        self._losses: dict[str, list[WorkerLostError]] = defaultdict(list)
        self._furthest_step = 0

    @contextlib.contextmanager
    def reservation(self, workers: int, gpus: float) -> Iterator[PlacementGroup]:
        """Held while its workers are replaced, so that no other job takes their GPUs in between."""
        bundle = {"CPU": CPU_SHARE} | ({"GPU": gpus} if gpus else {})
        group = placement_group([dict(bundle) for _ in range(workers)], strategy="PACK")
        try:
            yield group
        finally:
            remove_placement_group(group)

    async def await_capacity(self, group: PlacementGroup, what: str) -> None:
        started = time.monotonic()
        need = ", ".join(
            f"{sum(b.get(kind, 0) for b in group.bundle_specs):g} {kind}" for kind in group.bundle_specs[0]
        )
        with contextlib.ExitStack() as waiting:
            announced = False
            while not await asyncio.to_thread(group.wait, 0.2):
                waited = time.monotonic() - started
                if waited > 3 and not announced:
                    announced = True
                    self.awaiting_capacity += 1
                    waiting.callback(lambda: setattr(self, "awaiting_capacity", self.awaiting_capacity - 1))
                    self.journal.event(
                        "waiting_for_capacity", f"Waiting for the cluster to have room for {what} ({need})."
                    )
                if waited > self.config.timeouts.capacity:
                    raise CapacityError(
                        f"waited {waited:.0f} s for the cluster to have room for {what} ({need}) (timeouts.capacity)"
                    )
                await asyncio.sleep(0.3)

    def hire(
        self, role: Role, name: str, kind: type, args: tuple[Any, ...], group: PlacementGroup, bundle: int = 0
    ) -> Worker:
        actor: Any = (
            ray.remote(kind)
            .options(
                num_cpus=CPU_SHARE,
                num_gpus=group.bundle_specs[bundle].get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"env_vars": self._cluster_env | actor_environment(self.config, role, self._cpus)},
                max_concurrency=2**20,  # a call waits for each group in flight, and must not crowd out the pulse
            )
            .remote(self.journal.directory.logs_dir / f"{name}.log", *args)
        )
        self.workers[name] = Worker(role, name, actor, self.config.timeouts, self.changes.announce)
        return self.workers[name]

    def note_step(self, step: int) -> None:
        """Only a step that the run has never reached before refills the budget."""
        if step > self._furthest_step:
            self._furthest_step = step
            self._losses.clear()

    def charge(self, name: str, loss: WorkerLostError) -> None:
        """Counts a restart of one place, or fails the run with the error that began its trouble."""
        losses = self._losses[name]
        losses.append(loss)
        if len(losses) > self.config.recovery.max_restarts:
            first = next((each for each in losses if each.raised), losses[0])
            raise RunError(
                f"{first}; gave up after {len(losses) - 1} restarts without a new step (recovery.max_restarts)"
            )
        self.restarts += 1

    def dismiss_all(self) -> None:
        for worker in self.workers.values():
            worker.remove()
