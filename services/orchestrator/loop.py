"""The training loop.

    prompts -> samplers -> scorers -> replay queue -> learners
                  ^                                       |
                  +--------------- weights ---------------+

The dispatcher keeps the upper row moving by itself. This loop takes its batches and closes the circle.
"""

import time
from dataclasses import dataclass, field

from groupwise.errors import RunError
from groupwise.records import Metrics
from groupwise.services.orchestrator.checkpointer import Checkpointer
from groupwise.services.orchestrator.control import Control, StopRequestedError
from groupwise.services.orchestrator.dispatcher import Dispatcher, StepBatch
from groupwise.services.orchestrator.evaluator import Evaluator
from groupwise.services.orchestrator.health import HealthMonitor
from groupwise.services.orchestrator.step_report import StepReporter
from groupwise.services.orchestrator.weight_sync import WeightSync
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import together
from groupwise.services.workers.learner_group import LearnerGroup


@dataclass
class Loop:
    dispatcher: Dispatcher
    learners: LearnerGroup
    weight_sync: WeightSync
    evaluator: Evaluator
    checkpoints: Checkpointer
    doctor: HealthMonitor
    control: Control
    reporter: StepReporter
    run_logger: RunLogger
    step: int = field(init=False)  # the last that is complete
    updates_skipped: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.step = self.checkpoints.last_step

    async def run(self) -> bool:
        """True if the run finished, False if it was stopped. Either way its last step has a checkpoint."""
        try:
            await self._steps()
        except StopRequestedError:
            await self.save()
            return False
        await self._finish()
        return True

    async def _steps(self) -> None:
        self.checkpoints.note_late_evaluation()
        self.reporter.profiles.note_start(self.step)
        if self.step == 0 and self.doctor.checks_sampler:  # after a resume, queued groups may be stale
            self.learners.check_sampler()
        async with self.learners.lock:
            await self.weight_sync.publish(self.step)
        self.dispatcher.usage()  # the start-up is not the first step's idle time
        while True:
            while self._evaluation_is_due:
                await self.control.interruptible(self._evaluate())
            if self._is_over:
                return
            if self.checkpoints.due(self.step, being_evaluated=self.evaluator.under_way == self.step):
                await self._checkpoint()

            waiting = time.monotonic()
            if batch := await self._next_batch():
                await self._train(batch, time.monotonic() - waiting)

    @property
    def _is_over(self) -> bool:
        return self.dispatcher.queue.done or bool(self.checkpoints.out_of_patience)

    @property
    def _evaluation_is_due(self) -> bool:
        return self.evaluator.due(self.step, last=self._is_over)

    def abandon(self) -> None:
        """The run stops without a checkpoint, and so stands at its last one."""
        self.step = self.checkpoints.saved_step

    async def _train(self, batch: StepBatch, waited: float) -> None:
        started = time.monotonic()
        if lost := await self.learners.receive(batch.trained):
            self.dispatcher.give_back(batch, lost)
            self.run_logger.event("groups_lost", f"{len(lost)} scored groups were lost, and are sampled again.")
            return
        async with self.learners.lock:
            await self.reporter.profiles.begin(self.learners, batch.step)
            learned = await self.learners.step(batch.entries.steps_saved)
            trained, failure = time.monotonic(), None
            try:
                await together([self.weight_sync.publish(batch.step), self.learners.prefetch(self.dispatcher.peek())])
            except RunError as error:  # the step itself is sound, so it is recorded and can be saved
                failure = error
        times = {"wait": waited, "train": trained - started, "broadcast": time.monotonic() - trained}
        learned |= self.dispatcher.usage() | {"broadcast/bytes": self.weight_sync.bytes}
        metrics = await self.reporter.prepare(batch, times, learned)
        self.step, self.updates_skipped = batch.step, int(metrics["updates_skipped"] or 0)
        self.checkpoints.note_step(metrics)
        self.run_logger.metrics(self.step, metrics)
        await self.reporter.profiles.finish(self.learners)
        if failure:
            raise failure
        self._consult_doctor()
        self.dispatcher.check(batch)

    async def _next_batch(self) -> StepBatch | None:
        """Between steps the learner's state and the queue's agree, so this is where commands take effect."""
        while not self.control.stopping:
            if self.control.take_checkpoint_request():
                await self._checkpoint()
            elif (batch := self.dispatcher.take()) or self.dispatcher.queue.done:
                return batch
            else:
                await self.dispatcher.changed()
        raise StopRequestedError

    async def _evaluate(self) -> None:
        await self.evaluator.until_done()
        if self._evaluation_is_due:
            await self.evaluator.start(self.dispatcher.draws.state(self.step), self._report, last=self._is_over)

    def _report(self, step: int, evaluation: Metrics) -> None:
        self.checkpoints.note_evaluation(step, evaluation)
        self.run_logger.evaluation(step, evaluation)
        self._consult_doctor()

    async def _checkpoint(self) -> None:
        if self.evaluator.under_way not in (None, self.step):  # a resume could not make up for that evaluation
            await self.control.interruptible(self.evaluator.until_done())
        await self.checkpoints.save(self.dispatcher.snapshot)

    async def save(self) -> None:
        """Returns when the last step's checkpoint is on disk, unless the learners are past it or broken."""
        if self.learners.are_sound and self.step == self.dispatcher.queue.step:
            await self.checkpoints.save(self.dispatcher.snapshot)
        await self.checkpoints.until_written()

    def _consult_doctor(self) -> None:
        self.doctor.examine(self.step)
        finding = self.doctor.reason_to_stop(self.step)
        if finding and not self.control.stopping and not self.dispatcher.queue.done:
            self.control.stop(f"Stopping on {finding.code} (doctor.stop_on_error): {finding.evidence}")

    async def _finish(self) -> None:
        if self.step == 0:
            raise RunError(f"no prompt was left to train on: {self.dispatcher.queue.ledger()}")
        if not self.dispatcher.queue.done:
            self.run_logger.event("early_stop", f"Stopping early: {self.checkpoints.out_of_patience}.")
        self.run_logger.display.activity("saving the model")
        await self.save()
        await self.checkpoints.export()
