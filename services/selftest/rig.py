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
from groupwise.services.orchestrator.weight_sync import WeightSync
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.resources import gpus_each
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import run_with_background, together
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.producers import Producers, fetch

_HORIZON = 10  # steps of the schedule


class Rig:
    learners: LearnerGroup
    _weight_sync: WeightSync
    _group: PlacementGroup

    def __init__(self, config: Config, run_logger: RunLogger, hardware: Hardware, cluster_env: dict[str, str]) -> None:
        self.config, self.folder = config, run_logger.directory.path
        self._placement = Placement(config, run_logger, hardware, cluster_env)
        self._producers = Producers(self._placement)
        self._version = 0

    async def run(self, scenario: Callable[["Rig"], Coroutine[Any, Any, None]]) -> None:
        ranks, gpus = int(self.config.learner.workers), gpus_each(self.config, "learner")
        try:
            with self._placement.reservation("learner", ranks, gpus) as self._group:
                await self._placement.await_capacity(self._group, "the learners")
                await run_with_background(scenario(self), self._producers.supervise())
        finally:
            self._placement.remove_all()

    async def start(self) -> Sequence[str]:
        """Returns the learner's notices, once every worker is ready. A run would go on with fewer samplers."""
        notices = await self.start_learners(None)
        await self._producers.until_ready()
        samplers = self._producers.samplers
        await self._placement.changes.until(lambda: len(samplers.ready()) == samplers.size)
        if samplers.size < int(self.config.rollout.workers):
            raise RunError(f"the cluster had room for only {samplers.size} of {self.config.rollout.workers} samplers")
        return notices

    async def start_learners(self, checkpoint: Path | None) -> Sequence[str]:
        self.learners = LearnerGroup(self._placement, self._group)
        self._weight_sync = WeightSync(self._placement, self.learners, self._producers.samplers)
        return await self.learners.start(_HORIZON, checkpoint)

    async def step(self, groups: Sequence[Group]) -> Metrics:
        return await self.learners.step([ray.put(group) for group in groups])

    async def save(self, name: str) -> Path:
        (folder := self.folder / name).mkdir()
        await self.learners.save(folder)
        return folder

    async def publish(self) -> None:
        self._version += 1
        await self._weight_sync.publish(self._version)

    async def sample(self, requests: Sequence[Request]) -> dict[str, Rollout]:
        """One request on each sampler, through a reward worker. Idle samplers are asked in their order."""
        names = [worker.name for worker in self._producers.serving()]
        tasks: list[asyncio.Task[Any]] = self._producers.produce(requests, TrainerState(max_steps=1))
        groups = await fetch([each.reference for each in await together(tasks)], self.config.timeouts.rollout)
        if len(groups) < len(names):
            raise RunError("a scored group could not be fetched from the node of its reward worker")
        return {name: group.rollout for name, group in zip(names, groups, strict=True)}
