"""Starts the workers, runs the training loop, and runs it again from the last checkpoint if a learner is lost."""

import asyncio
import math
import time

from ray.util.placement_group import PlacementGroup

from groupwise.config.schema import Config
from groupwise.data.task import Task
from groupwise.errors import RunError
from groupwise.rundir.directory import RunState, Status
from groupwise.services import checkpoints, nodes
from groupwise.services.control import Control, Signals, StopRequestedError
from groupwise.services.doctor.watch import Watch
from groupwise.services.fleet import Fleet
from groupwise.services.guards import Guards
from groupwise.services.hiring import Hiring
from groupwise.services.journal import Journal
from groupwise.services.learners import LearnerLostError, Learners
from groupwise.services.loop import Loop
from groupwise.services.pipeline import Pipeline
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.planner import Plan
from groupwise.services.planning.resources import check_fits, gpus_each
from groupwise.services.publisher import Publisher
from groupwise.services.replay import Limits
from groupwise.services.waiting import beside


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
        journal: Journal,
        hardware: Hardware,
        cluster_env: dict[str, str],
        signals: Signals,
    ) -> None:
        config, self._planned = plan.config, plan.memory.learner if plan.memory else None
        self._config, self._task, self._journal, self._hardware = config, task, journal, hardware
        self._limits, self._steps = queue_limits(config, task)
        self._hiring = Hiring(config, journal, hardware, cluster_env)
        self._fleet = Fleet(self._hiring)
        self._guards = Guards(config, journal, self._steps * config.train.prompts_per_step)
        self._control = Control(journal, self._hiring.changes, signals, self._scale)
        self._loop: Loop | None = None
        self._lost_at: float | None = None
        self.state: RunState = "starting"
        self.error: str | None = None
        self.eviction: str | None = None  # why the cluster made the run stop
        journal.display.steps = self._steps

    def status(self) -> Status:
        """Also called from the heartbeat's thread."""
        workers = list(self._hiring.workers.values())
        stalled = self._hiring.awaiting_capacity and (
            self.state == "starting" or not any(w.role == "rollout" and w.state == "ready" for w in workers)
        )
        return Status(
            state="waiting_for_capacity" if stalled else self.state,
            step=self._journal.step,
            steps=self._steps,
            error=self.error or self._control.reason,
            ledger=self._loop.pipeline.queue.ledger() if self._loop else {},
            updates_skipped=self._loop.updates_skipped if self._loop else 0,
            restarts=self._hiring.restarts,
            workers=[worker.status() for worker in workers if worker.state != "dead"],
        )

    def _scale(self, samplers: int) -> None:
        check_fits(self._config.with_values({"rollout.workers": samplers}), self._hardware)
        self._fleet.samplers.scale(samplers)

    async def run(self) -> None:
        """Leaves `state` finished or stopped, or raises."""
        try:
            finished = await beside(self._with_workers(), self._control.listen())
        except StopRequestedError:  # without a checkpoint, so the run stands at its last one
            finished = False
            self._journal.step = max((each.step for each in self._journal.directory.checkpoints()), default=0)
        finally:
            self._hiring.dismiss_all()
        self.state = "finished" if finished else "stopped"

    async def _with_workers(self) -> bool:
        ranks, gpus = int(self._config.learner.workers), gpus_each(self._config, "learner")
        with self._hiring.reservation("learner", ranks, gpus) as group:
            return await beside(self._learners_first(group), self._stop_before_eviction(group))

    async def _learners_first(self, group: PlacementGroup) -> bool:
        """They gain most from being on few nodes."""
        await beside(self._hiring.await_capacity(group, "the learners"), self._control.until_stopped())
        return await beside(self._recovering(group), self._fleet.supervise())

    async def _stop_before_eviction(self, learners: PlacementGroup) -> None:
        """Runs until cancelled. An eviction signals `ray start`, which drains its node; the driver hears nothing."""
        while True:
            if not self._control.stopping and (node := await asyncio.to_thread(nodes.vital_node_draining, learners)):
                self.eviction = f"Stopping because {node} is shutting down."
                self._control.stop(self.eviction)
            await asyncio.sleep(1)

    async def _recovering(self, group: PlacementGroup) -> bool:
        while True:
            await beside(self._hiring.await_capacity(group, "the learners"), self._control.until_stopped())
            learners = Learners(self._hiring, group, self._planned)
            try:
                return await beside(self._attempt(learners), learners.watch())
            except LearnerLostError as error:
                if error.loss.raised and self._loop is None:  # nothing says that a second start would go better
                    raise RunError(str(error)) from None
                self._hiring.charge("learners", error.loss)
                self._journal.event("worker_lost", f"{error}; going back to the last checkpoint.", role="learner")
                self._lost_at = time.monotonic()
            finally:
                learners.dismiss()

    async def _attempt(self, learners: Learners) -> bool:
        config, journal, hiring = self._config, self._journal, self._hiring
        checkpoint = next(reversed(journal.directory.checkpoints()), None)
        standing, queue, groups = checkpoints.restore(
            config, self._limits, self._steps, checkpoint, journal, self._task
        )
        journal.rewind(queue.step)
        if queue.step == 0:
            journal.directory.rewind(-1)  # the best model is reckoned from the first evaluation, so make that again
        if self._steps > standing.horizon and config.optimizer.schedule != "constant":
            journal.notice(
                f"The schedule keeps its {standing.horizon} steps; after them the rate stays at optimizer.min_lr_ratio."
            )

        async def start() -> None:
            journal.display.activity("starting the workers")
            started = time.monotonic()
            for notice in await learners.start(standing.horizon, checkpoint.path if checkpoint else None):
                journal.notice(notice)
            message = (
                f"The learner is back at step {queue.step} after {time.monotonic() - self._lost_at:.0f} s."
                if self._lost_at
                else None
            )
            journal.event("worker_ready", message, role="learner", seconds=time.monotonic() - started)
            if self._loop is None:
                await self._fleet.at_full_strength()

        await beside(start(), self._control.until_stopped())
        pipeline = Pipeline(queue, groups, self._task, self._fleet, self._guards, hiring.changes, self._steps)
        publisher = Publisher(hiring, learners, self._fleet.samplers)
        doctor = Watch(config, journal)
        keeper = checkpoints.Checkpoints(config, journal, learners, doctor, standing, queue.step)
        self._loop = Loop(
            config,
            self._task,
            journal,
            self._control,
            self._guards,
            hiring,
            self._fleet,
            pipeline,
            learners,
            publisher,
            keeper,
            doctor,
        )
        self.state = "running"
        journal.display.activity(f"step {queue.step}/{self._steps}")
        return await beside(self._loop.run(), pipeline.flow(), publisher.welcome_newcomers())
