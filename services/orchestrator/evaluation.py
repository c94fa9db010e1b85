"""Scoring the held-out prompts, with any way of turning requests into scores."""

from collections.abc import Awaitable, Callable

from groupwise.config.schema import EvalConfig
from groupwise.data.task import Task, source_names
from groupwise.records import Metrics, Request, Scores
from groupwise.services.reporting.metrics import by_source, evaluation_metrics

Producer = Callable[[list[Request]], Awaitable[list[Scores]]]


def _measure(task: Task, groups: list[Scores]) -> Metrics:
    several = len(source_names(task.evaluation)) > 1
    return evaluation_metrics(groups) | (by_source(groups, evaluation_metrics) if several else {})


async def evaluate(task: Task, settings: EvalConfig, produce: Producer, report: Callable[[str], None]) -> Metrics:
    metrics = _measure(
        task, await produce(task.evaluation_requests(settings.temperature, settings.completions, report))
    )
    if settings.has_greedy_pass:
        greedy = _measure(task, await produce(task.evaluation_requests(0.0, 1, report)))
        metrics |= {f"greedy/{name}": value for name, value in greedy.items()}
    return metrics
