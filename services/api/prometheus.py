"""The runs as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from groupwise.rundir.directory import LIVE_STATES, Role
from groupwise.services.api.models import Run

_GAUGES = {
    "state": ("1 for the state that the run is in.", ["state"]),
    "health": ("1 for the doctor's verdict.", ["health"]),
    "step": ("Steps done.", []),
    "steps": ("Steps planned.", []),
    "seconds_left": ("The estimated time left.", []),
    "restarts": ("Workers replaced since the trainer started.", []),
    "groups": ("The ledger's counts.", ["state"]),
    "workers": ("Workers that are ready.", ["role"]),
    "findings": ("The doctor's findings.", ["code", "severity"]),
    "metric": ("The latest step's metrics.", ["name"]),
    "evaluation": ("The latest evaluation's metrics.", ["name"]),
}


def _samples(run: Run) -> Iterator[tuple[str, Iterable[str], float | None]]:
    """A run's gauges. One that has ended keeps only four, so that old runs do not swamp the scraper."""
    yield "state", [run.state], 1
    yield "health", [run.verdict.health], 1
    yield "step", [], run.step
    yield "steps", [], run.steps
    if run.state not in LIVE_STATES:
        return
    yield "seconds_left", [], run.seconds_left
    yield "restarts", [], run.restarts
    for name, values in (("groups", run.ledger), ("metric", run.metrics), ("evaluation", run.evaluation)):
        yield from ((name, [key], value) for key, value in values.items())
    for role in get_args(Role):
        yield "workers", [role], sum(worker.role == role and worker.state == "ready" for worker in run.workers)
    for labels, count in Counter((finding.code, finding.severity) for finding in run.findings).items():
        yield "findings", labels, count


@dataclass(frozen=True)
class _Collector:
    runs: list[Run]

    def collect(self) -> Iterable[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(f"groupwise_run_{name}", text, labels=["run", *labels])
            for name, (text, labels) in _GAUGES.items()
        }
        for run in self.runs:
            for name, labels, value in _samples(run):
                if value is not None:
                    gauges[name].add_metric([run.id, *labels], value)
        return gauges.values()


def exposition(runs: list[Run]) -> bytes:
    return generate_latest(_Collector(runs))
