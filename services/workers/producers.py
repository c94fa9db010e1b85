"""Sampling and scoring as two calls, over whichever workers are alive. Completions stay in Ray's object store."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from groupwise.config.schema import Config
from groupwise.records import Group, Metrics, Request, Rollout, Scores
from groupwise.records.summary import GroupSummary
from groupwise.rewards.actor import RewardActor, RewardModelActor
from groupwise.rewards.inputs import RewardResult, TrainerState
from groupwise.rollout.actor import RolloutActor
from groupwise.runtime.actor import Actor
from groupwise.services.cluster.cluster import Cluster, Reference, by_reference
from groupwise.services.waiting import Changes, together
from groupwise.services.workers.handle import WorkerHandle, WorkerLostError
from groupwise.services.workers.pool import WorkerPool
from groupwise.services.workers.pools import Pools

A = TypeVar("A", bound=Actor)
T = TypeVar("T")
U = TypeVar("U")
Sampler = WorkerHandle[RolloutActor]


@dataclass(frozen=True)
class Scored:
    """The driver's summary of a scored group, with a reference to the group itself."""

    version: int
    summary: GroupSummary
    reference: Reference[Group]
    sampling_time: float = 0.0  # seconds from the request to the last token
    scoring_time: float = 0.0

    @property
    def scores(self) -> Scores:
        return self.summary.scores


async def fetch(references: Sequence[Reference[Group]], timeout: float) -> list[Group]:
    """The groups that can still be had: one is lost if the node that scored it is."""
    results = await asyncio.gather(
        *(asyncio.wait_for(reference, timeout) for reference in references), return_exceptions=True
    )
    return [result for result in results if isinstance(result, Group)]


class Producers:
    """Turns requests into scored groups, on the samplers and reward workers."""

    def __init__(self, config: Config, pools: Pools, cluster: Cluster, changes: Changes) -> None:
        self._pools, self._cluster, self._changes = pools, cluster, changes
        self._keys = itertools.count()
        self._idle = self._elapsed = 0.0  # worker-seconds since `usage` was last asked
        self._accounted_at = time.monotonic()
        # A scorer ends its own slow calls, so one that is silent for longer is itself stuck. It may have to
        # start a process for a call first, and between two calls of a grader it pauses for up to 30 s.
        timeouts = [reward.timeout or config.scoring.timeout for reward in config.rewards]
        self._scoring_patience = max(timeouts, default=config.scoring.timeout) + config.timeouts.rollout

    def restore(self, group: Group) -> Scored:
        """For a group that the driver has itself, as from a checkpoint."""
        return Scored(group.rollout.version, GroupSummary.of(group), self._cluster.put(group))

    def serving(self, version: int = 0) -> list[Sampler]:
        """The samplers that have this version or a later one. A new sampler has none at first."""
        ready = self._pools.samplers.ready()
        return [worker for worker in ready if worker.version is not None and worker.version >= version]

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

    def produce(
        self, requests: Sequence[Request], state: TrainerState, samplers: Sequence[Sampler]
    ) -> list[asyncio.Task[Scored]]:
        """Spreads requests over these samplers, of which there must be one.

        A task raises `WorkerLostError`, `InputLostError` or `SamplingError` if its request has to be made again.
        """
        self._account()
        waves: dict[Sampler, dict[int, Request]] = {}
        places = []
        for request in requests:
            worker, key = min(samplers, key=lambda worker: worker.load), next(self._keys)
            worker.load += 1
            waves.setdefault(worker, {})[key] = request
            places.append((worker, key))
        submitted = {worker: worker.send(RolloutActor.submit, wave) for worker, wave in waves.items()}
        return [
            asyncio.create_task(self._score(self._collect(worker, submitted[worker], key), state))
            for worker, key in places
        ]

    def _collect(
        self, worker: Sampler, submitted: Reference[None], key: int
    ) -> tuple[asyncio.Task[int], Reference[Rollout]]:
        version, rollout = worker.send_for_pair(RolloutActor.collect, by_reference(submitted), key)

        def release(task: asyncio.Task[int]) -> None:
            if task.cancelled() and worker.state != "dead":
                worker.send(RolloutActor.cancel, by_reference(submitted), key)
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

    async def _score(self, collected: tuple[asyncio.Task[int], Reference[Rollout]], state: TrainerState) -> Scored:
        sampling, rollout = collected
        started = time.monotonic()
        version = await sampling
        sampled = time.monotonic()
        models = self._pools.reward_models
        results = await together(self._model_reward(pool, rollout) for pool in models.values())
        modelled = dict(zip(models, results, strict=True))
        summary, group = await self._ask(
            self._pools.scorers,
            lambda worker: worker.send_for_pair(RewardActor.score, by_reference(rollout), state, modelled),
        )
        return Scored(version, summary, group, sampled - started, time.monotonic() - sampled)

    async def _model_reward(self, pool: WorkerPool[RewardModelActor], rollout: Reference[Rollout]) -> RewardResult:
        result, _ = await self._ask(
            pool, lambda worker: (worker.send(RewardModelActor.score, by_reference(rollout)), None)
        )
        return result

    async def _ask(self, pool: WorkerPool[A], send: Callable[[WorkerHandle[A]], tuple[Reference[T], U]]) -> tuple[T, U]:
        """Waits for the first of the two things that `send` returns. If the worker is lost, another is asked."""
        while True:
            worker = min(await self._changes.until(pool.ready), key=lambda worker: worker.load)
            awaited, other = send(worker)
            worker.load += 1
            try:
                excused = functools.partial(lambda worker: bool(worker.waiting_for), worker)
                what, seconds = "a group's rewards", self._scoring_patience
                return await worker.wait(awaited, what, "rollout", seconds=seconds, excused=excused), other
            except WorkerLostError:
                continue  # the restart budget bounds this loop
            finally:
                worker.load -= 1
