"""The training loop.

    prompts -> samplers -> scorers -> replay queue -> learners
                  ^                                       |
                  +--------------- weights ---------------+

The dispatcher keeps the upper row moving by itself. This loop takes its batches and closes the circle.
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
from groupwise.services.orchestrator.checkpointer import Checkpointer
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.control import Control, StopRequestedError
from groupwise.services.orchestrator.dispatcher import Dispatcher, StepBatch
from groupwise.services.orchestrator.evaluation import evaluate
from groupwise.services.orchestrator.evaluator import on_workers
from groupwise.services.orchestrator.health import Watch
from groupwise.services.orchestrator.weight_sync import WeightSync
from groupwise.services.reporting.metrics import group_metrics, reward_metrics
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import run_with_background
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.producers import Producers, fetch

T = TypeVar("T")


@dataclass
class Loop:
    config: Config
    task: Task
    run_logger: RunLogger
    control: Control
    breakers: CircuitBreakers
    placement: Placement
    producers: Producers
    dispatcher: Dispatcher
    learners: LearnerGroup
    weight_sync: WeightSync
    checkpoints: Checkpointer
    doctor: Watch
    updates_skipped: int = 0

    async def run(self) -> bool:
        """True if the run finished, False if it was stopped. Either way its last step has a checkpoint."""
        evaluated = {row["step"] for row in self.run_logger.directory.evals()}
        self.checkpoints.note_late_evaluation()
        async with self.learners.lock:
            await self._publish(self.run_logger.step)
        self.producers.usage()  # the start-up is not the first step's idle time
        try:
            while True:
                step = self.run_logger.step
                if self._evaluation_due(step) and step not in evaluated:
                    await self._interruptible(self._evaluate(step))
                    evaluated.add(step)
                if self.dispatcher.queue.done or self.checkpoints.out_of_patience:
                    break
                if self.checkpoints.due(step):
                    await self.checkpoints.save(self.dispatcher.snapshot())

                waiting = time.monotonic()
                if batch := await self._next_batch():
                    await self._train(batch, time.monotonic() - waiting)
        except StopRequestedError:
            await self.checkpoints.save(self.dispatcher.snapshot())
            return False
        await self._finish()
        return True

    async def _train(self, batch: StepBatch, waited: float) -> None:
        self.breakers.assembled([each.scores for each in (*batch.trained, *batch.filtered)])
        started = time.monotonic()
        async with self.learners.lock:
            metrics = await self.learners.step([group.reference for group in batch.trained])
            trained = time.monotonic()
            await self._publish(batch.step)
        times = {"wait": waited, "train": trained - started, "broadcast": time.monotonic() - trained}
        metrics = _batch_metrics(batch, times, metrics) | self.producers.usage()
        await self._save_samples(batch)
        self.run_logger.metrics(batch.step, metrics)
        self._consult_doctor()
        self.checkpoints.note_step(metrics)
        self.placement.budget.note_step(batch.step)
        self.updates_skipped = int(metrics["updates_skipped"] or 0)

    async def _publish(self, version: int) -> None:
        await self.weight_sync.publish(version)
        self.dispatcher.publish(version)

    async def _interruptible(self, work: Coroutine[Any, Any, T]) -> T:
        return await run_with_background(work, self.control.until_stopped())

    async def _next_batch(self) -> StepBatch | None:
        """Between steps the learner's state and the queue's agree, so this is where commands take effect."""
        while not self.control.stopping:
            if self.control.take_checkpoint_request():
                await self.checkpoints.save(self.dispatcher.snapshot())
            elif (batch := self.dispatcher.take()) or self.dispatcher.queue.done:
                return batch
            else:
                await self.placement.changes.next()
        raise StopRequestedError

    def _evaluation_due(self, step: int) -> bool:
        every = self.config.eval.every
        return bool(self.task.evaluation) and (
            step == 0 or self.dispatcher.queue.done or bool(every and step % every == 0)
        )

    async def _evaluate(self, step: int) -> None:
        self.run_logger.display.activity(f"step {step}: evaluating")
        started = time.monotonic()
        produce = on_workers(self.producers, self.placement.changes, self.breakers, self.dispatcher.state(step))
        metrics = await evaluate(self.task, self.config.eval, produce, self.run_logger.notice)
        self.checkpoints.note_evaluation(step, metrics)
        self.run_logger.evaluation(step, metrics | {"time/evaluation": time.monotonic() - started})
        self._consult_doctor()

    def _consult_doctor(self) -> None:
        self.doctor.examine()
        if (finding := self.doctor.reason_to_stop) and not self.control.stopping and not self.dispatcher.queue.done:
            self.control.stop(f"Stopping on {finding.code} (doctor.stop_on_error): {finding.evidence}")

    async def _save_samples(self, batch: StepBatch) -> None:
        count = self.config.logging.samples
        chosen = batch.trained if count == "all" else batch.trained[:count]
        if chosen:
            objective = self.config.objective
            factor = None if objective.has_critic else batch_factor((each.scores for each in batch.trained), objective)
            groups = await fetch([each.reference for each in chosen], self.config.timeouts.rollout)
            self.run_logger.directory.add_samples(
                batch.step, (row for group in groups for row in sample_rows(group, batch.step, factor))
            )

    async def _finish(self) -> None:
        if self.run_logger.step == 0:
            raise RunError(f"no prompt was left to train on: {self.dispatcher.queue.ledger()}")
        if not self.dispatcher.queue.done:
            self.run_logger.event(
                "early_stop",
                f"Stopping early: no better {self.config.eval.best_metric} in {self.config.eval.patience} evaluations.",
            )
        self.run_logger.display.activity("saving the model")
        await self.checkpoints.save(self.dispatcher.snapshot())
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
