"""The training loop.

    prompts -> samplers -> scorers -> replay queue -> learners
                  ^                                       |
                  +--------------- weights ---------------+

The pipeline keeps the upper row moving by itself. This loop takes its batches and closes the circle.
"""

import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from groupwise.advantages import batch_factor
from groupwise.config.schema import Config
from groupwise.data.task import Task
from groupwise.errors import RunError
from groupwise.records import Metrics
from groupwise.rundir.groups import sample_rows
from groupwise.services.checkpoints import Checkpoints
from groupwise.services.control import Control, StopRequestedError
from groupwise.services.doctor.watch import Watch
from groupwise.services.evaluation import evaluate
from groupwise.services.fleet import Fleet, fetch
from groupwise.services.fleet_evaluation import on_fleet
from groupwise.services.guards import Guards
from groupwise.services.hiring import Hiring
from groupwise.services.journal import Journal
from groupwise.services.learners import Learners
from groupwise.services.measures import group_metrics, reward_metrics
from groupwise.services.pipeline import Pipeline, StepBatch
from groupwise.services.publisher import Publisher
from groupwise.services.waiting import beside

T = TypeVar("T")


@dataclass
class Loop:
    config: Config
    task: Task
    journal: Journal
    control: Control
    guards: Guards
    hiring: Hiring
    fleet: Fleet
    pipeline: Pipeline
    learners: Learners
    publisher: Publisher
    checkpoints: Checkpoints
    doctor: Watch
    updates_skipped: int = 0

    async def run(self) -> bool:
        """True if the run finished, False if it was stopped. Either way its last step has a checkpoint."""
        evaluated = {row["step"] for row in self.journal.directory.evals()}
        self.checkpoints.note_late_evaluation()
        async with self.learners.lock:
            await self._publish(self.journal.step)
        self.fleet.usage()  # the start-up is not the first step's idle time
        try:
            while True:
                step = self.journal.step
                if self._evaluation_due(step) and step not in evaluated:
                    await self._interruptible(self._evaluate(step))
                    evaluated.add(step)
                if self.pipeline.queue.done or self.checkpoints.out_of_patience:
                    break
                if self.checkpoints.due(step):
                    await self.checkpoints.save(self.pipeline.snapshot())

                waiting = time.monotonic()
                if batch := await self._next_batch():
                    await self._train(batch, time.monotonic() - waiting)
        except StopRequestedError:
            await self.checkpoints.save(self.pipeline.snapshot())
            return False
        await self._finish()
        return True

    async def _train(self, batch: StepBatch, waited: float) -> None:
        self.guards.assembled([each.scores for each in (*batch.trained, *batch.filtered)])
        started = time.monotonic()
        async with self.learners.lock:
            metrics = await self.learners.step([group.reference for group in batch.trained])
            trained = time.monotonic()
            await self._publish(batch.step)
        times = {"wait": waited, "train": trained - started, "broadcast": time.monotonic() - trained}
        metrics = _batch_metrics(batch, times, metrics) | self.fleet.usage()
        await self._save_samples(batch)
        self.journal.metrics(batch.step, metrics)
        self._consult_doctor()
        self.checkpoints.note_step(metrics)
        self.hiring.note_step(batch.step)
        self.updates_skipped = int(metrics["updates_skipped"] or 0)

    async def _publish(self, version: int) -> None:
        await self.publisher.publish(version)
        self.pipeline.publish(version)

    async def _interruptible(self, work: Coroutine[Any, Any, T]) -> T:
        return await beside(work, self.control.until_stopped())

    async def _next_batch(self) -> StepBatch | None:
        """Between steps the learner's state and the queue's agree, so this is where commands take effect."""
        while not self.control.stopping:
            if self.control.take_checkpoint_request():
                await self.checkpoints.save(self.pipeline.snapshot())
            elif (batch := self.pipeline.take()) or self.pipeline.queue.done:
                return batch
            else:
                await self.hiring.changes.next()
        raise StopRequestedError

    def _evaluation_due(self, step: int) -> bool:
        every = self.config.eval.every
        return bool(self.task.evaluation) and (
            step == 0 or self.pipeline.queue.done or bool(every and step % every == 0)
        )

    async def _evaluate(self, step: int) -> None:
        self.journal.display.activity(f"step {step}: evaluating")
        started = time.monotonic()
        produce = on_fleet(self.fleet, self.hiring.changes, self.guards, self.pipeline.state(step))
        metrics = await evaluate(self.task, self.config.eval, produce, self.journal.notice)
        self.checkpoints.note_evaluation(step, metrics)
        self.journal.evaluation(step, metrics | {"time/evaluation": time.monotonic() - started})
        self._consult_doctor()

    def _consult_doctor(self) -> None:
        self.doctor.examine()
        if (finding := self.doctor.reason_to_stop) and not self.control.stopping and not self.pipeline.queue.done:
            self.control.stop(f"Stopping on {finding.code} (doctor.stop_on_error): {finding.evidence}")

    async def _save_samples(self, batch: StepBatch) -> None:
        count = self.config.logging.samples
        chosen = batch.trained if count == "all" else batch.trained[:count]
        if chosen:
            objective = self.config.objective
            factor = None if objective.has_critic else batch_factor((each.scores for each in batch.trained), objective)
            groups = await fetch([each.reference for each in chosen], self.config.timeouts.rollout)
            self.journal.directory.add_samples(
                batch.step, (row for group in groups for row in sample_rows(group, batch.step, factor))
            )

    async def _finish(self) -> None:
        if self.journal.step == 0:
            raise RunError(f"no prompt was left to train on: {self.pipeline.queue.ledger()}")
        if not self.pipeline.queue.done:
            self.journal.event(
                "early_stop",
                f"Stopping early: no better {self.config.eval.best_metric} in {self.config.eval.patience} evaluations.",
            )
        self.journal.display.activity("saving the model")
        await self.checkpoints.save(self.pipeline.snapshot())
        await self.checkpoints.export()


def _batch_metrics(batch: StepBatch, times: dict[str, float], learned: Metrics) -> Metrics:
    """Rewards and lengths cover everything sampled for the step, groups that were filtered out included."""
    sampled = [each.scores for each in (*batch.trained, *batch.filtered)]
    staleness = [batch.step - 1 - each.version for each in batch.trained]
    step_time = sum(times.values())
    return (
        reward_metrics(sampled)
        | group_metrics(sampled)
        | learned
        | {
            "epoch": batch.epoch,
            "staleness/mean": sum(staleness) / len(staleness),
            "staleness/max": max(staleness),
            "groups_filtered": len(batch.filtered),
            "step_time": step_time,
            "time/unix": time.time(),
            "tokens_per_second": sum(sum(scores.lengths) for scores in sampled) / step_time,
            "time/sampling": sum(each.sampling_time for each in batch.trained) / len(batch.trained),
            "time/scoring": sum(each.scoring_time for each in batch.trained) / len(batch.trained),
        }
        | {f"time/{phase}": seconds for phase, seconds in times.items()}
    )
