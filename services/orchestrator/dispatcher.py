"""Keeps prompts flowing through the workers into the replay queue, and hands the learner its batches."""

import asyncio
import functools
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from groupwise.data.curriculum import Curriculum
from groupwise.data.task import OverlongPromptError
from groupwise.errors import InputError
from groupwise.records import Group, Metrics, Request
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engines.protocol import SamplingError
from groupwise.services.orchestrator.batch_source import SourceSnapshot, StepBatch
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.replay_queue import MAX_STRIKES, Batch, ReplayQueue, Ticket
from groupwise.services.waiting import Changes, cancel, run_with_background
from groupwise.services.workers.handle import InputLostError, WorkerLostError
from groupwise.services.workers.producers import Producers, Sampler, Scored

# Seconds. Handing out a step's prompts keeps the driver busy, and must not hold up a step that could begin.
_LEARNER_FIRST = 0.03


@dataclass(frozen=True)
class Draws:
    """Turns the queue's draw numbers into requests."""

    request: Callable[[int], Request]
    where: Callable[[int], str]  # the draw's row, for messages
    state: Callable[[int], TrainerState]  # what rewards are told at a step


@dataclass(frozen=True)
class _Taken:
    entries: Batch
    groups: dict[int, Scored]  # by draw
    metrics: Metrics


class Dispatcher:
    """The replay queue as a `BatchSource`: it has the draws sampled and scored, and asks again for lost ones."""

    _last: _Taken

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
        self.queue, self._draws, self._curriculum = queue, draws, curriculum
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
        self._is_held = False

    def _training_samplers(self) -> list[Sampler]:
        """Those that an evaluation holds get training's requests only if there are no others."""
        serving = self._producers.serving(self.queue.version or 0)
        return [worker for worker in serving if not worker.held] or serving

    def publish(self, version: int) -> None:
        if self.queue.version is None:
            self._producers.usage()  # the start-up is not the first step's idle time
        self.queue.publish(version)
        if self.queue.peek():
            self._is_held = True
            asyncio.get_running_loop().call_later(_LEARNER_FIRST, self._release)
        self._dispatch()

    def _release(self) -> None:
        self._is_held = False
        self._changes.announce()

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
        while samplers and not self._is_held and (tickets := self.queue.admit(self._curriculum)):
            for ticket in tickets:
                try:
                    admitted[ticket] = self._draws.request(ticket.draw)
                except (OverlongPromptError, InputError) as error:
                    self._lose(ticket, error, MAX_STRIKES)
        if self.queue.untrained != untrained:  # which may have ended the run
            self._changes.announce()
        if admitted:
            state = self._draws.state(next(iter(admitted)).version)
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
            self._breakers.scored(scored.scores, self._draws.where(ticket.draw))
            if self.queue.finish(ticket, scored.version, informative=scored.scores.informative):
                self._groups[ticket.draw] = scored

    def _lose(self, ticket: Ticket, error: Exception, strikes: int) -> None:
        if self.queue.lose(ticket, strikes=strikes):
            self._breakers.set_aside(self._draws.where(ticket.draw), error)

    async def score_all(self) -> list[Scored]:
        """For a queue whose one batch is all of its draws: those that are not set aside, in their order."""
        self.queue.publish(0)
        await run_with_background(self._changes.until(lambda: self.queue.done or self.queue.take()), self.flow())
        return [self._groups[draw] for draw in sorted(self._groups)]

    @property
    def step(self) -> int:
        return self.queue.step

    @property
    def done(self) -> bool:
        return self.queue.done

    def ledger(self) -> dict[str, int]:
        return self.queue.ledger()

    def trainer_state(self, step: int) -> TrainerState:
        return self._draws.state(step)

    def peek(self) -> list[Scored]:
        return [self._groups[entry.draw] for entry in self.queue.peek()]

    def take(self) -> StepBatch | None:
        if (entries := self.queue.take()) is None:
            return None
        self._changes.announce()
        groups = {entry.draw: self._groups.pop(entry.draw) for entry in (*entries.trained, *entries.filtered)}
        trained, filtered = ([groups[entry.draw] for entry in part] for part in (entries.trained, entries.filtered))
        staleness = [entries.step - 1 - group.version for group in trained]
        metrics: Metrics = {
            "epoch": self.trainer_state(entries.step).epoch,
            "staleness/mean": statistics.fmean(staleness),
            "staleness/max": max(staleness),
            "groups_filtered": len(filtered),
            "time/sampling": statistics.fmean(group.sampling_time for group in trained),
            "time/scoring": statistics.fmean(group.scoring_time for group in trained),
        }
        if self._curriculum:
            self._curriculum.observe(entries.step, ((draw, group.scores) for draw, group in groups.items()))
            metrics |= self._curriculum.metrics(self.ledger()["skipped"])
        self._last = _Taken(entries, groups, metrics)
        return StepBatch(entries.step, trained, filtered, entries.steps_saved)

    def give_back(self, lost: Collection[int]) -> None:
        draws = {self._last.entries.trained[place].draw for place in lost}
        self._groups |= {draw: group for draw, group in self._last.groups.items() if draw not in draws}
        self.queue.give_back(self._last.entries, draws)
        if self._curriculum:
            self._curriculum.undo()
        self._changes.announce()

    def metrics(self) -> Metrics:
        return self._last.metrics | self._producers.usage()

    def check(self) -> None:
        self._breakers.assembled([group.scores for group in self._last.groups.values()])

    def snapshot(self) -> SourceSnapshot:
        state = {"queue": self.queue.snapshot(), "curriculum": self._curriculum and self._curriculum.state()}
        return SourceSnapshot(state, [self._groups[draw].reference for draw in self.queue.queued_draws()])
