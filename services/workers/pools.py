"""The pools of a run: samplers, scorers, and one for each reward model."""

import functools
from dataclasses import dataclass
from typing import Any

from groupwise.config.planned import PlannedConfig
from groupwise.rewards.actor import RewardActor, RewardModelActor
from groupwise.rewards.functions import reward_models
from groupwise.rollout.actor import RolloutActor
from groupwise.services.planning.resources import gpus_each
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes, together
from groupwise.services.workers.actor_config import for_actors
from groupwise.services.workers.colocation import Colocation
from groupwise.services.workers.downloads import Downloads
from groupwise.services.workers.handle import WorkerHandle
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.pool import WorkerPool, WorkerSpec
from groupwise.services.workers.restarts import Restarts


@dataclass(frozen=True)
class Pools:
    samplers: WorkerPool[RolloutActor]
    scorers: WorkerPool[RewardActor]
    reward_models: dict[str, WorkerPool[RewardModelActor]]  # by the reward's label

    @property
    def _all(self) -> list[WorkerPool[Any]]:
        return [self.samplers, self.scorers, *self.reward_models.values()]

    async def supervise(self) -> None:
        """Runs until cancelled."""
        await together(pool.supervise() for pool in self._all)

    async def until_ready(self) -> None:
        for pool in self._all:
            await pool.until_ready()


def create_pools(
    config: PlannedConfig,
    placement: Placement,
    restarts: Restarts,
    run_logger: RunLogger,
    changes: Changes,
    downloads: Downloads,
    colocation: Colocation,
) -> Pools:
    async def start_sampler(worker: WorkerHandle[RolloutActor]) -> None:
        await downloads.before_start(worker)
        async with colocation.alone():
            await worker.wait(worker.send(RolloutActor.start), "its start", "startup")

    async def start_scorer(worker: WorkerHandle[RewardActor]) -> None:
        await worker.wait(worker.send(RewardActor.start), "its start", "startup")

    async def start_model(worker: WorkerHandle[RewardModelActor]) -> None:
        await worker.wait(worker.send(RewardModelActor.start), "its start", "startup")

    pool = functools.partial(WorkerPool, placement=placement, restarts=restarts, run_logger=run_logger, changes=changes)
    sampling, scoring = for_actors(config, with_episodes=True), for_actors(config, with_rewards=True)
    sampler = WorkerSpec("rollout", "rollout", RolloutActor, (sampling,), start_sampler, gpus_each(config, "rollout"))
    scorer = WorkerSpec("reward", "reward", RewardActor, (scoring,), start_scorer)
    models = {
        label: WorkerSpec("reward", f"reward-model{index}", RewardModelActor, (args,), start_model, args.gpus)
        for index, (label, args) in enumerate(reward_models(for_actors(config)).items())
    }
    return Pools(
        pool(sampler, config.rollout.workers),
        pool(scorer, config.scoring.workers),
        {label: pool(spec, 1) for label, spec in models.items()},
    )
