"""Sampling and scoring as two calls, over whichever workers are alive. Completions stay in Ray's object store."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from groupwise.config.schema import Config
from groupwise.records import Group, Metrics, Request, Scores
from groupwise.rewards.actor import RewardActor, RewardModelActor
from groupwise.rewards.functions import reward_models
from groupwise.rewards.inputs import TrainerState
from groupwise.rewards.sandbox.unit_tests import require_sandbox
from groupwise.rollout.actor import RolloutActor
from groupwise.services.cluster.shared_paths import relative_to_job, with_paths
from groupwise.services.planning.resources import gpus_each
from groupwise.services.waiting import together
from groupwise.services.workers.handle import WorkerHandle, WorkerLostError
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.pool import WorkerPool


@dataclass(frozen=True)
class Scored:
    """What the driver holds of a group."""

    version: int
    scores: Scores
    reference: Any  # to the whole `Group`
    sampling_time: float = 0.0  # seconds from the request to the last token
    scoring_time: float = 0.0


async def fetch(references: Sequence[Any], timeout: float) -> list[Group]:
    """The groups that can still be had: one is lost if the node that scored it is."""
    results = await asyncio.gather(*(asyncio.wait_for(each, timeout) for each in references), return_exceptions=True)
    return [each for each in results if isinstance(each, Group)]


def for_actors(config: Config, *, with_rewards: bool = False, with_episodes: bool = False) -> Config:
    """Without in-memory data, nor the user's callables where they are not needed."""
    config = with_paths(config, relative_to_job)
    rewards = (
        tuple(map(require_sandbox, config.rewards))
        if with_rewards
        else tuple(each.model_copy(update={"function": None}) for each in config.rewards)
    )
    if not with_episodes:
        config = config.with_values({"tools": (), "episode.function": None})
    return config.with_values({"data.train": (), "data.eval": (), "callbacks": (), "rewards": rewards})


class Producers:
    def __init__(self, placement: Placement) -> None:
        config = placement.config
        self._changes = placement.changes
        self._keys = itertools.count()
        self._idle = self._elapsed = 0.0  # worker-seconds since `usage` was last asked
        self._accounted_at = time.monotonic()
        self.samplers = WorkerPool(
            placement,
            "rollout",
            "rollout",
            RolloutActor,
            (for_actors(config, with_episodes=True),),
            size=int(config.rollout.workers),
            gpus=gpus_each(config, "rollout"),
        )
        self._scorers = WorkerPool(
            placement,
            "reward",
            "reward",
            RewardActor,
            (for_actors(config, with_rewards=True),),
            size=config.scoring.workers,
        )
        self._models = {
            label: WorkerPool(
                placement, "reward", f"reward-model{index}", RewardModelActor, (args,), size=1, gpus=args.gpus
            )
            for index, (label, args) in enumerate(reward_models(for_actors(config)).items())
        }
        # A scorer ends its own slow calls, so one that is silent for longer is itself stuck. It may have to
        # start a process for a call first, and between two calls of a grader it pauses for up to 30 s.
        slowest = max(reward.timeout or config.scoring.timeout for reward in config.rewards)
        self._scoring_patience = slowest + config.timeouts.rollout

    @property
    def _pools(self) -> list[WorkerPool]:
        return [self.samplers, self._scorers, *self._models.values()]

    async def supervise(self) -> None:
        await together(pool.supervise() for pool in self._pools)

    async def until_ready(self) -> None:
        for pool in self._pools:
            await pool.until_ready()

    def serving(self) -> list[WorkerHandle]:
        """The samplers that take requests: a new one does not until it has the learner's weights."""
        return [worker for worker in self.samplers.ready() if worker.version is not None]

    def _account(self) -> None:
        """Call before a sampler's load changes."""
        now, serving = time.monotonic(), self.serving()
        seconds, self._accounted_at = now - self._accounted_at, now
        self._elapsed += seconds * len(serving)
        self._idle += seconds * sum(not worker.load for worker in serving)

    def usage(self) -> Metrics:
        self._account()
        idle = self._idle / self._elapsed if self._elapsed else None
        self._idle = self._elapsed = 0.0
        return {"rollout/workers": len(self.serving()), "time/frac_rollout_idle": idle}

    def produce(self, requests: Sequence[Request], state: TrainerState) -> list[asyncio.Task[Scored]]:
        """Spreads requests over the serving samplers, of which there must be one.

        A task raises `WorkerLostError`, `InputLostError` or `SamplingError` if its request has to be made again.
        """
        self._account()
        serving = self.serving()
        waves: dict[WorkerHandle, dict[int, Request]] = {}
        places = []
        for request in requests:
            worker, key = min(serving, key=lambda worker: worker.load), next(self._keys)
            worker.load += 1
            waves.setdefault(worker, {})[key] = request
            places.append((worker, key))
        submitted = {worker: worker.actor.submit.remote(wave) for worker, wave in waves.items()}
        return [
            asyncio.create_task(self._score(self._collect(worker, submitted[worker], key), state))
            for worker, key in places
        ]

    def _collect(self, worker: WorkerHandle, submitted: Any, key: int) -> tuple[asyncio.Task[int], Any]:
        version, rollout = worker.actor.collect.options(num_returns=2).remote(submitted, key)

        def release(task: asyncio.Task[int]) -> None:
            if task.cancelled() and worker.state != "dead":
                worker.actor.cancel.remote(submitted, key)
            elif not task.cancelled():
                task.exception()  # marks it as seen, should nobody be waiting any more
            self._account()
            worker.load -= 1
            self._changes.announce()

        sampling = asyncio.create_task(
            worker.wait(version, "a group of completions", "rollout", excused=lambda: worker.paused)
        )
        sampling.add_done_callback(release)
        return sampling, rollout

    async def _score(self, collected: tuple[asyncio.Task[int], Any], state: TrainerState) -> Scored:
        sampling, rollout = collected
        started = time.monotonic()
        version = await sampling
        sampled = time.monotonic()
        verdicts = await together(self._ask(pool, 1, rollout) for pool in self._models.values())
        modelled = {label: verdict for label, (verdict, _) in zip(self._models, verdicts, strict=True)}
        scores, group = await self._ask(self._scorers, 2, rollout, state, modelled)
        return Scored(version, scores, group, sampled - started, time.monotonic() - sampled)

    async def _ask(self, pool: WorkerPool, returns: int, *args: Any) -> tuple[Any, Any]:
        """The first return value and a reference to the last. If the worker is lost, another is asked."""
        while True:
            worker = min(await self._changes.until(pool.ready), key=lambda worker: worker.load)
            references = worker.actor.score.options(num_returns=returns).remote(*args)
            references = references if returns > 1 else [references]
            worker.load += 1
            try:
                return await worker.wait(
                    references[0], "a group's rewards", "rollout", seconds=self._scoring_patience
                ), references[-1]
            except WorkerLostError:
                continue  # the pool's restart budget bounds this loop
            finally:
                worker.load -= 1
