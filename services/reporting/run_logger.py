"""Everything that a run says: to its directory, to the terminal, to trackers and to the user's callbacks."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from groupwise.config.secrets import scrubbed
from groupwise.masking import masked
from groupwise.records import Metrics
from groupwise.rundir.files import encode
from groupwise.rundir.writer import RunWriter
from groupwise.services.doctor.history import Diagnosis
from groupwise.services.reporting.callbacks import Callbacks
from groupwise.services.reporting.console import Display
from groupwise.services.reporting.trackers import Tracker


@dataclass
class RunLogger:
    """Sends each of a run's reports to wherever it belongs."""

    directory: RunWriter
    display: Display
    trackers: Sequence[Tracker] = ()
    callbacks: Callbacks = field(default_factory=Callbacks)
    _step: Callable[[], int] = field(init=False, default=int)
    _noticed: set[str] = field(init=False, default_factory=set)

    def follow(self, step: Callable[[], int], steps: int) -> None:
        """Events record the step that this function gives; until then, 0. `steps` is the run's length."""
        self._step, self.display.steps = step, steps

    def activity(self, text: str) -> None:
        """For the live line only."""
        self.display.activity(text)

    def health(self, diagnosis: Diagnosis) -> None:
        self.display.health(diagnosis)

    def event(self, kind: str, message: str | None = None, *, show: bool = True, **details: Any) -> None:
        message = message and scrubbed(message)
        row = {"time": time.time(), "step": self._step(), "kind": kind, "message": message}
        self.directory.append(self.directory.events_file, row | masked(details))
        if message and show:
            self.display.say(message)

    def notice(self, message: str) -> None:
        """Said once, however often it comes up."""
        if message not in self._noticed:
            self._noticed.add(message)
            self.event("notice", message)

    def rewind(self, step: int) -> None:
        self.directory.rewind(step)
        for tracker in self.trackers:
            tracker.rewind(step)

    def metrics(self, step: int, metrics: Metrics) -> None:
        self.directory.append(self.directory.metrics_file, _row(step, metrics))
        self.display.step(step, metrics)
        self._track(step, metrics, "train")
        self.callbacks.call("on_step", _row(step, metrics))

    def samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        rows = masked(rows)
        self.directory.write_samples(self.directory.samples_file(step), rows)
        for tracker in self.trackers:
            tracker.log_samples(step, rows)

    def evaluation(self, step: int, metrics: Metrics) -> None:
        self.directory.append(self.directory.evals_file, _row(step, metrics))
        self.display.evaluation(step, metrics)
        self._track(step, metrics, "eval")
        self.callbacks.call("on_evaluation", _row(step, metrics))

    def evaluation_samples(self, step: int, rows: Iterable[dict[str, Any]]) -> None:
        self.directory.write_samples(self.directory.evaluation_samples_file(step), map(masked, rows))

    def checkpoint(self, folder: Path, **details: Any) -> None:
        self.event("checkpoint", **details)
        self.callbacks.call("on_checkpoint", folder)

    def _track(self, step: int, metrics: Metrics, prefix: str) -> None:
        observed = {f"{prefix}/{name}": value for name, value in metrics.items() if value is not None}
        for tracker in self.trackers:
            tracker.log(step, observed)


def _row(step: int, metrics: Metrics) -> Metrics:
    """As the run's file has it. The step comes first, and no metric that a reward logs can replace it."""
    row: Metrics = json.loads(encode({"step": step} | metrics | {"step": step}))
    return row
