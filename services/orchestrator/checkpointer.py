"""When a checkpoint is due, what the driver puts into it, and which ones are kept."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from groupwise.config.curriculum import CurriculumConfig
from groupwise.config.frozen import TeacherConfig
from groupwise.config.schema import Config
from groupwise.data.curriculum import Curriculum
from groupwise.data.task import Task
from groupwise.errors import InputError, RunError
from groupwise.records import Group, Metrics
from groupwise.rundir.checksums import checkpoint_damage
from groupwise.rundir.directory import FORMAT_VERSION, Checkpoint
from groupwise.rundir.groups import group_from_json, group_to_json
from groupwise.services.orchestrator.dispatcher import QueueSnapshot
from groupwise.services.orchestrator.health import HealthMonitor
from groupwise.services.orchestrator.mirror import Mirror
from groupwise.services.orchestrator.replay_queue import Limits, ReplayQueue
from groupwise.services.orchestrator.resume import flatten, learning_changes, ranking_changes
from groupwise.services.reporting.metrics import has_signal
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import cancel, in_thread
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.producers import fetch

# Settings that the first release's checkpoints do not have, as those runs had them.
_ADDED_KEYS: dict[str, Any] = {
    "objective.advantage": None,
    "objective.args": {},
    "objective.reference_model": None,
    "teacher": TeacherConfig(),
    "curriculum": CurriculumConfig(),
    "data.shuffle": True,
}


@dataclass
class RunProgress:
    """How the run has gone so far. It is saved with each checkpoint."""

    horizon: int  # the schedule's length in steps, fixed when the run begins
    evaluation_data: str = ""
    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    evaluated_step: int = 0  # evaluations up to this step are counted above, or cannot be compared
    healthy_step: int | None = None  # the latest checkpoint that followed sound steps


def restore(
    config: Config, limits: Limits, steps: int, checkpoint: Checkpoint | None, run_logger: RunLogger, task: Task
) -> tuple[RunProgress, ReplayQueue, list[Group], Curriculum | None]:
    evaluation_data = " ".join(part.examples.fingerprint for part in task.evaluation)
    if checkpoint is None:
        return RunProgress(steps, evaluation_data), ReplayQueue(limits), [], _curriculum(task, run_logger, {})
    state = checkpoint.state()
    now = flatten(config)
    # A key that a later version added has its default. A reward that was added is a change.
    defaults = flatten(config.with_values(_ADDED_KEYS))
    then = {key: value for key, value in defaults.items() if not fnmatchcase(key, "rewards.*.name")} | state["config"]
    progress = RunProgress(**state["standing"])
    # After going back, the checkpoint that was the best at the time may have been pruned since.
    best_is_gone = progress.best_step not in (None, 0, *(each.step for each in run_logger.directory.checkpoints()))
    if best_is_gone or progress.evaluation_data != evaluation_data or ranking_changes(then, now):
        progress = RunProgress(
            progress.horizon, evaluation_data, evaluated_step=checkpoint.step, healthy_step=progress.healthy_step
        )
    # Groups that were sampled and scored under other settings are sampled again.
    queue = ReplayQueue.restore(limits, state["queue"], keep_groups=not learning_changes(then, now))
    groups = [group_from_json(row) for row in run_logger.directory.queued_groups(checkpoint)]
    learned = state.get("curriculum") or {}
    if any(key.startswith("rewards.") for key in ranking_changes(then, now)):
        learned = learned | {"records": []}  # what was solved under other rewards may not be now
    return progress, queue, groups, _curriculum(task, run_logger, learned)


def _curriculum(task: Task, run_logger: RunLogger, state: dict[str, Any]) -> Curriculum | None:
    return Curriculum(task, run_logger.notice, state) if task.config.has_curriculum else None


class Checkpointer:
    def __init__(
        self,
        config: Config,
        run_logger: RunLogger,
        learners: LearnerGroup,
        doctor: HealthMonitor,
        progress: RunProgress,
        step: int,
        mirror: Mirror | None = None,
    ) -> None:
        self._config, self._run_logger, self._learners, self._doctor = config, run_logger, learners, doctor
        self.progress = progress
        self._mirror = mirror
        self.last_step = self.saved_step = step  # of the last checkpoint that was begun, and that is on disk
        self._writing: asyncio.Task[None] | None = None
        self._last_time = time.monotonic()
        self._skips: float | None = None
        self._sound, self._learning = True, False

    def note_step(self, metrics: Metrics) -> None:
        """A checkpoint is healthy if, since the last one, some group had a signal and no update was skipped."""
        only_ties = metrics.get("frac_groups_skipped") == 1
        self._sound &= (only_ties or metrics["grad_norm"] is not None) and self._skips in (
            None,
            metrics["updates_skipped"],
        )
        self._skips = metrics["updates_skipped"]
        self._learning |= has_signal(metrics, self._config.objective)

    def note_evaluation(self, step: int, metrics: Metrics) -> None:
        settings, progress = self._config.eval, self.progress
        progress.evaluated_step = step
        if settings.best_metric is None:
            return
        if settings.best_metric not in metrics:
            raise InputError(
                f"eval.best_metric: there is no '{settings.best_metric}'; choose from {', '.join(metrics)}"
            )
        value, sign = metrics[settings.best_metric], 1 if settings.best_is == "highest" else -1
        if value is not None and sign * value > (
            -math.inf if progress.best_value is None else sign * progress.best_value
        ):
            progress.best_step, progress.best_value, progress.evaluations_since_best = step, value, 0
        else:
            progress.evaluations_since_best += 1

    def note_late_evaluation(self) -> None:
        """A step is evaluated after its checkpoint was taken if, for instance, a stop cut the first attempt short."""
        for row in self._run_logger.directory.evals():
            if row["step"] == self.last_step > self.progress.evaluated_step:
                self.note_evaluation(self.last_step, row)

    @property
    def out_of_patience(self) -> str | None:
        """Why the run should stop early, if it should."""
        settings = self._config.eval
        if settings.patience and self.progress.evaluations_since_best >= settings.patience:
            return f"no better {settings.best_metric} in {settings.patience} evaluations"
        return None

    def due(self, step: int, *, being_evaluated: bool) -> bool:
        """A step that is still being evaluated may turn out the best, when the learners no longer have it."""
        settings = self._config.checkpoint
        by_steps = settings.every is not None and step % settings.every == 0
        by_time = time.monotonic() - self._last_time >= 60 * (settings.every_minutes or math.inf)
        may_be_best = being_evaluated and self._config.eval.best_metric is not None
        return by_steps or by_time or may_be_best or step == self.progress.best_step

    async def save(self, snapshot: Callable[[], QueueSnapshot]) -> None:
        """Returns when the learners have copied their state; it is written while they train.

        Does nothing at a step that has its checkpoint, nor at step 0, where the base model is one.
        """
        if snapshot().ledger["step"] == self.last_step:
            return
        started, directory = time.monotonic(), self._run_logger.directory
        await self.until_written()
        queue = snapshot()
        step = queue.ledger["step"]
        if self._sound and self._learning and not self._doctor.gone_bad:
            self.progress.healthy_step = step
        state = {"format_version": FORMAT_VERSION, "standing": asdict(self.progress), "config": flatten(self._config)}
        state |= {"curriculum": queue.curriculum} if queue.curriculum else {}
        draft = directory.new_draft(directory.checkpoint_dir(step))
        try:
            async with self._learners.lock:
                await self._learners.begin_save(draft)
        except BaseException:
            directory.discard(draft)
            raise
        self.last_step, self._last_time = step, time.monotonic()
        self._sound, self._learning = True, False
        self._writing = asyncio.create_task(self._write(draft, state, queue, started, self._last_time - started))

    async def _write(
        self, draft: Path, state: dict[str, Any], queue: QueueSnapshot, started: float, pause: float
    ) -> None:
        step, directory, standing = queue.ledger["step"], self._run_logger.directory, state["standing"]
        try:
            written = await self._learners.finish_save()
            # Groups with pictures or routes are large, and are sampled again after a resume rather than saved.
            groups = [] if self._config.data.image_column else await fetch(queue.groups, self._config.timeouts.rollout)
            ledger = queue.ledger
            if len(groups) < len(queue.groups) or any(group.rollout.prompt_routes is not None for group in groups):
                pending = ledger["pending"] + [draw for draw, *_ in ledger["queued"]]
                ledger, groups = ledger | {"pending": pending, "queued": []}, []
            rows = map(group_to_json, groups)
            await in_thread(directory.commit_checkpoint, draft, step, state | {"queue": ledger}, rows, written)
        finally:
            directory.discard(draft)
        self.saved_step = step
        protected = {standing["best_step"], standing["healthy_step"], *self._doctor.good_checkpoints}
        keep = self._config.checkpoint.keep
        await in_thread(directory.prune, keep, protected | {self._mirror and self._mirror.uploading})
        if self._mirror:
            self._mirror.notify(keep, protected)
        seconds, healthy = time.monotonic() - started, standing["healthy_step"] == step
        self._run_logger.event("checkpoint", step=step, seconds=seconds, pause=pause, healthy=healthy)
        self._run_logger.callbacks.call("on_checkpoint", directory.checkpoint_dir(step))

    async def until_written(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    async def watch(self) -> None:
        """Runs until cancelled. Raises if a checkpoint cannot be written, or another trainer has the remote."""
        while True:
            await self.until_written()
            if self._mirror and self._mirror.failure:
                raise self._mirror.failure
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        """Gives up a checkpoint that is still being written."""
        await cancel(filter(None, [self._writing]))

    async def export(self) -> None:
        """Writes the final model, its adapter if it has one, and the best one if a metric was chosen."""
        directory, best = self._run_logger.directory, self.progress.best_step
        for step, target in ((self.last_step, directory.model_dir), (best, directory.best_dir)):
            if not step:
                continue
            if damage := await in_thread(checkpoint_damage, directory.checkpoint_dir(step)):
                if target == directory.model_dir:
                    raise RunError(f"{damage}. Run the same command again to go on from the last whole checkpoint")
                self._run_logger.notice(f"The best model, of step {step}, is not exported: {damage}.")
                return
            if self._config.lora.rank and target == directory.model_dir:
                await self._export(self._learners.export_adapter, step, directory.adapter_dir)
            await self._export(self._learners.export, step, target)
        if best is not None:
            where = f"it is in {directory.best_dir}" if best else "training did not improve on the base model"
            self._run_logger.event(
                "best_model",
                f"The best {self._config.eval.best_metric}, {self.progress.best_value:.4g}, was at step {best}; "
                f"{where}",
            )

    async def _export(self, write: Callable[[Path, Path], Awaitable[list[str]]], step: int, target: Path) -> None:
        directory = self._run_logger.directory
        draft = directory.new_draft(target)
        try:
            for notice in await write(directory.checkpoint_dir(step), draft):
                self._run_logger.notice(f"{target.name}/: {notice}")
            await in_thread(directory.commit_model, draft, target)
        finally:
            directory.discard(draft)
