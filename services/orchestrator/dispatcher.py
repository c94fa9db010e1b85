"""Keeps prompts flowing through the workers into the replay queue, and hands the learner its batches."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Any

import ray

from groupwise.data.task import OverlongPromptError, Task
from groupwise.errors import InputError
from groupwise.records import Group
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engines.protocol import SamplingError
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.replay_queue import MAX_STRIKES, ReplayQueue, Ticket
from groupwise.services.waiting import Changes, cancel
from groupwise.services.workers.handle import InputLostError, WorkerLostError
from groupwise.services.workers.producers import Producers, Scored


@dataclass(frozen=True)
class StepBatch:
    step: int
    trained: list[Scored]
    filtered: list[Scored]
    epoch: float  # prompts dealt with, in epochs


@dataclass(frozen=True)
class QueueSnapshot:
    ledger: dict[str, Any]
    groups: list[Any]  # references to the queued groups


class Dispatcher:
    def __init__(
        self,
        queue: ReplayQueue,
        restored: list[Group],
        task: Task,
        producers: Producers,
        breakers: CircuitBreakers,
        changes: Changes,
        steps: int,
    ) -> None:
        self.queue = queue
        self._task, self._producers, self._breakers, self._changes, self._steps = (
            task,
            producers,
            breakers,
            changes,
            steps,
        )
        wanted = set(queue.queued_draws())
        self._groups = {
            group.rollout.request.group_id: Scored(group.rollout.version, group.scores, ray.put(group))
            for group in restored
            if group.rollout.request.group_id in wanted
        }
        if len(self._groups) < len(wanted):
            raise InputError("the checkpoint's queue.jsonl is damaged; use --from-step to go back to an earlier one")
        self._under_way: dict[Ticket, asyncio.Task[Scored]] = {}
        self._landed: list[Ticket] = []

    def state(self, step: int) -> TrainerState:
        ledger = self.queue.ledger()
        dealt_with = ledger["trained"] + ledger["filtered"] + ledger["failed"]
        return TrainerState(step, self._steps, dealt_with / self._task.order.epoch_size)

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
        admitted = {}
        while self._producers.serving() and (tickets := self.queue.admit()):
            for ticket in tickets:
                try:
                    admitted[ticket] = self._task.request(ticket.draw)
                except (OverlongPromptError, InputError) as error:
                    self._lose(ticket, error, MAX_STRIKES)
                    self._changes.announce()
        if admitted:
            tasks = self._producers.produce(list(admitted.values()), self.state(next(iter(admitted)).version))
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
            self._breakers.scored(scored.scores, self._task.where(ticket.draw))
            if self.queue.finish(ticket, scored.version, informative=scored.scores.informative):
                self._groups[ticket.draw] = scored

    def _lose(self, ticket: Ticket, error: Exception, strikes: int) -> None:
        if self.queue.lose(ticket, strikes=strikes):
            self._breakers.set_aside(self._task.where(ticket.draw), error)

    def take(self) -> StepBatch | None:
        if (batch := self.queue.take()) is None:
            return None
        self._changes.announce()
        trained, filtered = ([self._groups.pop(each.draw) for each in part] for part in (batch.trained, batch.filtered))
        return StepBatch(batch.step, trained, filtered, self.state(batch.step).epoch)

    def snapshot(self) -> QueueSnapshot:
        return QueueSnapshot(
            self.queue.snapshot(), [self._groups[draw].reference for draw in self.queue.queued_draws()]
        )
