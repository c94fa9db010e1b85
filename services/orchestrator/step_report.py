"""What a finished step leaves in the run's files: its metrics, samples of its completions, and any profile."""

import time

from groupwise.algorithms.advantages import batch_factor
from groupwise.config.schema import Config
from groupwise.data.task import Task, source_names
from groupwise.records import PEAK_MEMORY, Metrics
from groupwise.rundir.groups import sample_rows
from groupwise.rundir.series import non_finite_marks
from groupwise.services.orchestrator.dispatcher import StepBatch
from groupwise.services.orchestrator.profiles import StepProfiles
from groupwise.services.planning.hardware import GIB
from groupwise.services.planning.learner_memory import LearnerMemory
from groupwise.services.reporting.metrics import by_source, mixture_metrics, training_metrics
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.workers.producers import fetch


class StepReporter:
    def __init__(self, config: Config, planned: LearnerMemory | None, run_logger: RunLogger, task: Task) -> None:
        self._by_source = len(source_names(task.train)) > 1
        self._token_texts = task.prompter.token_texts
        self._config, self._planned, self._run_logger = config, planned, run_logger
        self._reported_gib = 0.0
        self.profiles = StepProfiles(config.logging.profile_steps, run_logger)

    async def prepare(self, batch: StepBatch, times: dict[str, float], learned: Metrics) -> Metrics:
        """Saves the samples, and returns the step's row of metrics."""
        sampled = [each.scores for each in (*batch.trained, *batch.filtered)]  # those that were filtered out too
        measure = mixture_metrics if self._config.objective.samples_a_mixture else training_metrics
        metrics = measure(sampled) | learned | _batch_metrics(batch, times) | batch.metrics
        if self._by_source:
            metrics |= by_source(sampled, measure)
        self._report_peak(learned[PEAK_MEMORY] or 0.0)
        await self._save_samples(batch)
        return metrics | non_finite_marks(metrics)

    async def _save_samples(self, batch: StepBatch) -> None:
        count = self._config.logging.samples
        chosen = batch.trained if count == "all" else batch.trained[:count]
        if chosen:
            objective = self._config.objective
            factor = None if objective.has_critic else batch_factor((each.scores for each in batch.trained), objective)
            groups = await fetch([each.reference for each in chosen], self._config.timeouts.rollout)
            rows = (row for group in groups for row in sample_rows(group, batch.step, factor))
            self._run_logger.samples(
                batch.step, [row | {"tokens": self._token_texts(row["token_ids"].tolist())} for row in rows]
            )

    def _report_peak(self, peak: float) -> None:
        """Beside the plan's estimate: at the first step, when it has grown by a fifth, and when it passes the plan."""
        if (planned := self._planned) is None:
            return
        too_low = not planned.holds(peak * GIB)
        if peak > 1.2 * self._reported_gib or (too_low and planned.holds(self._reported_gib * GIB)):
            self._reported_gib, estimate = peak, planned.tensors / GIB
            message = f"The learner's tensors peaked at {peak:.2f} GiB on a GPU; the plan's estimate is {estimate:.2f}"
            ending = ", so the plan is too low for this model." if too_low else " at the longest sequence."
            self._run_logger.event("memory", message + ending, peak_gib=peak, planned_gib=estimate)


def _batch_metrics(batch: StepBatch, times: dict[str, float]) -> Metrics:
    sampled = [each.scores for each in (*batch.trained, *batch.filtered)]
    staleness = [batch.step - 1 - each.version for each in batch.trained]
    step_time = sum(times.values())
    metrics: Metrics = {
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
    return metrics | {f"time/{phase}": seconds for phase, seconds in times.items()}
