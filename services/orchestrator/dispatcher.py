"""Keeps prompts flowing through the workers into the replay queue, and hands the learner its batches."""

import asyncio
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from groupwise.data.curriculum import Curriculum
from groupwise.data.task import OverlongPromptError
from groupwise.errors import InputError
from groupwise.records import Group, Metrics, Request
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engines.protocol import SamplingError
from groupwise.services.cluster.cluster import Reference
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.replay_queue import MAX_STRIKES, Batch, ReplayQueue, Ticket
from groupwise.services.waiting import Changes, cancel, run_with_background
from groupwise.services.workers.handle import InputLostError, WorkerLostError
from groupwise.services.workers.producers import Producers, Sampler, Scored


@dataclass(frozen=True)
class Draws:
    """What the queue's draw numbers stand for."""

    request: Callable[[int], Request]
    where: Callable[[int], str]  # the draw's row, for messages
    state: Callable[[int], TrainerState]  # what rewards are told at a step


@dataclass(frozen=True)
class StepBatch:
    step: int
    trained: list[Scored]
    filtered: list[Scored]
    epoch: float  # prompts dealt with, in epochs
    entries: Batch
    metrics: Metrics  # the curriculum's


@dataclass(frozen=True)
class QueueSnapshot:
    ledger: dict[str, Any]
    groups: list[Reference[Group]]  # those that are queued
    curriculum: dict[str, Any] | None


class Dispatcher:
    """Samples and scores a queue's draws, and asks again for those that are lost."""

    def __init__(
        self,
        queue: ReplayQueue,
        draws: Draws,
        producers: Producers,
        breakers: CircuitBreakers,
        changes: Changes,
        restored: Sequence[Group] = (),
        curriculum: Curriculum | None = None,
        samplers: Callable[[], list[Sampler]] | None = None,
    ) -> None:
        self._samplers = samplers or self._training_samplers
        self.queue, self.draws, self._curriculum = queue, draws, curriculum
        self._producers, self._breakers, self._changes = producers, breakers, changes
        wanted = set(queue.queued_draws())
        self._groups = {
            group.rollout.request.group_id: producers.restore(group)
            for group in restored
            if group.rollout.request.group_id in wanted
        }
        if len(self._groups) < len(wanted):
            raise InputError("the checkpoint's queue.jsonl is damaged; use --from-step to go back to an earlier one")
        self._under_way: dict[Ticket, asyncio.Task[Scored]] = {}
        self._landed: list[Ticket] = []

    def _training_samplers(self) -> list[Sampler]:
        """Those that an evaluation holds get training's requests only if there are no others."""
        serving = self._producers.serving(self.queue.version or 0)
        return [worker for worker in serving if not worker.held] or serving

    def publish(self, version: int) -> None:
        self.queue.publish(version)
        self._dispatch()

    async def flow(self) -> None:
        """Runs until cancelled."""
        try:
            while True:
                landed, self._landed = self._landed, []
                for ticket in landed:
                    self._settle(ticket, self._under_way.pop(ticket))
                self._dispatch()
                if landed:
                    self._changes.announce()
                await self._changes.next()
        finally:
            await cancel(self._under_way.values())

    def _dispatch(self) -> None:
        admitted, untrained, samplers = {}, self.queue.untrained, self._samplers()
        while samplers and (tickets := self.queue.admit(self._curriculum)):
            for ticket in tickets:
                try:
                    admitted[ticket] = self.draws.request(ticket.draw)
                except (OverlongPromptError, InputError) as error:
                    self._lose(ticket, error, MAX_STRIKES)
        if self.queue.untrained != untrained:  # which may have ended the run
            self._changes.announce()
        if admitted:
            state = self.draws.state(next(iter(admitted)).version)
            tasks = self._producers.produce(list(admitted.values()), state, samplers)
            for ticket, task in zip(admitted, tasks, strict=True):
                self._under_way[ticket] = task
                task.add_done_callback(functools.partial(self._land, ticket))

    def _land(self, ticket: Ticket, _: object) -> None:
        self._landed.append(ticket)
        self._changes.announce()

    def _settle(self, ticket: Ticket, task: asyncio.Task[Scored]) -> None:
        try:
            scored = task.result()
        except (WorkerLostError, InputLostError) as error:
            self._lose(ticket, error, 0)
        except SamplingError as error:
            self._lose(ticket, error, 1)
        else:
            self._breakers.scored(scored.scores, self.draws.where(ticket.draw))
            if self.queue.finish(ticket, scored.version, informative=scored.scores.informative):
                self._groups[ticket.draw] = scored

    def _lose(self, ticket: Ticket, error: Exception, strikes: int) -> None:
        if self.queue.lose(ticket, strikes=strikes):
            self._breakers.set_aside(self.draws.where(ticket.draw), error)

    async def changed(self) -> None:
        """Returns when `take` may have another answer, or a command has come."""
        await self._changes.next()

    def usage(self) -> Metrics:
        """Of the samplers, since it was last asked."""
        return self._producers.usage()

    async def score_all(self) -> list[Scored]:
        """For a queue whose one batch is all of its draws: those that are not set aside, in their order."""
        self.publish(0)
        await run_with_background(self._changes.until(lambda: self.queue.done or self.queue.take()), self.flow())
        return [self._groups[draw] for draw in sorted(self._groups)]

    def peek(self) -> list[Scored]:
        """The groups that `take` would train on now."""
        return [self._groups[each.draw] for each in self.queue.peek()]

    def take(self) -> StepBatch | None:
        if (batch := self.queue.take()) is None:
            return None
        self._changes.announce()
        trained, filtered = ([self._groups.pop(each.draw) for each in part] for part in (batch.trained, batch.filtered))
        metrics: Metrics = {}
        if self._curriculum:
            pairs = zip((*batch.trained, *batch.filtered), (*trained, *filtered), strict=True)
            self._curriculum.observe(batch.step, ((entry.draw, group.scores) for entry, group in pairs))
            metrics = self._curriculum.metrics(self.queue.ledger()["skipped"])
        return StepBatch(batch.step, trained, filtered, self.draws.state(batch.step).epoch, batch, metrics)

    def check(self, batch: StepBatch) -> None:
        """Once the batch has been trained on. Raises if there has long been nothing to learn from."""
        self._breakers.assembled([each.scores for each in (*batch.trained, *batch.filtered)])

    def give_back(self, batch: StepBatch, lost: Collection[int] = ()) -> None:
        """For a batch that was not trained on. `lost` has the places of the groups to be sampled again."""
        entries = batch.entries
        draws = {entries.trained[place].draw for place in lost}
        pairs = zip((*entries.trained, *entries.filtered), (*batch.trained, *batch.filtered), strict=True)
        self._groups |= {entry.draw: group for entry, group in pairs if entry.draw not in draws}
        self.queue.give_back(entries, draws)
        if self._curriculum:
            self._curriculum.undo()
        self._changes.announce()

    def snapshot(self) -> QueueSnapshot:
        queued = [self._groups[draw].reference for draw in self.queue.queued_draws()]
        return QueueSnapshot(self.queue.snapshot(), queued, self._curriculum.state() if self._curriculum else None)
