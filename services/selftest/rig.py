"""A run's real workers, placed and watched as in training, with no loop round them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from groupwise.config.schema import Config
from groupwise.errors import RunError
from groupwise.records import Group, Metrics, Request, Rollout
from groupwise.rewards.inputs import TrainerState
from groupwise.services.fleet import Fleet, fetch
from groupwise.services.hiring import Hiring
from groupwise.services.journal import Journal
from groupwise.services.learners import Learners
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.resources import gpus_each
from groupwise.services.publisher import Publisher
from groupwise.services.waiting import beside, together

_HORIZON = 10  # steps of the schedule


class Rig:
    learners: Learners
    _publisher: Publisher
    _group: PlacementGroup

    def __init__(self, config: Config, journal: Journal, hardware: Hardware, cluster_env: dict[str, str]) -> None:
        self.config, self.folder = config, journal.directory.path
        self._hiring = Hiring(config, journal, hardware, cluster_env)
        self._fleet = Fleet(self._hiring)
        self._version = 0

    async def run(self, scenario: Callable[["Rig"], Coroutine[Any, Any, None]]) -> None:
        ranks, gpus = int(self.config.learner.workers), gpus_each(self.config, "learner")
        try:
            with self._hiring.reservation("learner", ranks, gpus) as self._group:
                await self._hiring.await_capacity(self._group, "the learners")
                await beside(scenario(self), self._fleet.supervise())
        finally:
            self._hiring.dismiss_all()

    async def start(self) -> Sequence[str]:
        """Returns the learner's notices, once every worker is ready. A run would go on with fewer samplers."""
        notices = await self.start_learners(None)
        await self._fleet.at_full_strength()
        samplers = self._fleet.samplers
        await self._hiring.changes.until(lambda: len(samplers.ready()) == samplers.size)
        if samplers.size < int(self.config.rollout.workers):
            raise RunError(f"the cluster had room for only {samplers.size} of {self.config.rollout.workers} samplers")
        return notices

    async def start_learners(self, checkpoint: Path | None) -> Sequence[str]:
        self.learners = Learners(self._hiring, self._group)
        self._publisher = Publisher(self._hiring, self.learners, self._fleet.samplers)
        return await self.learners.start(_HORIZON, checkpoint)

    async def step(self, groups: Sequence[Group]) -> Metrics:
        return await self.learners.step([ray.put(group) for group in groups])

    async def save(self, name: str) -> Path:
        (folder := self.folder / name).mkdir()
        await self.learners.save(folder)
        return folder

    async def publish(self) -> None:
        self._version += 1
        await self._publisher.publish(self._version)

    async def sample(self, requests: Sequence[Request]) -> dict[str, Rollout]:
        """One request on each sampler, through a reward worker. Idle samplers are asked in their order."""
        names = [worker.name for worker in self._fleet.serving()]
        tasks: list[asyncio.Task[Any]] = self._fleet.produce(requests, TrainerState(max_steps=1))
        groups = await fetch([each.reference for each in await together(tasks)], self.config.timeouts.rollout)
        if len(groups) < len(names):
            raise RunError("a scored group could not be fetched from the node of its reward worker")
        return {name: group.rollout for name, group in zip(names, groups, strict=True)}
