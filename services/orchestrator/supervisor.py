"""Starts the workers, runs the training loop, and runs it again from the last checkpoint if a learner is lost."""

import asyncio
import math
import time

from ray.util.placement_group import PlacementGroup

from groupwise.config.schema import Config
from groupwise.data.task import Task
from groupwise.errors import RunError
from groupwise.rundir.directory import RunState, Status
from groupwise.services.cluster import nodes
from groupwise.services.orchestrator.checkpointer import Checkpointer, restore
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.control import Control, Signals, StopRequestedError
from groupwise.services.orchestrator.dispatcher import Dispatcher
from groupwise.services.orchestrator.health import Watch
from groupwise.services.orchestrator.loop import Loop
from groupwise.services.orchestrator.replay_queue import Limits
from groupwise.services.orchestrator.weight_sync import WeightSync
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.planner import Plan
from groupwise.services.planning.resources import check_fits, gpus_each
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import run_with_background
from groupwise.services.workers.learner_group import LearnerGroup, LearnerLostError
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.producers import Producers


def queue_limits(config: Config, task: Task) -> tuple[Limits, int]:
    """The queue's limits, and how many steps they come to if no group is filtered out."""
    train = config.train
    draws = max(round(train.epochs * task.order.epoch_size), 1) if train.epochs else None
    replaceable = config.objective.dynamic_sampling
    limits = Limits(train.prompts_per_step, config.staleness_bound, train.steps, draws, replaceable)
    return limits, train.steps or math.ceil((draws or 0) / train.prompts_per_step)


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        task: Task,
        run_logger: RunLogger,
        hardware: Hardware,
        cluster_env: dict[str, str],
        signals: Signals,
    ) -> None:
        config, self._planned = plan.config, plan.memory.learner if plan.memory else None
        self._config, self._task, self._run_logger, self._hardware = config, task, run_logger, hardware
        self._limits, self._steps = queue_limits(config, task)
        self._placement = Placement(config, run_logger, hardware, cluster_env)
        self._producers = Producers(self._placement)
        self._breakers = CircuitBreakers(config, run_logger, self._steps * config.train.prompts_per_step)
        self._control = Control(run_logger, self._placement.changes, signals, self._scale)
        self._loop: Loop | None = None
        self._lost_at: float | None = None
        self.state: RunState = "starting"
        self.error: str | None = None
        self.eviction: str | None = None  # why the cluster made the run stop
        run_logger.display.steps = self._steps

    def status(self) -> Status:
        """Also called from the heartbeat's thread."""
        workers = list(self._placement.workers.values())
        stalled = self._placement.awaiting_capacity and (
            self.state == "starting" or not any(w.role == "rollout" and w.state == "ready" for w in workers)
        )
        return Status(
            state="waiting_for_capacity" if stalled else self.state,
            step=self._run_logger.step,
            steps=self._steps,
            error=self.error or self._control.reason,
            ledger=self._loop.dispatcher.queue.ledger() if self._loop else {},
            updates_skipped=self._loop.updates_skipped if self._loop else 0,
            restarts=self._placement.budget.restarts,
            workers=[worker.status() for worker in workers if worker.state != "dead"],
        )

    def _scale(self, samplers: int) -> None:
        check_fits(self._config.with_values({"rollout.workers": samplers}), self._hardware)
        self._producers.samplers.scale(samplers)

    async def run(self) -> None:
        """Leaves `state` finished or stopped, or raises."""
        try:
            finished = await run_with_background(self._with_workers(), self._control.listen())
        except StopRequestedError:  # without a checkpoint, so the run stands at its last one
            finished = False
            self._run_logger.step = max((each.step for each in self._run_logger.directory.checkpoints()), default=0)
        finally:
            self._placement.remove_all()
        self.state = "finished" if finished else "stopped"

    async def _with_workers(self) -> bool:
        ranks, gpus = int(self._config.learner.workers), gpus_each(self._config, "learner")
        with self._placement.reservation("learner", ranks, gpus) as group:
            return await run_with_background(self._learners_first(group), self._stop_before_eviction(group))

    async def _learners_first(self, group: PlacementGroup) -> bool:
        """Places the learners before any other worker, since they gain most from being on few nodes."""
        await run_with_background(self._placement.await_capacity(group, "the learners"), self._control.until_stopped())
        return await run_with_background(self._recovering(group), self._producers.supervise())

    async def _stop_before_eviction(self, learners: PlacementGroup) -> None:
        """Runs until cancelled. An eviction signals `ray start`, which drains its node; the driver hears nothing."""
        while True:
            if not self._control.stopping and (node := await asyncio.to_thread(nodes.vital_node_draining, learners)):
                self.eviction = f"Stopping because {node} is shutting down."
                self._control.stop(self.eviction)
            await asyncio.sleep(1)

    async def _recovering(self, group: PlacementGroup) -> bool:
        while True:
            await run_with_background(
                self._placement.await_capacity(group, "the learners"), self._control.until_stopped()
            )
            learners = LearnerGroup(self._placement, group, self._planned)
            try:
                return await run_with_background(self._attempt(learners), learners.watch())
            except LearnerLostError as error:
                if error.loss.raised and self._loop is None:  # nothing says that a second start would go better
                    raise RunError(str(error)) from None
                self._placement.budget.charge("learners", error.loss)
                self._run_logger.event("worker_lost", f"{error}; going back to the last checkpoint.", role="learner")
                self._lost_at = time.monotonic()
            finally:
                learners.remove()

    async def _attempt(self, learners: LearnerGroup) -> bool:
        config, run_logger, placement = self._config, self._run_logger, self._placement
        checkpoint = next(reversed(run_logger.directory.checkpoints()), None)
        progress, queue, groups = restore(config, self._limits, self._steps, checkpoint, run_logger, self._task)
        run_logger.rewind(queue.step)
        if queue.step == 0:
            run_logger.directory.rewind(-1)  # the best model is reckoned from the first evaluation, so make that again
        if self._steps > progress.horizon and config.optimizer.schedule != "constant":
            run_logger.notice(
                f"The schedule keeps its {progress.horizon} steps; after them the rate stays at optimizer.min_lr_ratio."
            )

        async def start() -> None:
            run_logger.display.activity("starting the workers")
            started = time.monotonic()
            for notice in await learners.start(progress.horizon, checkpoint.path if checkpoint else None):
                run_logger.notice(notice)
            message = (
                f"The learner is back at step {queue.step} after {time.monotonic() - self._lost_at:.0f} s."
                if self._lost_at
                else None
            )
            run_logger.event("worker_ready", message, role="learner", seconds=time.monotonic() - started)
            if self._loop is None:
                await self._producers.until_ready()

        await run_with_background(start(), self._control.until_stopped())
        dispatcher = Dispatcher(
            queue, groups, self._task, self._producers, self._breakers, placement.changes, self._steps
        )
        weight_sync = WeightSync(placement, learners, self._producers.samplers)
        doctor = Watch(config, run_logger)
        checkpointer = Checkpointer(config, run_logger, learners, doctor, progress, queue.step)
        self._loop = Loop(
            config,
            self._task,
            run_logger,
            self._control,
            self._breakers,
            placement,
            self._producers,
            dispatcher,
            learners,
            weight_sync,
            checkpointer,
            doctor,
        )
        self.state = "running"
        run_logger.display.activity(f"step {queue.step}/{self._steps}")
        return await run_with_background(self._loop.run(), dispatcher.flow(), weight_sync.sync_new_workers())
