"""Placing actors on the cluster, with the environment that each role needs."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any, TypeVar

from ray.exceptions import RayError

from groupwise.config.planned import PlannedConfig
from groupwise.errors import InputError, RunError
from groupwise.rundir.directory import Role, WorkerStatus
from groupwise.runtime.actor import Actor
from groupwise.services.cluster import nodes
from groupwise.services.cluster.actor_env import actor_environment
from groupwise.services.cluster.cluster import Cluster, Reservation
from groupwise.services.cluster.shared_paths import actor_paths
from groupwise.services.planning.gpu_setup import why_unfit
from groupwise.services.planning.hardware import ROLE_RESOURCES, Hardware
from groupwise.services.planning.resources import CPU_SHARE
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes
from groupwise.services.workers.handle import UnplacedError, WorkerHandle

A = TypeVar("A", bound=Actor)

_MARK = 0.001  # of a role's resource, so that a node which declares 1 has room for any number of workers


class CapacityError(RunError):
    pass


class UnsharedPathError(CapacityError, InputError):
    """A node is of no use, since it does not see the run's files."""


class UnfitNodeError(CapacityError, InputError):
    """A node is of no use, since its driver or compiler cannot serve the run."""


class Placement:
    """Reserves room for workers and starts their actors."""

    def __init__(
        self, config: PlannedConfig, cluster: Cluster, hardware: Hardware, run_logger: RunLogger, changes: Changes
    ) -> None:
        self.awaiting_capacity: set[str] = set()
        self._config, self._cluster, self._hardware = config, cluster, hardware
        self._run_logger, self._changes = run_logger, changes
        self._workers: dict[str, WorkerHandle[Actor]] = {}
        self._sharing = {cluster.driver_node()}  # the nodes known to see the run's files
        self._gpu_roles: dict[int, Role] = {}  # by the `id` of each reservation that has GPUs
        self._fit: set[tuple[str, Role]] = set()  # the nodes whose GPUs are known to serve a role
        self._watchers: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def reserve(self, role: Role, workers: int, gpus: float) -> Iterator[Reservation]:
        """Held while its workers are replaced, so that no other job takes their GPUs in between."""
        bundle = {"CPU": CPU_SHARE} | ({"GPU": gpus} if gpus else {})
        bundle |= {ROLE_RESOURCES[role]: _MARK} if self._hardware.reserves_for(role) else {}
        with self._cluster.reserve([dict(bundle) for _ in range(workers)]) as group:
            if gpus:
                self._gpu_roles[id(group)] = role
            try:
                yield group
            finally:
                self._gpu_roles.pop(id(group), None)

    async def await_capacity(self, group: Reservation, what: str) -> None:
        started = time.monotonic()
        need = ", ".join(
            f"{sum(spec[kind] for spec in group.bundle_specs):g} {kind}" if kind in ("CPU", "GPU") else f"on {kind}"
            for kind in sorted(group.bundle_specs[0])
        )
        try:
            while not await self._placed(group):
                waited = time.monotonic() - started
                if waited > 3 and what not in self.awaiting_capacity:
                    self.awaiting_capacity.add(what)
                    self._changes.announce()
                    self._run_logger.event(
                        "waiting_for_capacity", f"Waiting for the cluster to have room for {what} ({need})."
                    )
                if waited > self._config.timeouts.capacity:
                    raise CapacityError(
                        f"waited {waited:.0f} s for the cluster to have room for {what} ({need}) (timeouts.capacity)"
                    )
                await asyncio.sleep(0.05 if waited < 1 else 0.5)
        finally:
            self.awaiting_capacity.discard(what)

    async def _placed(self, group: Reservation) -> bool:
        """Whether the group has nodes. Raises if one of them does not see the run's files, or is unfit."""
        holding = await asyncio.to_thread(self._cluster.nodes_of, group)
        if new := holding - self._sharing:
            with self._run_logger.directory.marker() as marker:
                paths = [str(marker), *actor_paths(self._config)]
                try:
                    unseen = await asyncio.to_thread(self._cluster.unseen, new, paths, self._config.timeouts.startup)
                except RayError as error:  # most likely the node has just gone
                    self._run_logger.notice(f"A node could not be asked about output_dir: {type(error).__name__}.")
                    return False
            if unseen:
                node, path = unseen
                what = f"output_dir, {self._config.output_dir}" if path == str(marker) else path
                raise UnsharedPathError(
                    f"the node {node} does not share {what}; put it on storage that every node mounts at that path"
                )
            self._sharing |= new
        return bool(holding) and await self._gpus_serve(holding, self._gpu_roles.get(id(group)))

    async def _gpus_serve(self, node_ids: set[str], role: Role | None) -> bool:
        """Whether each node has answered. Raises if one is unfit: it may have joined since the run was planned."""
        if role is None or not (new := {each for each in node_ids if (each, role) not in self._fit}):
            return True
        try:
            setups = await asyncio.to_thread(nodes.gpu_setups, new, self._config.timeouts.startup)
        except RayError as error:
            self._run_logger.notice(f"A node could not be asked about its GPUs: {type(error).__name__}.")
            return False
        for name, setup in setups.items():
            if found := why_unfit(setup, self._config, [role]):
                raise UnfitNodeError(f"the node {name} {found}")
        self._fit |= {(each, role) for each in new}
        return True

    def start_actor(
        self, role: Role, name: str, kind: type[A], args: tuple[Any, ...], group: Reservation, bundle: int = 0
    ) -> WorkerHandle[A]:
        cpus = min((int(node.cpus) for node in self._hardware.open_to(role).nodes if node.cpus >= 1), default=1)
        log = self._run_logger.directory.logs_dir / f"{name}.log"
        actor = self._cluster.start_actor(
            kind, (log, *args), group, bundle, actor_environment(self._config, role, cpus)
        )
        worker: WorkerHandle[A] = WorkerHandle(role, name, actor, self._config.timeouts, self._changes.announce)
        self._workers[name] = worker
        watcher = asyncio.create_task(self._unless_unplaced(worker, group))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return worker

    async def _unless_unplaced(self, worker: WorkerHandle[Actor], group: Reservation) -> None:
        """Ray learns of a node's death later than of its actors', and would leave their replacements pending."""
        while not worker.has_answered and worker.state != "dead":
            if not await asyncio.to_thread(self._cluster.nodes_of, group):
                worker.remove(UnplacedError(f"{worker.name} has no node to start on"))
            await asyncio.sleep(1)

    def statuses(self) -> list[WorkerStatus]:
        """Of the living workers. Also called from the heartbeat's thread."""
        return [worker.status() for worker in list(self._workers.values()) if worker.state != "dead"]

    def outages(self) -> list[str]:
        living = (worker for worker in list(self._workers.values()) if worker.state != "dead")
        return [worker.waiting_for for worker in living if worker.waiting_for]

    def remove_all(self) -> None:
        for worker in self._workers.values():
            worker.remove()
