"""Placing actors on the cluster, with the environment that each role needs."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from groupwise.config.schema import Config
from groupwise.errors import InputError, RunError
from groupwise.rundir.directory import Role
from groupwise.services.cluster import nodes
from groupwise.services.cluster.actor_env import actor_environment
from groupwise.services.cluster.shared_paths import actor_paths
from groupwise.services.planning.hardware import ROLE_RESOURCES, Hardware
from groupwise.services.planning.resources import CPU_SHARE
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes
from groupwise.services.workers.colocation import Colocation
from groupwise.services.workers.downloads import Downloads
from groupwise.services.workers.handle import UnplacedError, WorkerHandle
from groupwise.services.workers.restart_budget import RestartBudget

_MARK = 0.001  # of a role's resource, so that a node which declares 1 has room for any number of workers


class CapacityError(RunError):
    pass


class UnsharedPathError(CapacityError, InputError):
    """A node is of no use, since it does not see the run's files."""


class Placement:
    """Reserves room for workers and starts their actors. It also holds what all of a run's workers share."""

    def __init__(self, config: Config, run_logger: RunLogger, hardware: Hardware, cluster_env: dict[str, str]) -> None:
        self.config = config
        self.run_logger = run_logger
        self.changes = Changes()
        self.workers: dict[str, WorkerHandle] = {}
        self.colocation = Colocation(self.workers, colocated=config.rollout.colocate is True)
        self.downloads = Downloads(config.model)
        self.awaiting_capacity: set[str] = set()
        self.budget = RestartBudget(config.recovery.max_restarts)
        self._hardware = hardware
        self._cluster_env = cluster_env
        self._sharing = {nodes.own_id()}  # the nodes known to see the run's files
        self._watchers: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def reservation(self, role: Role, workers: int, gpus: float) -> Iterator[PlacementGroup]:
        """Held while its workers are replaced, so that no other job takes their GPUs in between."""
        bundle = {"CPU": CPU_SHARE} | ({"GPU": gpus} if gpus else {})
        bundle |= {ROLE_RESOURCES[role]: _MARK} if self._hardware.reserves_for(role) else {}
        group = placement_group([dict(bundle) for _ in range(workers)], strategy="PACK")
        try:
            yield group
        finally:
            remove_placement_group(group)

    async def await_capacity(self, group: PlacementGroup, what: str) -> None:
        started = time.monotonic()
        need = ", ".join(
            f"{sum(each[kind] for each in group.bundle_specs):g} {kind}" if kind in ("CPU", "GPU") else f"on {kind}"
            for kind in sorted(group.bundle_specs[0])
        )
        try:
            while not await self._placed(group):
                waited = time.monotonic() - started
                if waited > 3 and what not in self.awaiting_capacity:
                    self.awaiting_capacity.add(what)
                    self.changes.announce()
                    self.run_logger.event(
                        "waiting_for_capacity", f"Waiting for the cluster to have room for {what} ({need})."
                    )
                if waited > self.config.timeouts.capacity:
                    raise CapacityError(
                        f"waited {waited:.0f} s for the cluster to have room for {what} ({need}) (timeouts.capacity)"
                    )
                await asyncio.sleep(0.05 if waited < 1 else 0.5)
        finally:
            self.awaiting_capacity.discard(what)

    async def _placed(self, group: PlacementGroup) -> bool:
        """Whether the group has nodes. Raises if one of them does not see the run's files."""
        holding = await asyncio.to_thread(nodes.holding, group)
        if new := holding - self._sharing:
            with self.run_logger.directory.marker() as marker:
                paths = [str(marker), *actor_paths(self.config)]
                try:
                    unseen = await asyncio.to_thread(nodes.unseen, new, paths, self.config.timeouts.startup)
                except ray.exceptions.RayError as error:  # most likely the node has just gone
                    self.run_logger.notice(f"A node could not be asked about output_dir: {type(error).__name__}.")
                    return False
            if unseen:
                node, path = unseen
                what = f"output_dir, {self.config.output_dir}" if path == str(marker) else path
                raise UnsharedPathError(
                    f"the node {node} does not share {what}; put it on storage that every node mounts at that path"
                )
            self._sharing |= new
        return bool(holding)

    def start_actor(
        self, role: Role, name: str, kind: type, args: tuple[Any, ...], group: PlacementGroup, bundle: int = 0
    ) -> WorkerHandle:
        cpus = min((int(node.cpus) for node in self._hardware.open_to(role).nodes if node.cpus >= 1), default=1)
        actor: Any = (
            ray.remote(kind)
            .options(
                num_cpus=CPU_SHARE,
                num_gpus=group.bundle_specs[bundle].get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"env_vars": self._cluster_env | actor_environment(self.config, role, cpus)},
                max_concurrency=2**20,  # a call waits for each group in flight, and must not crowd out the heartbeat
                enable_task_events=False,  # or Ray's head keeps a record of every heartbeat and group
            )
            .remote(self.run_logger.directory.logs_dir / f"{name}.log", *args)
        )
        self.workers[name] = WorkerHandle(role, name, actor, self.config.timeouts, self.changes.announce)
        watcher = asyncio.create_task(self._unless_unplaced(self.workers[name], group))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return self.workers[name]

    @staticmethod
    async def _unless_unplaced(worker: WorkerHandle, group: PlacementGroup) -> None:
        """Ray learns of a node's death later than of its actors', and would leave their replacements pending."""
        while not worker.has_answered and worker.state != "dead":
            if not await asyncio.to_thread(nodes.holding, group):
                worker.remove(UnplacedError(f"{worker.name} has no node to start on"))
            await asyncio.sleep(1)

    def remove_all(self) -> None:
        for worker in self.workers.values():
            worker.remove()
